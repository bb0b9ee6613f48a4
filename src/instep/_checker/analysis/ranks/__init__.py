"""Compares what the ranks did, and the data that they did it on."""

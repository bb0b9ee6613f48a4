"""Averages gradients in rounds, in which the ranks report, decide and commit."""

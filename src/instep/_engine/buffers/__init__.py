"""Keeps the buffers of models equal on all ranks."""

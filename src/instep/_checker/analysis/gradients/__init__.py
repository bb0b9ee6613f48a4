"""Compares the ranks' gradients and weights."""

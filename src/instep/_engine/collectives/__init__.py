"""Collective operations on values other than gradients."""

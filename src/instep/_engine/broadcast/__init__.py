"""Copies models, optimizers and other state from one rank to the others."""

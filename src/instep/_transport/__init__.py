"""Moves tensors between ranks. A transport knows tensors, never modules."""

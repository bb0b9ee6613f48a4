"""Shared memory, for CPU tensors when all ranks are on one host."""

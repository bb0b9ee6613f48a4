"""Helpers for tensors and pytrees of them, which know nothing of models or of other ranks."""

"""The engine: keeps the gradients, buffers and weights of replicated models equal on all ranks."""

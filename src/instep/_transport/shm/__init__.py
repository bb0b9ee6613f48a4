"""The transport over shared memory, for CPU tensors when all ranks are on one host."""

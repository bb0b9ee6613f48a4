"""Private groups of `torch.distributed`, for accelerators and for several hosts."""

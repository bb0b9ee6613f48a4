"""The transport over private groups of `torch.distributed` (c10d), for accelerators and for several hosts."""

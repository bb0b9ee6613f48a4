"""Sums one tensor over the ranks, which have already exchanged headers."""

from __future__ import annotations

import torch
from torch import Tensor

from instep._transport.connect import Transport

_SMALL_BYTES = 128 << 10  # of all ranks' tensors together


def is_small(tensor: Tensor, world_size: int) -> bool:
    return tensor.nbytes * world_size <= _SMALL_BYTES


def sums_by_gathering(tensor: Tensor, world_size: int) -> bool:
    """Say whether every rank gathers all tensors and adds them itself, which is exact for integers."""
    return is_small(tensor, world_size) or not tensor.is_floating_point()


def sum_over_ranks(transport: Transport, tensor: Tensor) -> Tensor:
    """Return the sum of all ranks' tensors, in new memory."""
    if sums_by_gathering(tensor, transport.control.world_size):
        return transport.data.all_gather(tensor).sum(0)
    total = tensor.clone(memory_format=torch.contiguous_format)
    transport.data.prepare_all_reduce([total.shape], total.dtype, total.device)([total], 1)
    return total

"""Adds up one tensor from each of the ranks, which have met already."""

from __future__ import annotations

import torch
from torch import Tensor

from instep._transport.connect import Transport

_SMALL_BYTES = 128 << 10  # of all ranks' rows together


def is_small(row: Tensor, ranks: int) -> bool:
    return row.nbytes * ranks <= _SMALL_BYTES


def is_gathered(row: Tensor, ranks: int) -> bool:
    """Say whether every rank gets all rows and adds them itself, which is exact for integers."""
    return is_small(row, ranks) or not row.is_floating_point()


def added_up(transport: Transport, row: Tensor) -> Tensor:
    if is_gathered(row, transport.control.size):
        return transport.data.all_gather(row).sum(0)
    total = row.clone(memory_format=torch.contiguous_format)
    transport.data.averager([total.shape], total.dtype, total.device)([total], 1)
    return total

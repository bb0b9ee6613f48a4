"""Weighs the ranks' losses by how much of the data each had."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from instep._api import group_of
from instep._base.errors import ArgumentError, ArgumentTypeError
from instep._torch.autograd import applied, untraced


class _Mean(torch.autograd.Function):
    """Has the value of the global mean, and passes this rank's share of the gradient to its total."""

    @staticmethod
    def forward(context: Any, total: Tensor, stand_in: Tensor | None, mean: Tensor, share: Tensor) -> Tensor:
        context.share = share
        return mean.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient * context.share if context.needs_input_grad[0] else None, None, None, None


@untraced
def global_mean(
    total: Tensor | float, count: Tensor | float, *, process_group: dist.ProcessGroup | None = None
) -> Tensor:
    """The sum of all ranks' totals over the sum of their counts, or zero if that is zero. Collective.

    Call `backward()` on it, and the averaged gradient is that of the mean over all ranks' items.
    """
    total, count = (
        torch.tensor(v, device="cpu") if isinstance(v, np.generic | np.ndarray) else v for v in (total, count)
    )
    for name, value in (("total", total), ("count", count)):
        if not isinstance(value, Tensor | int | float):
            raise ArgumentTypeError(f"{name} is a {type(value).__name__}.\nPass a tensor or a number.")
    total = total if isinstance(total, Tensor) else torch.tensor(total, dtype=torch.float64)
    if isinstance(count, Tensor) and count.numel() != 1:
        raise ArgumentError(f"count has shape {list(count.shape)}.\nPass one number, such as mask.sum().")
    # A count on a GPU goes unchecked, since reading it would wait for the device.
    if (not isinstance(count, Tensor) or count.is_cpu) and not count >= 0:
        raise ArgumentError(f"count is {float(count)}.\nPass the number of this rank's items, which may be zero.")
    group = group_of(process_group, total.device.type)
    row = total.new_empty(total.numel() + 2, dtype=torch.float64)
    with torch.no_grad():
        row[:-2] = total.flatten()
        on_device = isinstance(count, Tensor) and not count.is_cpu
        row[-2].fill_(torch.as_tensor(count).reshape(()).to(row.device) if on_device else float(count))
        row[-1].fill_(total.requires_grad)
    sums = group.gather_rows(row, f"instep.global_mean of {list(total.shape)} on {total.device.type}").sum(0)
    divisor = sums[-2].where(sums[-2] > 0, torch.inf)
    mean = (sums[:-2] / divisor).view(total.shape).to(total.dtype if total.is_floating_point() else torch.float64)
    # A rank with no items may have no graph. Its backward must still take part.
    stands_in = torch.is_grad_enabled() and not total.requires_grad and bool(sums[-1])
    share = group.transport.control.size / divisor
    return applied(_Mean, total, group.stand_in if stands_in else None, mean, share)

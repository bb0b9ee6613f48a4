"""The arithmetic of the rules that `replicate(..., buffers=...)` gives to buffers.

Each part of a batch makes one contribution to a buffer. The contributions are merged in the parts' order, and the
buffer's new value is computed from their total. A plain backward pass is a batch with one part for each rank.

    rule       contribution                     merge            result
    sum        the change to the buffer         add              the old value plus the total
    mean       the value times its weight       add              the total divided by the weights
    min, max   the value                        min, max         the total
    rank0      the value                        keep the first   the total
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from instep._protocol.agreed import BufferRule

Contribution = tuple[Tensor, float]  # with its weight: the samples or tokens of a part, or 1 for a rank

MERGE_OPS: Mapping[BufferRule, Callable[[Tensor, Tensor], Tensor]] = {
    "sum": torch.add,
    "mean": torch.add,
    "min": torch.minimum,
    "max": torch.maximum,
    "rank0": lambda first, _: first,
}


def contribution(rule: BufferRule, value: Tensor, start: Tensor | None = None, weight: float = 1) -> Contribution:
    """Return the contribution of a part that has changed a buffer from `start`, or from zero, to `value`."""
    if rule == "sum":
        value = change_since(widened(value), start)
    elif rule == "mean":
        value = widened(value)
        if weight != 1:
            value = value * (int(weight) if weight == int(weight) else weight)  # an int keeps integers exact
    return value, weight


def merge(rule: BufferRule, contributions: Sequence[Contribution]) -> list[Contribution]:
    """Merge the contributions into one, or into several if their shapes do not fit together.

    They are merged one by one, since `Tensor.sum` may choose its order by the number of threads.
    """
    merged = list(contributions[:1])
    for value, weight in contributions[1:]:
        total, total_weight = merged[-1]
        if rule == "sum":  # a buffer of counts may grow
            total, value = _padded_like(total, value), _padded_like(value, total)
        if total.shape == value.shape or rule == "rank0":
            merged[-1] = MERGE_OPS[rule](total, value), total_weight + weight
        else:
            merged.append((value, weight))
    return merged


def result(rule: BufferRule, total: Tensor, weight: float, dtype: torch.dtype, start: Tensor | None = None) -> Tensor:
    """Return the new value of a buffer of this dtype, given its merged contributions. A sum is added to `start`."""
    if rule == "sum" and start is not None:
        total = _padded_like(widened(start), total) + total
    elif rule == "mean" and _is_inexact(dtype):
        total = total / weight
    elif rule == "mean":
        total = total // (weight if total.is_floating_point() else int(weight))
    return total.to(dtype)


def change_since(value: Tensor, start: Tensor | None) -> Tensor:
    """Return `value - start`. A new buffer started from zero, and so did the elements by which a buffer has grown."""
    if start is None or start.dim() != value.dim():
        return value
    common = tuple(slice(min(sizes)) for sizes in zip(start.shape, value.shape, strict=True))
    change = value.clone()
    change[common] -= start[common].to(value).nan_to_num(0, 0, 0)  # inf - inf would be NaN
    return change


def widened(tensor: Tensor) -> Tensor:
    """Return the tensor in a dtype in which a long sum loses little."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32) if _is_inexact(tensor.dtype) else torch.int64)


def _is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def _padded_like(tensor: Tensor, other: Tensor) -> Tensor:
    """Append zeros to `tensor` in each dimension in which `other` is longer."""
    if tensor.shape == other.shape or tensor.dim() != other.dim():
        return tensor
    missing = [max(0, theirs - own) for own, theirs in zip(tensor.shape, other.shape, strict=True)]
    return F.pad(tensor, [amount for count in reversed(missing) for amount in (0, count)])

"""Finds the gradients that cannot be averaged in place, because they overlap themselves or each other.

Autograd gives the same memory to both sides of a sum of views, and the gradient of `sum()` is an expanded tensor.
"""

from __future__ import annotations

from collections.abc import Sequence
from operator import add, gt

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

Int64Array = NDArray[np.int64]


def span_bytes(tensor: Tensor) -> int:
    """Return the number of bytes from a dense tensor's first element to the end of its last."""
    if tensor.is_contiguous():  # as every empty tensor is
        return tensor.nbytes
    last = sum(stride * (size - 1) for stride, size in zip(tensor.stride(), tensor.shape, strict=True))
    return (last + 1) * tensor.itemsize


def may_overlap_itself(tensor: Tensor) -> bool:
    """Return False only if each element is sure to have an address of its own."""
    if tensor.is_contiguous():
        return False
    reach = 1  # the elements that the dimensions with smaller strides span
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += stride * (size - 1)
    return False


def find_overlapping(tensors: Sequence[Tensor], spans: Int64Array) -> list[Tensor]:
    """Return the tensors whose span of memory overlaps another's. `spans` has the `span_bytes` of each."""
    pointers = list(map(Tensor.data_ptr, tensors))
    if not any(map(gt, sorted(map(add, pointers, spans.tolist())), sorted(pointers)[1:])):  # the usual case
        return []
    starts = np.array(pointers, np.int64)
    ends, nonempty = starts + spans, spans > 0
    # A span overlaps the spans that start before it ends, less those that end before it starts. That includes itself.
    started = np.searchsorted(np.sort(starts[nonempty]), ends)
    ended = np.searchsorted(np.sort(ends[nonempty]), starts, "right")
    return [tensors[index] for index in np.flatnonzero(nonempty & (started - ended > 1)).tolist()]

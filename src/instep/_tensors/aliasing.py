"""Finds the gradients that cannot take a mean in place, because they overlap themselves or each other.

Autograd hands the same memory to both sides of a sum of views, and expands the gradient of `sum()`.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

Numbers = NDArray[np.int64]


def extent(tensor: Tensor) -> int:
    """Give the bytes from a dense tensor's first element to the end of its last."""
    if tensor.is_contiguous():  # as every empty tensor is
        return tensor.nbytes
    last = sum(stride * (size - 1) for stride, size in zip(tensor.stride(), tensor.shape, strict=True))
    return (last + 1) * tensor.itemsize


def may_overlap_itself(tensor: Tensor) -> bool:
    if tensor.is_contiguous():
        return False
    reach = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += stride * (size - 1)
    return False


def overlapping(tensors: Sequence[Tensor], extents: Numbers) -> list[Tensor]:
    """Find the tensors whose span of memory meets another's."""
    starts = np.fromiter(map(Tensor.data_ptr, tensors), np.int64, len(tensors))
    ends = starts + extents
    if not (np.sort(ends)[:-1] > np.sort(starts)[1:]).any():
        return []
    solid = extents > 0
    # A span meets those that start before it ends, less those that end before it starts. One is itself.
    met = np.searchsorted(np.sort(starts[solid]), ends) - np.searchsorted(np.sort(ends[solid]), starts, "right")
    return [tensors[index] for index in np.flatnonzero(solid & (met > 1)).tolist()]

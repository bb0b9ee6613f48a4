"""Bounds how far rounding alone can move a weight, so that such a change is not reported as drift."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from instep._tensors.kinds import is_plain_dense


def has_rounding_tolerance(weight: Tensor) -> bool:
    """Return whether `rounding_tolerances` can take this weight: dense, not empty, and a float of 16 bits or more."""
    return is_plain_dense(weight) and weight.is_floating_point() and weight.itemsize > 1 and weight.numel() > 0


def rounding_tolerances(weights: Sequence[Tensor]) -> list[float]:
    """Return, for each weight, the most by which rounding may have changed one of its elements.

    Adding and then subtracting a larger value leaves that value's rounding error, so the bound follows the largest
    element of all the weights. Half precision has too few bits to allow for that, and goes by the weight's own largest.
    """
    largest = [float(torch.linalg.vector_norm(weight.detach().nan_to_num(0, 0, 0), torch.inf)) for weight in weights]
    return [
        torch.finfo(weight.dtype).eps * (2 * own if weight.itemsize == 2 else 64 * max(largest))
        for weight, own in zip(weights, largest, strict=True)
    ]

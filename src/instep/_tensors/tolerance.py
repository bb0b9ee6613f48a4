"""Says how far rounding alone can move a weight."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from instep._tensors.kinds import is_ordinary


def is_rounded(weight: Tensor) -> bool:
    return is_ordinary(weight) and weight.is_floating_point() and weight.itemsize > 1 and weight.numel() > 0


def tolerances(weights: Sequence[Tensor]) -> list[float]:
    """Give the most by which an element of each may be off.

    A round trip through a larger value leaves the rounding of that. Half precision has too few bits to allow for it.
    """
    largest = [float(torch.linalg.vector_norm(weight.detach().nan_to_num(0, 0, 0), torch.inf)) for weight in weights]
    return [
        torch.finfo(weight.dtype).eps * (2 * own if weight.itemsize == 2 else 64 * max(largest))
        for weight, own in zip(weights, largest, strict=True)
    ]

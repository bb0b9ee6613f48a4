"""What ranks must agree on about a tensor, and a quick way to see that it has changed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from instep._tensors.kinds import dtype_name, form, is_lazy, is_ordinary


@dataclass(frozen=True, slots=True)
class Spec:
    """One parameter. Fields that may differ between ranks take no part in comparisons."""

    name: str
    shape: torch.Size | None  # None until a lazy module has run
    dtype: torch.dtype  # of the gradient
    form: str  # everything else that must match, in words: the weights' dtype, layout, ties
    place: str  # the type of its device, with " #2" for the second of that type that the model uses
    device: torch.device = field(compare=False)
    order: tuple[int, ...] | None = field(compare=False)  # the dims as memory holds them, if unusual

    @property
    def nbytes(self) -> int:
        return 0 if self.shape is None else self.shape.numel() * self.dtype.itemsize

    @property
    def memory_shape(self) -> torch.Size:
        assert self.shape is not None
        return self.shape if self.order is None else torch.Size(self.shape[dim] for dim in self.order)

    def oriented(self, tensor: Tensor) -> Tensor:
        """A view that is contiguous if the tensor is laid out like the parameter."""
        return tensor if self.order is None else tensor.permute(self.order)


def describe(names: Sequence[str], parameter: Tensor, place: str) -> Spec:
    words, lazy = form(parameter), is_lazy(parameter)
    dtype = (None if lazy else parameter.grad_dtype) or parameter.dtype
    if dtype != parameter.dtype:
        words += f", with {dtype_name(dtype)} gradients"
    if names[1:]:
        words += f", tied to {', '.join(names[1:])}"
    order = None
    if is_ordinary(parameter) and not parameter.is_contiguous():
        order = tuple(sorted(range(parameter.dim()), key=parameter.stride().__getitem__, reverse=True))
    return Spec(names[0], None if lazy else parameter.shape, dtype, words, place, parameter.device, order)

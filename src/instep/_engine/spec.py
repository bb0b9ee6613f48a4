"""What ranks must agree on about a tensor, and a quick way to see that it has changed."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from operator import ne
from typing import Any

import torch
from torch import Tensor, nn

from instep._torch import tensors as torch_tensors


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


def is_lazy(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.UninitializedParameter | nn.UninitializedBuffer)


def is_ordinary(tensor: Tensor) -> bool:
    return type(tensor) in (nn.Parameter, Tensor) and tensor.layout == torch.strided


@functools.cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def unsupported(tensor: Tensor) -> str | None:
    """Why this tensor cannot be replicated, if it cannot."""
    if torch_tensors.is_dtensor(tensor):
        return "a DTensor"
    return "on the meta device" if tensor.device.type == "meta" else None


def form(tensor: Tensor) -> str:
    words = dtype_name(tensor.dtype)
    if reason := unsupported(tensor):
        return f"{words}, {reason}"
    if is_lazy(tensor) or is_ordinary(tensor):
        return words
    parts = [(dtype_name(part.dtype), *part.shape) for part in torch_tensors.plain_parts(tensor)]
    return words if parts == [(words, *tensor.shape)] else f"{words}, stored as {parts}"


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


def _signature(tensor: Tensor) -> tuple[Any, ...]:
    if is_ordinary(tensor):
        return tensor.shape, tensor.dtype, tensor.device, tensor.stride(), tensor.is_conj(), tensor.is_neg()
    return None if is_lazy(tensor) else tensor.shape, form(tensor), tensor.device


class Snapshot:
    """Remembers what kinds of tensors a list held, and holds none of them."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        alike: dict[object, tuple[Any, ...]] = {}  # equal signatures are kept once
        self._signatures = [alike.setdefault(signature, signature) for signature in map(_signature, tensors)]
        self._quick = self._quick_test(tensors)

    @staticmethod
    def _quick_test(tensors: Sequence[Tensor]) -> Callable[..., bool] | None:
        return torch_tensors.shape_watcher(tensors) if all(map(is_ordinary, tensors)) else None

    def matches(self, tensors: Sequence[Tensor]) -> bool:
        if len(tensors) != len(self._signatures):
            return False
        if self._quick is not None and self._quick(*tensors):
            return True
        # The quick test also fails on what does not matter here, such as `requires_grad`.
        if any(map(ne, map(_signature, tensors), self._signatures)):
            return False
        self._quick = self._quick_test(tensors)
        return True

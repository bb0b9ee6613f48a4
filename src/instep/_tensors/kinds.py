"""What kind of tensor one is, in words, and a quick way to see that this has changed."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from operator import ne
from typing import Any

import torch
from torch import Tensor, nn

from instep._torch import tensors as torch_tensors


def is_lazy(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.UninitializedParameter | nn.UninitializedBuffer)


def is_ordinary(tensor: Tensor) -> bool:
    return type(tensor) in (nn.Parameter, Tensor) and tensor.layout == torch.strided


@functools.cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def unsupported(tensor: Tensor) -> str | None:
    """Say why this tensor cannot be replicated, if it cannot."""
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


def _signature(tensor: Tensor) -> tuple[Any, ...]:
    if is_ordinary(tensor):
        return tensor.shape, tensor.dtype, tensor.device, tensor.stride(), tensor.is_conj(), tensor.is_neg()
    return None if is_lazy(tensor) else tensor.shape, form(tensor), tensor.device


class LayoutSnapshot:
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


def has_values(tensor: Tensor) -> bool:
    """Say whether it can be read: it is not offloaded just now."""
    return not is_ordinary(tensor) or not tensor.numel() or bool(tensor.untyped_storage().nbytes())

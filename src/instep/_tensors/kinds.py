"""Classifies and describes tensors (lazy, sparse, subclassed, ...), and detects a change of shape, dtype or layout."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from operator import ne
from typing import Any

import torch
from torch import Tensor, nn

from instep._torch import tensors as torch_tensors


def is_lazy(tensor: Tensor) -> bool:
    """Return whether this belongs to a lazy module, and has not been initialised yet."""
    return isinstance(tensor, nn.UninitializedParameter | nn.UninitializedBuffer)


def is_plain_dense(tensor: Tensor) -> bool:
    """Return whether this is a strided tensor or parameter, and of no subclass."""
    return type(tensor) in (nn.Parameter, Tensor) and tensor.layout == torch.strided


@functools.cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_from_name(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def why_unsupported(tensor: Tensor) -> str | None:
    """Return the reason why this tensor cannot be replicated, or None if it can."""
    if torch_tensors.is_dtensor(tensor):
        return "a DTensor"
    return "on the meta device" if tensor.device.type == "meta" else None


def describe_format(tensor: Tensor) -> str:
    """Describe a tensor's dtype and, if it is not a plain dense one, how it is stored. The ranks compare this text."""
    dtype = dtype_name(tensor.dtype)
    if reason := why_unsupported(tensor):
        return f"{dtype}, {reason}"
    if is_lazy(tensor) or is_plain_dense(tensor):
        return dtype
    components = [(dtype_name(each.dtype), *each.shape) for each in torch_tensors.dense_components(tensor)]
    return dtype if components == [(dtype, *tensor.shape)] else f"{dtype}, stored as {components}"


def _signature(tensor: Tensor) -> tuple[Any, ...]:
    if is_plain_dense(tensor):
        return tensor.shape, tensor.dtype, tensor.device, tensor.stride(), tensor.is_conj(), tensor.is_neg()
    return None if is_lazy(tensor) else tensor.shape, describe_format(tensor), tensor.device


class LayoutSnapshot:
    """The shapes, dtypes, devices and strides of a list of tensors at one moment. It keeps no tensor alive."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        distinct: dict[object, tuple[Any, ...]] = {}  # equal signatures are kept once
        self._signatures = [distinct.setdefault(signature, signature) for signature in map(_signature, tensors)]
        self._guard = self._make_guard(tensors)

    @staticmethod
    def _make_guard(tensors: Sequence[Tensor]) -> Callable[..., bool] | None:
        return torch_tensors.layout_guard(tensors) if all(map(is_plain_dense, tensors)) else None

    def matches(self, tensors: Sequence[Tensor]) -> bool:
        if len(tensors) != len(self._signatures):
            return False
        if self._guard is not None and self._guard(*tensors):
            return True
        # The guard also fails on a change that does not matter here, such as `requires_grad`.
        if any(map(ne, map(_signature, tensors), self._signatures)):
            return False
        self._guard = self._make_guard(tensors)
        return True


def has_values(tensor: Tensor) -> bool:
    """Return whether a tensor can be read, which it cannot while offloading has freed its storage."""
    return not is_plain_dense(tensor) or not tensor.numel() or bool(tensor.untyped_storage().nbytes())

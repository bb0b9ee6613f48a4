"""Detects whether Python code has accessed a tensor, by swapping its class until the first access.

A tensor's version counter shows its in-place writes, but not those through `.data`, NumPy or a raw pointer.
Each of these begins by reading an attribute of the tensor, and so does every call of torch on it.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import repeat
from operator import is_not
from typing import Any

from torch import Tensor

_set_class = vars(object)["__class__"].__set__


class _WatchedTensor(Tensor):
    """The class of a watched tensor. The first access turns it back into `Tensor`, so no other code sees this one."""

    def __getattribute__(self, name: str) -> Any:
        _set_class(self, Tensor)
        return getattr(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        _set_class(self, Tensor)
        setattr(self, name, value)


def start_watching(tensors: Sequence[Tensor | None]) -> None:
    for tensor in tensors:
        if type(tensor) is Tensor:
            _set_class(tensor, _WatchedTensor)


def stop_watching(tensors: Sequence[Tensor | None]) -> list[bool]:
    """Return, for each tensor, whether it was accessed. One that could not be watched counts as accessed."""
    accessed = list(map(is_not, map(type, tensors), repeat(_WatchedTensor)))
    for tensor in tensors:
        if type(tensor) is _WatchedTensor:
            _set_class(tensor, Tensor)
    return accessed

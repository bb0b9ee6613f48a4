"""Tells whether Python code has touched a tensor.

A tensor's version counts its in-place writes, but not those through `.data`, NumPy or a raw pointer.
Each of these begins by reading an attribute of the tensor, and so does every call of torch on it.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import repeat
from operator import is_not
from typing import Any

from torch import Tensor

_set_class = vars(object)["__class__"].__set__


class _Untouched(Tensor):
    """The first use makes it a plain tensor again, before anything else happens. So no code has to cope with it."""

    def __getattribute__(self, name: str) -> Any:
        _set_class(self, Tensor)
        return getattr(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        _set_class(self, Tensor)
        setattr(self, name, value)


def start_watching(tensors: Sequence[Tensor | None]) -> None:
    for tensor in tensors:
        if type(tensor) is Tensor:
            _set_class(tensor, _Untouched)


def stop_watching(tensors: Sequence[Tensor | None]) -> list[bool]:
    """Say of each tensor whether it was touched. One that could not be watched counts as touched."""
    touched = list(map(is_not, map(type, tensors), repeat(_Untouched)))
    for tensor in tensors:
        if type(tensor) is _Untouched:
            _set_class(tensor, Tensor)
    return touched

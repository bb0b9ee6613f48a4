"""Gives each pass a copy of the user's sampler or iterable, so that it cannot change what a later pass finds.

A deep copy would double the data, and fail on an open file. This one has what going through an object may change.
"""

from __future__ import annotations

import copy
import io
import random
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, Sampler

_LARGEST_ARRAY_BYTES = 256 << 20
_DEEPEST_NEST = 2  # a list of buckets, each a list of samples
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
_SIMPLE = frozenset([int, float, str, bytes, bool, type(None), torch.Tensor])


class Twin:
    def __init__(self, original: Any) -> None:
        self._original, self.copy = original, _copied(original, {}, 0)
        self._found = dict(getattr(original, "__dict__", {}))

    def follow(self) -> None:
        """Take over what the script has assigned since, such as the next stage of a curriculum."""
        if self.copy is not self._original:
            for name, value in getattr(self._original, "__dict__", {}).items():
                if self._found.get(name, self) is not value:
                    self._found[name], vars(self.copy)[name] = value, _copied(value, {}, 0)


def _copied(value: Any, made: dict[int, Any], depth: int) -> Any:
    if id(value) in made:
        return made[id(value)]
    if isinstance(value, list | dict | set | deque):
        return _copied_nest(value, made, depth) if depth < _DEEPEST_NEST else value
    if isinstance(value, _GENERATORS) and not isinstance(value, random.SystemRandom):
        return made.setdefault(id(value), copy.deepcopy(value))
    if isinstance(value, torch.Generator) and value is not torch.default_generator:
        return made.setdefault(id(value), value.clone_state())
    if type(value) is np.ndarray and value.flags.writeable and value.nbytes <= _LARGEST_ARRAY_BYTES:
        return made.setdefault(id(value), value.copy())
    if not _is_gone_through(value):
        return value
    try:
        twin = made[id(value)] = copy.copy(value)
    except TypeError:  # a generator has no copy; if that matters, the digest of its samples shows it
        return value
    if hasattr(twin, "__dict__"):
        vars(twin).update({name: _copied(each, made, 0) for name, each in vars(twin).items()})
    return twin


def _copied_nest(nest: Any, made: dict[int, Any], depth: int) -> Any:
    twin = made[id(nest)] = copy.copy(nest)
    if isinstance(nest, list | dict) and not _SIMPLE.issuperset(
        map(type, nest.values() if isinstance(nest, dict) else nest)
    ):
        for key, each in nest.items() if isinstance(nest, dict) else enumerate(nest):
            twin[key] = _copied(each, made, depth + 1)
    return twin


def _is_gone_through(value: Any) -> bool:
    """What has indices is data. A copy of what has a finaliser would close the original's files."""
    if isinstance(value, io.IOBase | type) or hasattr(type(value), "__del__"):
        return False
    has_indices = hasattr(type(value), "__getitem__")
    return isinstance(value, IterableDataset | Sampler | Iterator) or (isinstance(value, Iterable) and not has_indices)

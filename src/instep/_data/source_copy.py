"""Gives each pass a copy of the user's sampler or iterable, so that it cannot change what a later pass finds.

A deep copy would double the data, and fail on an open file. This one has what going through an object may change.
"""

from __future__ import annotations

import copy
import gc
import io
import random
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, Sampler

_LARGEST_ARRAY_BYTES = 256 << 20
_DEEPEST_NEST = 2  # a list of buckets, each a list of samples
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
_TELLING = ("set_epoch", "load_state_dict")
_MOST_SEARCHED, _LONGEST_SEARCHED = 10_000, 100  # objects in all, and in one container
_SIMPLE = frozenset([int, float, str, bytes, bool, type(None), torch.Tensor])


class SourceCopy:
    def __init__(self, original: Any) -> None:
        self._original, self.copy = original, (copier := _Copier()).copied(original)
        if tied := copier.tied():
            # They stay shared. If a pass then changes what a later one finds, the digest of its samples shows it.
            self.copy = _Copier(shared=tied).copied(original)
        self._found = dict(getattr(original, "__dict__", {}))

    def follow(self) -> None:
        """Take over what the script has assigned since, such as the next stage of a curriculum."""
        if self.copy is not self._original:
            for name, value in getattr(self._original, "__dict__", {}).items():
                if self._found.get(name, self) is not value:
                    self._found[name], vars(self.copy)[name] = value, _Copier().copied(value)


class _Copier:
    def __init__(self, shared: Iterable[Any] = ()) -> None:
        # By id: the original, which keeps that id its own, and its copy.
        self._made = {id(each): (each, each) for each in shared}

    def _note(self, value: Any, duplicate: Any) -> Any:
        self._made[id(value)] = value, duplicate
        return duplicate

    def copied(self, value: Any, depth: int = 0) -> Any:
        if id(value) in self._made:
            return self._made[id(value)][1]
        if isinstance(value, list | dict | set | deque):
            return self._copied_nest(value, depth) if depth < _DEEPEST_NEST else value
        if isinstance(value, _GENERATORS) and not isinstance(value, random.SystemRandom):
            return self._note(value, copy.deepcopy(value))
        if isinstance(value, torch.Generator) and value is not torch.default_generator:
            return self._note(value, value.clone_state())
        if type(value) is np.ndarray and value.flags.writeable and value.nbytes <= _LARGEST_ARRAY_BYTES:
            return self._note(value, value.copy())
        if isinstance(value, MethodType) and _is_gone_through(value.__self__):
            return MethodType(value.__func__, self.copied(value.__self__))
        if not _is_gone_through(value):
            return value
        try:
            duplicate = self._note(value, copy.copy(value))
        except TypeError:  # a generator has no copy
            return value
        if hasattr(duplicate, "__dict__"):
            if vars(duplicate) is vars(value):  # its `__setstate__` took the original's, as Hugging Face's does
                duplicate.__dict__ = dict(vars(value))
            vars(duplicate).update({name: self.copied(each) for name, each in vars(duplicate).items()})
        return duplicate

    def _copied_nest(self, nest: Any, depth: int) -> Any:
        duplicate = self._note(nest, copy.copy(nest))
        if isinstance(nest, list | dict) and not _SIMPLE.issuperset(
            map(type, nest.values() if isinstance(nest, dict) else nest)
        ):
            for key, each in nest.items() if isinstance(nest, dict) else enumerate(nest):
                duplicate[key] = self.copied(each, depth + 1)
        return duplicate

    def tied(self) -> list[Any]:
        """List the originals that the copy still reaches, by a closure, a running generator or a helper.

        The copy would be told its epoch or its place, and would read from those, which were not.
        """
        told = [duplicate for _, duplicate in self._made.values() if any(hasattr(duplicate, name) for name in _TELLING)]
        found, seen = deque(told), {id(each): each for each in told}
        while found and len(seen) < _MOST_SEARCHED:
            new = {id(each): each for each in _held_by(found.popleft()) if id(each) not in seen}
            seen.update(new)
            found.extend(new.values())
        return [each for key, each in seen.items() if key in self._made]


def _held_by(value: Any) -> Sequence[Any]:
    if isinstance(value, FunctionType):
        return value.__closure__ or ()  # and not its globals
    is_data = isinstance(value, list | tuple | dict | set | deque) and len(value) > _LONGEST_SEARCHED
    return () if is_data or isinstance(value, type | ModuleType) else gc.get_referents(value)


def _is_gone_through(value: Any) -> bool:
    """What has indices is data. A copy of what has a finaliser would close the original's files."""
    if isinstance(value, io.IOBase | type) or hasattr(type(value), "__del__"):
        return False
    has_indices = hasattr(type(value), "__getitem__")
    return isinstance(value, IterableDataset | Sampler | Iterator) or (isinstance(value, Iterable) and not has_indices)

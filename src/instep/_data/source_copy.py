"""Copies the user's sampler or iterable for each iteration, so that one iteration cannot change what the next finds.

A deep copy would double the data, and fail on an open file. This copies only what iterating may change: containers,
RNGs, arrays, and other iterables.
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

_MAX_ARRAY_BYTES = 256 << 20
_MAX_DEPTH = 2  # a list of buckets, each a list of samples
_RNG_TYPES = (random.Random, np.random.Generator, np.random.RandomState)
_STATE_SETTERS = ("set_epoch", "load_state_dict")
_MAX_SEARCHED, _MAX_SEARCHED_LENGTH = 10_000, 100  # objects in all, and in one container
_IMMUTABLE = frozenset([int, float, str, bytes, bool, type(None)])
_SIMPLE = _IMMUTABLE | {torch.Tensor}


class SourceCopy:
    """Holds the `copy` of a sampler or an iterable, which can be kept up to date with the original."""

    def __init__(self, original: Any) -> None:
        copier = _Copier()
        self._original, self.copy = original, copier.copied(original)
        if reachable := copier.reachable_originals():
            # These stay shared. If an iteration then changes what the next finds, the digest of the samples shows it.
            self.copy = _Copier(shared=reachable).copied(original)
        self._seen_attributes = dict(getattr(original, "__dict__", {}))

    def copy_new_attributes(self) -> None:
        """Copy the attributes that the script has set on the original since, such as a curriculum's next stage."""
        if self.copy is not self._original:
            for name, value in getattr(self._original, "__dict__", {}).items():
                if self._seen_attributes.get(name, self) is not value:
                    self._seen_attributes[name], vars(self.copy)[name] = value, _Copier().copied(value)


def copied_state(state: Any, memo: dict[int, Any] | None = None) -> Any:
    """Deep-copy a stream's `state_dict`, which happens for each batch.

    This is `copy.deepcopy`, except that a list or tuple of numbers or strings, such as a buffer of tokens or the state
    of a `random.Random`, is copied at once and not item by item.
    """
    kind, memo = type(state), {} if memo is None else memo
    if kind in _IMMUTABLE or (kind is tuple and _IMMUTABLE.issuperset(map(type, state))):
        return state
    if id(state) in memo:
        return memo[id(state)]
    if kind is tuple:
        return tuple(copied_state(each, memo) for each in state)
    if kind is not list and kind is not dict:
        return copy.deepcopy(state, memo)
    clone = memo[id(state)] = state.copy()
    if kind is dict or not _IMMUTABLE.issuperset(map(type, state)):
        for key, each in state.items() if kind is dict else enumerate(state):
            clone[key] = copied_state(each, memo)
    return clone


class _Copier:
    """Makes one selective copy. As in `copy.deepcopy`, an object that is reached twice is copied once."""

    def __init__(self, shared: Iterable[Any] = ()) -> None:
        # By id: the original, which keeps that id its own, and its copy.
        self._memo = {id(each): (each, each) for each in shared}

    def _remember(self, value: Any, clone: Any) -> Any:
        self._memo[id(value)] = value, clone
        return clone

    def copied(self, value: Any, depth: int = 0) -> Any:
        if id(value) in self._memo:
            return self._memo[id(value)][1]
        if isinstance(value, list | dict | set | deque):
            return self._copied_container(value, depth) if depth < _MAX_DEPTH else value
        if isinstance(value, _RNG_TYPES) and not isinstance(value, random.SystemRandom):
            return self._remember(value, copy.deepcopy(value))
        if isinstance(value, torch.Generator) and value is not torch.default_generator:
            return self._remember(value, value.clone_state())
        if type(value) is np.ndarray and value.flags.writeable and value.nbytes <= _MAX_ARRAY_BYTES:
            return self._remember(value, value.copy())
        if isinstance(value, MethodType) and _is_copyable_iterable(value.__self__):
            return MethodType(value.__func__, self.copied(value.__self__))
        if not _is_copyable_iterable(value):
            return value
        try:
            clone = self._remember(value, copy.copy(value))
        except TypeError:  # a generator has no copy
            return value
        if hasattr(clone, "__dict__"):
            if vars(clone) is vars(value):  # its `__setstate__` took the original's, as Hugging Face's does
                clone.__dict__ = dict(vars(value))
            vars(clone).update({name: self.copied(each) for name, each in vars(clone).items()})
        return clone

    def _copied_container(self, container: Any, depth: int) -> Any:
        clone = self._remember(container, copy.copy(container))
        values = container.values() if isinstance(container, dict) else container
        if isinstance(container, list | dict) and not _SIMPLE.issuperset(map(type, values)):
            for key, each in container.items() if isinstance(container, dict) else enumerate(container):
                clone[key] = self.copied(each, depth + 1)
        return clone

    def reachable_originals(self) -> list[Any]:
        """List the originals that the copy still reaches, by a closure, a running generator or a helper.

        The copy would get `set_epoch` or `load_state_dict`, but would read from those originals, which did not.
        """
        roots = [each for _, each in self._memo.values() if any(hasattr(each, name) for name in _STATE_SETTERS)]
        queue, seen = deque(roots), {id(each): each for each in roots}
        while queue and len(seen) < _MAX_SEARCHED:
            new = {id(each): each for each in _referents(queue.popleft()) if id(each) not in seen}
            seen.update(new)
            queue.extend(new.values())
        return [each for key, each in seen.items() if key in self._memo]


def _referents(value: Any) -> Sequence[Any]:
    """List the objects that a value refers to, but none for long containers, classes and modules."""
    if isinstance(value, FunctionType):
        return value.__closure__ or ()  # and not its globals
    is_data = isinstance(value, list | tuple | dict | set | deque) and len(value) > _MAX_SEARCHED_LENGTH
    return () if is_data or isinstance(value, type | ModuleType) else gc.get_referents(value)


def _is_copyable_iterable(value: Any) -> bool:
    """Say whether this is an object that iterating may change, and that is safe to copy.

    An object with indices is only data. A copy of one that has a finaliser would close the original's files.
    """
    if isinstance(value, io.IOBase | type) or hasattr(type(value), "__del__"):
        return False
    has_indices = hasattr(type(value), "__getitem__")
    return isinstance(value, IterableDataset | Sampler | Iterator) or (isinstance(value, Iterable) and not has_indices)

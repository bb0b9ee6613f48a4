"""Reads the numbers in the script's variables, to tell a collective that sends an old one from one that sends a new."""

from __future__ import annotations

import argparse
import collections
import contextlib
import itertools
import math
import sys
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from instep._checker.probe.recorder import users_frames
from instep._tensors.kinds import has_values, is_plain_dense
from instep._utils.user_code import is_user_file

_FEW, _MOST_ITEMS, _MOST_NUMBERS, _DEPTH = 16, 1000, 2000, 3
_CONTAINERS = (list, tuple, collections.deque)


def numbers_in(value: object) -> list[float]:
    """Return the values of a number, or of a small tensor or array. Anything else has none."""
    if isinstance(value, Tensor):
        is_readable = is_plain_dense(value) and has_values(value) and not (value.is_complex() or value.is_meta)
        return list(map(float, value.detach().flatten().tolist())) if is_readable and value.numel() <= _FEW else []
    if isinstance(value, np.ndarray | np.generic):
        return list(map(float, value.flat)) if value.size <= _FEW and value.dtype.kind in "iuf" else []
    return [float(value)] if isinstance(value, float) or (isinstance(value, int) and abs(value) < 1 << 63) else []


def numbers() -> set[float]:
    """Return the finite, non-zero numbers in the variables of the script's running functions."""
    found: set[float] = set()
    for frame in users_frames():
        for value in (*frame.f_locals.values(), *frame.f_globals.values()):
            if len(found) < _MOST_NUMBERS and value is not frame.f_builtins:
                found.update(numbers_under(value))
    return {number for number in found if number and math.isfinite(number)}


def numbers_under(value: object) -> list[float]:
    """Return the numbers in a value and, down to a few levels, in its items and attributes."""
    found: list[float] = []
    with contextlib.suppress(Exception):  # the script's objects may refuse any question
        found.extend(itertools.islice(_walk(value, _DEPTH), _MOST_NUMBERS // 10))
    return found


def _walk(value: Any, depth: int) -> Iterator[float]:
    yield from numbers_in(value)
    if isinstance(value, DataLoader):
        yield from map(len, (value, value.sampler, value.dataset))  # type: ignore[arg-type]
    elif isinstance(value, _CONTAINERS) and 0 < len(value) <= _MOST_ITEMS:
        yield len(value)
        if numbers_in(value[-1]):  # such as an epoch's losses
            yield sum(number for each in value for number in numbers_in(each))
    for child in _children(value)[:_MOST_ITEMS] if depth else ():
        yield from _walk(child, depth - 1)


def _children(value: Any) -> list[object]:
    if isinstance(value, dict):
        return list(value.values()) if len(value) <= 4 * _FEW else []
    if isinstance(value, _CONTAINERS):
        return list(itertools.islice(reversed(value), _FEW))
    if isinstance(value, nn.Module | Dataset):
        return []
    file = getattr(sys.modules.get(type(value).__module__), "__file__", None)
    is_a_record = isinstance(value, argparse.Namespace | SimpleNamespace) or (file and is_user_file(file))
    return list(getattr(value, "__dict__", {}).values()) if is_a_record else []

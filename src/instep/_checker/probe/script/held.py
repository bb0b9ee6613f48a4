"""Reads the numbers that the script's variables hold. A collective that sends one of them sends nothing newer."""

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
from instep._tensors.kinds import has_values, is_ordinary
from instep._utils.user_code import is_users_file

_FEW, _MOST_ITEMS, _MOST_NUMBERS, _DEPTH = 16, 1000, 2000, 3
_CONTAINERS = (list, tuple, collections.deque)


def numbers_in(value: object) -> list[float]:
    """Give the values of a number, or of a small tensor or array. Anything else has none."""
    if isinstance(value, Tensor):
        is_readable = is_ordinary(value) and has_values(value) and not (value.is_complex() or value.is_meta)
        return list(map(float, value.detach().flatten().tolist())) if is_readable and value.numel() <= _FEW else []
    if isinstance(value, np.ndarray | np.generic):
        return list(map(float, value.flat)) if value.size <= _FEW and value.dtype.kind in "iuf" else []
    return [float(value)] if isinstance(value, float) or (isinstance(value, int) and abs(value) < 1 << 63) else []


def numbers() -> dict[str, float]:
    """Give them by paths that are the same on all ranks."""
    found: dict[str, float] = {}
    for depth, frame in enumerate(users_frames()):
        for name, value in (frame.f_globals | frame.f_locals).items():
            if len(found) < _MOST_NUMBERS and not name.startswith("__"):
                with contextlib.suppress(Exception):  # the script's objects may refuse any question
                    found.update(itertools.islice(_within(value, f"{depth} {name}", _DEPTH), _MOST_NUMBERS // 10))
    return {path: number for path, number in found.items() if number and math.isfinite(number)}


def _within(value: Any, path: str, depth: int) -> Iterator[tuple[str, float]]:
    yield from ((f"{path}[{index}]", number) for index, number in enumerate(numbers_in(value)))
    if isinstance(value, DataLoader):
        sized = {"batches": value, "sampler": value.sampler, "dataset": value.dataset}
        yield from ((f"{path} {name}", len(each)) for name, each in sized.items())  # type: ignore[arg-type]
    elif isinstance(value, _CONTAINERS) and 0 < len(value) <= _MOST_ITEMS:
        yield f"{path} length", len(value)
        if numbers_in(value[-1]):  # such as an epoch's losses
            yield f"{path} sum", sum(number for each in value for number in numbers_in(each))
    for name, part in _parts(value)[:_MOST_ITEMS] if depth else ():
        yield from _within(part, f"{path}.{name}", depth - 1)


def _parts(value: Any) -> list[tuple[object, object]]:
    if isinstance(value, dict):
        return list(value.items()) if len(value) <= 4 * _FEW else []
    if isinstance(value, _CONTAINERS):
        return [(-back, value[-back]) for back in range(1, min(len(value), _FEW) + 1)]
    file = getattr(sys.modules.get(type(value).__module__), "__file__", None)
    is_a_record = isinstance(value, argparse.Namespace | SimpleNamespace) or (file and is_users_file(file))
    return (
        list(getattr(value, "__dict__", {}).items())
        if is_a_record and not isinstance(value, nn.Module | Dataset)
        else []
    )

"""A digest of some samples, which shows whether two readings gave the same."""

from __future__ import annotations

import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

_OF_THE_HOST = ("__url__", "__local_path__")  # WebDataset says there where it has found a sample
_PLAIN = frozenset([int, bool, str, type(None)])
SEED_IT = "Give every shuffle a seed, or let it draw from the global generators, which instep seeds."


def of(samples: Sequence[Any]) -> int:
    return _with(samples, 1)


def _with(value: Any, earlier: int) -> int:
    if isinstance(value, Mapping):
        value = [each for key, each in value.items() if key not in _OF_THE_HOST]
    if isinstance(value, list | tuple) and not _PLAIN.issuperset(map(type, value)):
        for each in value:
            earlier = _with(each, earlier)
        return earlier
    return zlib.crc32(_as_bytes(value), earlier)


def _as_bytes(value: Any) -> bytes:
    """Floats count by their first digits, since the last may depend on the processor."""
    if isinstance(value, Tensor) and value.is_cpu and value.layout == torch.strided and not value.is_nested:
        value = (
            value.detach().sum(dtype=torch.float64).item()
            if value.is_floating_point()
            else value.clone().numpy(force=True)
        )
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind in "biuSU":
            return value.tobytes()
        value = float(value.sum(dtype=np.float64)) if value.dtype.kind == "f" else value.shape
    if isinstance(value, float):
        return f"{value:.5g}".encode()
    if isinstance(value, bytes):
        return value
    return (repr(value) if type(value) in _PLAIN or isinstance(value, list | tuple) else type(value).__name__).encode()

"""A checksum of samples, which shows whether another rank, or a resumed run, has read the same ones."""

from __future__ import annotations

import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

_HOST_SPECIFIC_KEYS = ("__url__", "__local_path__")  # where WebDataset found a sample, which may differ between hosts
_PLAIN = frozenset([int, bool, str, type(None)])
SEEDING_ADVICE = "Give every shuffle a seed, or let it draw from the global RNGs, which instep seeds."


def of_samples(samples: Sequence[Any]) -> int:
    return _crc(samples, 1)


def _crc(value: Any, crc: int) -> int:
    if isinstance(value, Mapping):
        value = [each for key, each in value.items() if key not in _HOST_SPECIFIC_KEYS]
    if isinstance(value, list | tuple) and not _PLAIN.issuperset(map(type, value)):
        for each in value:
            crc = _crc(each, crc)
        return crc
    return zlib.crc32(_as_bytes(value), crc)


def _as_bytes(value: Any) -> bytes:
    """Return the bytes to hash. Only the first digits of a float count, since the last may depend on the processor."""
    if isinstance(value, Tensor) and value.is_cpu and value.layout == torch.strided and not value.is_nested:
        if value.is_floating_point():
            value = value.detach().sum(dtype=torch.float64).item()
        else:
            value = value.clone().numpy(force=True)
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind in "biuSU":
            return value.tobytes()
        value = float(value.sum(dtype=np.float64)) if value.dtype.kind == "f" else value.shape
    if isinstance(value, float):
        return f"{value:.5g}".encode()
    if isinstance(value, bytes):
        return value
    has_stable_repr = type(value) in _PLAIN or isinstance(value, list | tuple)
    return (repr(value) if has_stable_repr else type(value).__name__).encode()

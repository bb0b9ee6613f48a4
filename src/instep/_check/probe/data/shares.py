"""Notes which samples of its dataset a loader gives this rank in an epoch, also beyond the steps that are checked."""

from __future__ import annotations

import copy
import sys
import weakref
import zlib
from typing import Any

import numpy as np
import torch
from torch.utils.data import DistributedSampler, RandomSampler, SequentialSampler, Subset, SubsetRandomSampler

from instep._base.wrapping import around
from instep._check.journal import Line, Share
from instep._check.probe import summaries
from instep._check.probe.recorder import here, recorder
from instep._torch.loaders import read_by
from instep._torch.stock_ddp import flatten

_MOST_SAMPLES = 5_000_000
_made_at: weakref.WeakKeyDictionary[object, Line] = weakref.WeakKeyDictionary()
_epoch_set_at: weakref.WeakKeyDictionary[object, Line] = weakref.WeakKeyDictionary()
_seen: set[Line] = set()
_order_of = DistributedSampler.__iter__  # before the probe wraps it


def _indices(sampler: Any, size: int) -> Any:
    """Give the indices of the samplers that can be read without moving a generator."""
    if isinstance(sampler, DistributedSampler) and type(sampler).__iter__ is DistributedSampler.__iter__:
        return list(_order_of(copy.copy(sampler)))
    if type(sampler) is SubsetRandomSampler:
        return sampler.indices
    is_whole = type(sampler) is RandomSampler and not sampler.replacement and sampler.num_samples == size
    return range(size) if is_whole or type(sampler) is SequentialSampler else None


def _fingerprint(dataset: Any) -> tuple[int, bool]:
    """It is equal on ranks that have one dataset. Also whether it holds samples, or their names."""
    leaves = flatten(getattr(dataset, "__dict__", dataset))[0]
    plain = [leaf for leaf in leaves if isinstance(leaf, str | int | float)]
    arrays = [leaf.flat[:4096].tolist() for leaf in leaves if isinstance(leaf, np.ndarray) and leaf.dtype != object]
    tensors = summaries.digest_all(leaves)
    digest = zlib.crc32(repr([type(dataset).__name__, len(dataset), plain, arrays, tensors]).encode())
    return digest, bool(arrays) or tensors is not None or len(plain) >= len(dataset)


def of_pass(iterator: Any) -> Share | None:
    """Describe this rank's share, only for the first pass of each loop."""
    dataset, sampler = read_by(iterator)
    if (line := here()) in _seen or not hasattr(dataset, "__len__") or len(dataset) > _MOST_SAMPLES:
        return None
    _seen.add(line)
    if (own := _indices(sampler, len(dataset))) is None:
        return None
    indices, choices = np.asarray(own), []
    if isinstance(sampler, DistributedSampler):
        choices += [("sampler", _made_at.get(sampler, line), sampler.seed)]
        choices += [("sampler", _epoch_set_at.get(sampler, line), sampler.epoch)]
    while isinstance(dataset, Subset):
        chosen = np.asarray(torch.as_tensor(dataset.indices).cpu())
        choices.insert(0, ("split", _made_at.get(dataset, line), zlib.crc32(chosen.tobytes())))
        indices, dataset = chosen[indices], dataset.dataset
    if indices.dtype.kind != "i":
        return None
    return Share(line, *_fingerprint(dataset), len(dataset), np.unique(indices).astype(np.int64).tobytes(), choices)


def install() -> None:
    def noting(places: weakref.WeakKeyDictionary[object, Line]) -> Any:
        def call(original: Any, owner: object, *args: Any, **kwargs: Any) -> None:
            original(owner, *args, **kwargs)
            if type(owner).__hash__ is not None:
                places[owner] = here()

        return call

    for kind in (Subset, DistributedSampler):
        around(kind, "__init__")(noting(_made_at))
    around(DistributedSampler, "set_epoch")(noting(_epoch_set_at))

    @around(torch, "manual_seed")
    def seed(original: Any, *args: Any, **kwargs: Any) -> Any:
        recorder.seeded_at = here(sys._getframe())
        return original(*args, **kwargs)

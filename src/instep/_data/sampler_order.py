"""Iterates over the user's sampler so that its order depends only on the seed and the epoch, on every rank."""

from __future__ import annotations

import contextlib
import copy
import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import DistributedSampler

from instep._data import digests
from instep._data.source_copy import SourceCopy
from instep._torch import rng
from instep._utils.errors import ArgumentError, ArgumentTypeError

_CHUNK_SIZE = 4096  # items drawn after each seeding of the RNGs, which takes as long as drawing a few hundred


def _with_inner(sampler: Any) -> list[Any]:
    """List the sampler and those that it wraps, as a BatchSampler does."""
    return [sampler, *(_with_inner(sampler.sampler) if hasattr(sampler, "sampler") else ())]


def check_sampler(name: str, sampler: Any) -> None:
    if not hasattr(sampler, "__iter__") or isinstance(sampler, Iterator):
        raise ArgumentTypeError(
            f"{name} is a {type(sampler).__name__}, which cannot be iterated over in each epoch.\n"
            "Pass a Sampler or a list."
        )
    if any(isinstance(each, DistributedSampler) and each.num_replicas > 1 for each in _with_inner(sampler)):
        raise ArgumentError(
            f"{name} gives one rank's samples, but instep.Batches splits them among the ranks by itself.\n"
            "Pass the sampler that you would use in one process."
        )


def draws_with_replacement(sampler: Any) -> bool:
    return any(getattr(each, "replacement", False) is True for each in _with_inner(sampler))


class SamplerOrder:
    """Yields a sampler's items for any epoch. It iterates over a copy, so a peek or a resume never changes the order.

    Some samplers get a new order only by being iterated over, since they count their iterations or have an RNG of their
    own. For such a sampler, each earlier epoch is replayed first, as one process would have run it.
    """

    def __init__(self, sampler: Any) -> None:
        self.sampler = sampler
        self._pristine: Any = None  # a copy from before any replay
        self._replayed_epochs = 0  # on the user's own object
        self._ignores_the_epoch: bool | None = None

    def for_epoch(self, seed: int, epoch: int) -> Iterator[Any]:
        replays = self._replayed_epochs or (epoch and self._needs_replay(seed))
        sampler = self._replayed_until(seed, epoch) if replays else self.sampler
        source = SourceCopy(sampler)
        return _iterate(source.copy, seed, epoch, source.copy_new_attributes)

    def _needs_replay(self, seed: int) -> bool:
        """Say whether fresh copies of the sampler begin epochs 0 and 1 with the same items."""
        if self._ignores_the_epoch is None:
            starts = (
                itertools.islice(_iterate(SourceCopy(self.sampler).copy, seed, epoch), _CHUNK_SIZE) for epoch in (0, 1)
            )
            is_plain = isinstance(self.sampler, Sequence)
            self._ignores_the_epoch = not is_plain and len({digests.of_samples(list(start)) for start in starts}) == 1
        return self._ignores_the_epoch

    def _replayed_until(self, seed: int, epoch: int) -> Any:
        """Return the sampler as it is after all earlier epochs. To go back, that is a copy."""
        if not self._replayed_epochs:
            self._pristine = SourceCopy(self.sampler).copy
        goes_back = epoch < self._replayed_epochs
        sampler = SourceCopy(self._pristine).copy if goes_back else self.sampler
        for earlier in range(0 if goes_back else self._replayed_epochs, epoch):
            most = _CHUNK_SIZE  # for a sampler with no length, which may never end
            with contextlib.suppress(TypeError, NotImplementedError):
                most = len(sampler) + 1
            deque(itertools.islice(_iterate(sampler, seed, earlier), most), maxlen=0)
        self._replayed_epochs = max(self._replayed_epochs, epoch)
        return sampler


def _set_epoch(sampler: Any, seed: int, epoch: int) -> None:
    """Call `set_epoch` and seed the `generator` of the sampler, and of those that it wraps."""
    rng.seed_from("preparing", seed, epoch)  # `set_epoch` may shuffle
    for each in _with_inner(sampler):
        if hasattr(each, "set_epoch"):
            each.set_epoch(epoch)
        if isinstance(generator := getattr(each, "generator", None), torch.Generator):
            generator.manual_seed(rng.derive_seed("sampler", seed, epoch))


def _iterate(sampler: Any, seed: int, epoch: int, before_chunk: Callable[[], None] = lambda: None) -> Iterator[Any]:
    """Iterate over the sampler under seeded RNGs, a chunk at a time, since it may never end."""
    items = None
    for number in itertools.count():
        before_chunk()
        with rng.preserved():
            if items is None:
                _set_epoch(sampler, seed, epoch)
            rng.seed_from("sampling", seed, epoch, number)
            items = iter(sampler) if items is None else items
            # Copies, since a batch sampler may yield one list again and again.
            chunk = [copy.copy(item) for item in itertools.islice(items, _CHUNK_SIZE)]
        yield from chunk
        if len(chunk) < _CHUNK_SIZE:
            return

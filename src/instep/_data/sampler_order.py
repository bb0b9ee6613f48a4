"""Draws from the user's sampler, so that every rank gets the same order from the seed and the epoch."""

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

_AT_A_TIME = 4096  # seeding the generators takes as long as drawing a few hundred


def _with_inner(sampler: Any) -> list[Any]:
    return [sampler, *(_with_inner(sampler.sampler) if hasattr(sampler, "sampler") else ())]


def refuse_unfit(name: str, sampler: Any) -> None:
    if not hasattr(sampler, "__iter__") or isinstance(sampler, Iterator):
        raise ArgumentTypeError(
            f"{name} is a {type(sampler).__name__}, which cannot be gone through in each epoch.\n"
            "Pass a Sampler or a list."
        )
    if any(isinstance(each, DistributedSampler) and each.num_replicas > 1 for each in _with_inner(sampler)):
        raise ArgumentError(
            f"{name} gives one rank's samples, but instep.Batches shares them out by itself.\n"
            "Pass the sampler that you would use in one process."
        )


def draws_with_replacement(sampler: Any) -> bool:
    return any(getattr(each, "replacement", False) is True for each in _with_inner(sampler))


class Drawing:
    """Each pass goes through a copy of the sampler, so an epoch's order never depends on a look or a resume.

    Some samplers get a new order only by being gone through, since they count their passes or have a generator of their
    own. Such a sampler is gone through once for each earlier epoch, as it would be in one process.
    """

    def __init__(self, sampler: Any) -> None:
        self.sampler = sampler
        self._at_first: Any = None
        self._passes = 0  # that the user's own object has had
        self._ignores_the_epoch: bool | None = None

    def drawn(self, seed: int, epoch: int) -> Iterator[Any]:
        goes_by_passes = self._passes or (epoch and self._needs_passes(seed))
        sampler = self._after_passes(seed, epoch) if goes_by_passes else self.sampler
        duplicate = SourceCopy(sampler)
        return _drawn(duplicate.copy, seed, epoch, duplicate.follow)

    def _needs_passes(self, seed: int) -> bool:
        if self._ignores_the_epoch is None:
            starts = (
                itertools.islice(_drawn(SourceCopy(self.sampler).copy, seed, epoch), _AT_A_TIME) for epoch in (0, 1)
            )
            is_plain = isinstance(self.sampler, Sequence)
            self._ignores_the_epoch = not is_plain and len({digests.of(list(start)) for start in starts}) == 1
        return self._ignores_the_epoch

    def _after_passes(self, seed: int, epoch: int) -> Any:
        if not self._passes:
            self._at_first = SourceCopy(self.sampler).copy
        goes_back = epoch < self._passes
        sampler = SourceCopy(self._at_first).copy if goes_back else self.sampler
        for earlier in range(0 if goes_back else self._passes, epoch):
            most = _AT_A_TIME  # it may never end
            with contextlib.suppress(TypeError, NotImplementedError):
                most = len(sampler) + 1
            deque(itertools.islice(_drawn(sampler, seed, earlier), most), maxlen=0)
        self._passes = max(self._passes, epoch)
        return sampler


def _prepare(sampler: Any, seed: int, epoch: int) -> None:
    rng.seed_from("preparing", seed, epoch)  # `set_epoch` may shuffle
    for each in _with_inner(sampler):
        if hasattr(each, "set_epoch"):
            each.set_epoch(epoch)
        if isinstance(generator := getattr(each, "generator", None), torch.Generator):
            generator.manual_seed(rng.derive("sampler", seed, epoch))


def _drawn(sampler: Any, seed: int, epoch: int, before_drawing: Callable[[], None] = lambda: None) -> Iterator[Any]:
    """Go through it, a few thousand items at a time, since it may never end."""
    items = None
    for turn in itertools.count():
        before_drawing()
        with rng.kept():
            if items is None:
                _prepare(sampler, seed, epoch)
            rng.seed_from("sampling", seed, epoch, turn)
            items = iter(sampler) if items is None else items
            some = [copy.copy(item) for item in itertools.islice(items, _AT_A_TIME)]  # it may fill one list anew
        yield from some
        if len(some) < _AT_A_TIME:
            return

"""Checks that all ranks train on the same epoch of each `instep.DistributedSampler`.

The sampler moves on to the next epoch by itself, but a peek such as `next(iter(loader))` on one rank must not count. So
the ranks report their new iterations over a sampler at the next gradient sync. One that all ranks have under way is
being trained on. If all ranks have begun one, and their epochs differ, samples would be lost, and that is an error.
"""

from __future__ import annotations

import threading
import weakref
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from instep._utils.errors import MismatchError, rank_table


class TrackedIteration(Protocol):
    """One iteration over a sampler, as far as this check needs to know it."""

    sampler: str  # its description, in the same words on all ranks
    ranks: int  # the world size that it shards the data for
    epoch: int

    @property
    def must_match(self) -> bool:
        """Whether the other ranks have to be in the same epoch, if they have just begun an iteration too."""

    @property
    def is_complete(self) -> bool: ...

    @property
    def interrupts_another(self) -> bool:
        """Whether it was a peek in the midst of another iteration, which goes on."""

    def after_comparison(self, is_on_all_ranks: bool, /) -> None:
        """Receive the result of a comparison: whether every rank has such an iteration under way."""


class _IterationReport(NamedTuple):
    """What a rank tells the others about one iteration."""

    sampler: str
    epoch: int
    must_match: bool
    is_complete: bool


class SamplerEpochCheck:
    """Keeps each iteration over a sampler until all ranks are found to have it under way."""

    def __init__(self) -> None:
        # Each with whether it is new, which it is until it has been compared once.
        self._unconfirmed: weakref.WeakKeyDictionary[TrackedIteration, bool] = weakref.WeakKeyDictionary()
        self._reported: dict[TrackedIteration, bool] = {}  # from `report` to `compare`
        self._lock = threading.Lock()  # a loader may be read on another thread

    def add(self, new: TrackedIteration, in_place_of: TrackedIteration | None) -> None:
        with self._lock:
            self._unconfirmed[new] = True
            if in_place_of is not None:
                self._unconfirmed.pop(in_place_of, None)

    def _unconfirmed_for(self, world_size: int) -> dict[TrackedIteration, bool]:
        with self._lock:
            return {each: is_new for each, is_new in self._unconfirmed.items() if each.ranks == world_size}

    def has_report(self, world_size: int) -> bool:
        return bool(self._unconfirmed) and world_size > 1 and any(self._unconfirmed_for(world_size).values())

    def report(self, world_size: int) -> list[_IterationReport]:
        self._reported = self._unconfirmed_for(world_size)
        return [
            _IterationReport(each.sampler, each.epoch, is_new and each.must_match, each.is_complete)
            for each, is_new in self._reported.items()
            if not each.interrupts_another
        ]

    def compare(self, reports: Mapping[int, Any]) -> None:
        """Tell each reported iteration whether all ranks have it, and raise if the ranks are in different epochs."""
        by_rank = {rank: list(map(_IterationReport._make, report)) for rank, report in reports.items()}
        under_way = [
            Counter((each.sampler, each.epoch) for each in own if not each.is_complete) for own in by_rank.values()
        ]
        reported, self._reported = self._reported, {}
        with self._lock:
            for iteration in reported:
                counts = {of_rank[iteration.sampler, iteration.epoch] for of_rank in under_way}
                is_on_all_ranks = len(counts) == 1 and 0 not in counts
                iteration.after_comparison(is_on_all_ranks)
                if is_on_all_ranks:
                    self._unconfirmed.pop(iteration, None)
                else:
                    self._unconfirmed[iteration] = False
        for sampler in sorted({each.sampler for own in by_rank.values() for each in own}):
            _check_epochs(sampler, by_rank)


def _check_epochs(sampler: str, by_rank: Mapping[int, list[_IterationReport]]) -> None:
    """Raise if every rank has just begun an iteration over this sampler, and they have no epoch in common."""
    epochs = {
        rank: [each.epoch for each in own if each.must_match and each.sampler == sampler]
        for rank, own in by_rank.items()
    }
    if all(epochs.values()) and not set.intersection(*map(set, epochs.values())):
        table = rank_table({rank: [f"epoch {own[0]}"] for rank, own in epochs.items()})
        raise MismatchError(
            f"the ranks train on different epochs of {sampler}, so samples would be lost.\n{table}\n"
            "Some ranks alone iterated over the loader, loaded its state or chose an epoch. Do that on all, "
            "or call sampler.set_epoch(epoch) on every rank before each pass."
        )

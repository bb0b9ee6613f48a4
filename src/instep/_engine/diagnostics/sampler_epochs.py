"""Tells the passes over a sampler that training has used from those that were only a look."""

from __future__ import annotations

import threading
import weakref
from collections import Counter
from collections.abc import Mapping
from typing import Any, Protocol

from instep._utils.errors import MismatchError, rank_table


class TrackedIteration(Protocol):
    sampler: str  # the same words on all ranks
    ranks: int
    epoch: int

    @property
    def must_match(self) -> bool:
        """Say whether the other ranks have to be in the same epoch, if they have just begun one too."""

    @property
    def is_complete(self) -> bool: ...

    @property
    def interrupts_another(self) -> bool:
        """Say whether it was a look in the midst of a pass that goes on."""

    def hear(self, all_have_one: bool) -> None: ...


class SamplerEpochCheck:
    """A pass is trained on once every rank has one at a backward or a step."""

    def __init__(self) -> None:
        self._is_new: weakref.WeakKeyDictionary[TrackedIteration, bool] = weakref.WeakKeyDictionary()
        self._reported: dict[TrackedIteration, bool] = {}
        self._lock = threading.Lock()  # a loader may be read on another thread

    def add(self, new: TrackedIteration, in_place_of: TrackedIteration | None) -> None:
        with self._lock:
            self._is_new[new] = True
            if in_place_of is not None:
                self._is_new.pop(in_place_of, None)

    def _open(self, ranks: int) -> dict[TrackedIteration, bool]:
        with self._lock:
            return {each: is_new for each, is_new in self._is_new.items() if each.ranks == ranks}

    def has_news(self, ranks: int) -> bool:
        return bool(self._is_new) and ranks > 1 and any(self._open(ranks).values())

    def report(self, ranks: int) -> Any:
        self._reported = self._open(ranks)
        listed = ((each, is_new) for each, is_new in self._reported.items() if not each.interrupts_another)
        return [[each.sampler, each.epoch, is_new and each.must_match, each.is_complete] for each, is_new in listed]

    def hear(self, reports: Mapping[int, Any]) -> None:
        reported, self._reported = self._reported, {}
        counts = [
            Counter((s, epoch) for s, epoch, _, is_complete in report if not is_complete) for report in reports.values()
        ]
        with self._lock:
            for each in reported:
                key = each.sampler, each.epoch
                each.hear(is_everywhere := counts[0][key] > 0 and len({count[key] for count in counts}) == 1)
                self._is_new[each] = False
                if is_everywhere:
                    del self._is_new[each]
        for sampler in sorted({sampler for report in reports.values() for sampler, *_ in report}):
            epochs = {
                rank: [e for s, e, must, _ in report if must and s == sampler] for rank, report in reports.items()
            }
            if all(epochs.values()) and not set.intersection(*map(set, epochs.values())):
                table = rank_table({rank: [f"epoch {own[0]}"] for rank, own in epochs.items()})
                raise MismatchError(
                    f"the ranks train on different epochs of {sampler}, so samples would be lost.\n{table}\n"
                    "Some ranks alone went through the loader, loaded its state or chose an epoch. Do that on all, "
                    "or call sampler.set_epoch(epoch) on every rank before each pass."
                )

"""`balance=True`: deals out a batch's parts by the ranks' speeds. All ranks decide alike, from the same numbers."""

from __future__ import annotations

import contextlib
import functools
import heapq
import itertools
import logging
import statistics
import struct
from collections import deque
from collections.abc import Iterator, Sequence
from typing import TypeVar

from instep._engine.group import ReplicaGroup
from instep._engine.runtime import runtime
from instep._parts.part import Assignment, assignment_of, even_assignment, parts_by_rank
from instep._utils.errors import name_ranks

Item = TypeVar("Item")
_LOOPS_IN_A_ROUND = 8
_LEAST_GAIN = 1.05  # a change makes workers read again
_REPORT = struct.Struct("<d?")


def _longest(assignment: Assignment, seconds: Sequence[float]) -> float:
    return max(count * each for count, each in zip(parts_by_rank(assignment), seconds, strict=True))


def better_assignment(present: Assignment, rounds: Sequence[Sequence[float]]) -> Assignment:
    """Each round has each rank's time for a part. A new deal must gain in every one of them."""
    seconds, parts = list(map(statistics.fmean, zip(*rounds, strict=True))), present[-1]
    # Every rank keeps one part, without which nobody would see it recover.
    counts, next_ends = [1] * len(seconds), sorted((2 * each, rank) for rank, each in enumerate(seconds))
    for _ in range(parts - len(seconds)):
        end, rank = next_ends[0]
        heapq.heapreplace(next_ends, (end + seconds[rank], rank))
        counts[rank] += 1
    best, even = assignment_of(counts), even_assignment(parts, len(seconds))
    for assignment in (even, best) if _longest(even, seconds) <= _LEAST_GAIN * _longest(best, seconds) else (best,):
        if all(_longest(present, each) > _LEAST_GAIN * _longest(assignment, each) for each in rounds):
            return assignment
    return present


class Balance:
    def __init__(self, parts: int, ranks: int, generation: int) -> None:
        self.serves = ranks, generation
        self._assignment = self._wanted = even_assignment(parts, ranks)
        self._waits_out: int | None = None  # the epoch in which a stream keeps its deal
        self._loops = 0
        self._own: deque[float] = deque(maxlen=_LOOPS_IN_A_ROUND)  # seconds for a part, in the latest loops
        self._loading_s = 0.0  # since the last of them
        self._rounds: deque[list[float]] = deque(maxlen=2)

    def deal_in(self, epoch: int) -> Assignment:
        return self._assignment if epoch == self._waits_out else self._wanted

    def timing(self, parts: int) -> contextlib.AbstractContextManager[None]:
        """Surround a loop over so many parts, or with 0 the loading for it. A device's time is known only later."""
        return runtime.clock.timing_own_work(functools.partial(self._note, parts))

    def timed(self, loading: Iterator[Item]) -> Iterator[Item]:
        while True:
            with self.timing(0):
                loaded = list(itertools.islice(loading, 1))
            if not loaded:
                return
            yield loaded.pop()

    def _note(self, parts: int, seconds: float) -> None:
        seconds, self._loading_s = self._loading_s + seconds, 0.0
        if parts:
            self._own.append(seconds / parts)
        else:
            self._loading_s = seconds

    def reconsider(self, group: ReplicaGroup, epoch: int, can_move: bool) -> None:
        """Call this when the ranks have met at the end of a loop."""
        self._loops += 1
        if self._loops % _LOOPS_IN_A_ROUND:
            return
        with group.collective_scope():
            joined = group.control.gather_bytes(_REPORT.pack(statistics.median(self._own or [0]), can_move))
        seconds, can_all_move = zip(*_REPORT.iter_unpack(joined), strict=True)
        if not all(seconds):
            return
        self._rounds.append(list(seconds))
        if len(self._rounds) > 1 and (assignment := better_assignment(self._wanted, self._rounds)) != self._wanted:
            self._assignment, self._wanted = self.deal_in(epoch), assignment
            self._waits_out = None if all(can_all_move) else epoch
            self._rounds.clear()
            if group.control.rank == 0:
                when = "batch" if self._waits_out is None else "epoch"
                logging.getLogger("instep").warning("instep: from the next %s, %s.", when, _in_words(assignment, group))


def _in_words(assignment: Assignment, group: ReplicaGroup) -> str:
    takers: dict[int, list[int]] = {}
    for name, count in zip(group.control.global_ranks, parts_by_rank(assignment), strict=True):
        takers.setdefault(count, []).append(name)
    shares = ", ".join(f"{count} to {name_ranks(takers[count])}" for count in sorted(takers))
    return f"the {assignment[-1]} parts go by the ranks' speeds: {shares}"

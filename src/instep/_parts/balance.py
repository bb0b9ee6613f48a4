"""`Batches(balance=True)`: assigns more of a batch's parts to faster ranks.

Every few loops, the ranks gather their times for a part. All compute the same assignment from those numbers.
"""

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
from instep._torch.rng import started_accelerator
from instep._utils.errors import format_list, format_ranks

Item = TypeVar("Item")
_LOOPS_PER_MEASUREMENT = 8
_MIN_SPEEDUP = 1.05  # a change has a cost, since the loader's workers must read their parts again
_REPORT = struct.Struct("<d?")  # a rank's seconds for a part, and whether its parts can move to another rank at once


def _batch_seconds(assignment: Assignment, seconds: Sequence[float]) -> float:
    """Return how long the last rank takes for its parts, given each rank's seconds for one."""
    return max(count * each for count, each in zip(parts_by_rank(assignment), seconds, strict=True))


def _is_clearly_faster(assignment: Assignment, than: Assignment, seconds: Sequence[float]) -> bool:
    return _batch_seconds(than, seconds) > _MIN_SPEEDUP * _batch_seconds(assignment, seconds)


def better_assignment(present: Assignment, measurements: Sequence[Sequence[float]]) -> Assignment:
    """Return an assignment that is clearly faster in every one of the measurements, or else the present one.

    Each measurement has each rank's seconds for a part. The even assignment is preferred if it is nearly the best.
    """
    seconds, parts = list(map(statistics.fmean, zip(*measurements, strict=True))), present[-1]
    # Every rank keeps one part, without which nobody would see it recover. Each further part goes to the rank that
    # would finish it first.
    counts, next_ends = [1] * len(seconds), sorted((2 * each, rank) for rank, each in enumerate(seconds))
    for _ in range(parts - len(seconds)):
        end, rank = next_ends[0]
        heapq.heapreplace(next_ends, (end + seconds[rank], rank))
        counts[rank] += 1
    best, even = assignment_of(counts), even_assignment(parts, len(seconds))
    candidates = (best,) if _is_clearly_faster(best, even, seconds) else (even, best)
    for assignment in candidates:
        if all(_is_clearly_faster(assignment, present, each) for each in measurements):
            return assignment
    return present


class Balancer:
    """Times this rank's parts, and keeps the assignment for one `Batches` and one set of ranks."""

    def __init__(self, parts: int, ranks: int, generation: int) -> None:
        self.made_for = parts, ranks, generation
        self._former = self._latest = even_assignment(parts, ranks)
        # Shards of a stream that have no state cannot move in mid-epoch. That epoch keeps the former assignment.
        self._frozen_epoch: int | None = None
        self._loops = 0
        self._part_seconds: deque[float] = deque(maxlen=_LOOPS_PER_MEASUREMENT)  # in each of the latest loops
        self._loading_s = 0.0  # since the last of them
        self._measurements: deque[list[float]] = deque(maxlen=2)

    def assignment_in(self, epoch: int) -> Assignment:
        return self._former if epoch == self._frozen_epoch else self._latest

    def timing(self, parts: int) -> contextlib.AbstractContextManager[None]:
        """Time a loop over so many parts, or with 0 the loading for it. On an accelerator the result comes later."""
        return runtime.clock.measuring_compute(functools.partial(self._record_time, parts))

    def timed(self, loading: Iterator[Item]) -> Iterator[Item]:
        """Yield the items, and count the time that each takes to load towards the next loop."""
        while True:
            with self.timing(0):
                loaded = list(itertools.islice(loading, 1))
            if not loaded:
                return
            yield loaded.pop()

    def _record_time(self, parts: int, seconds: float) -> None:
        if parts:
            self._part_seconds.append((self._loading_s + seconds) / parts)
            self._loading_s = 0.0
        else:
            self._loading_s += seconds

    def after_loop(self, group: ReplicaGroup, epoch: int, can_move: bool) -> None:
        """Count a loop, after its last header exchange. Every few loops, gather the times and choose the assignment."""
        self._loops += 1
        if self._loops % _LOOPS_PER_MEASUREMENT:
            return
        with group.collective_scope():
            joined = group.control.gather_bytes(_REPORT.pack(statistics.median(self._part_seconds or [0]), can_move))
        seconds, can_all_move = zip(*_REPORT.iter_unpack(joined), strict=True)
        if not all(seconds):
            return
        self._measurements.append(list(seconds))
        if len(self._measurements) < 2:
            return
        if (assignment := better_assignment(self._latest, self._measurements)) != self._latest:
            self._former, self._latest = self.assignment_in(epoch), assignment
            self._frozen_epoch = None if all(can_all_move) else epoch
            self._measurements.clear()
            _log_change(assignment, group, "batch" if self._frozen_epoch is None else "epoch")


def _log_change(assignment: Assignment, group: ReplicaGroup, when: str) -> None:
    """Log a new assignment on rank 0, and say if it changes the parts' random numbers. Collective.

    CUDA spreads a large tensor's random numbers over the GPU's multiprocessors, so they depend on its model.
    """
    with group.collective_scope():
        models = sorted(set(group.control.gather(getattr(started_accelerator(), "get_device_name", str)())))
    text = f"instep: from the next {when}, {_describe(assignment, group)}."
    if len(models) > 1:
        text += (
            f" The ranks' devices differ ({format_list([name or 'CPU' for name in models])}), and so may their random "
            "numbers. A part that moves may get other dropout masks, so this run cannot be repeated exactly."
        )
    if group.control.rank == 0:
        logging.getLogger("instep").warning("%s", text)


def _describe(assignment: Assignment, group: ReplicaGroup) -> str:
    ranks_by_count: dict[int, list[int]] = {}
    for rank, count in zip(group.control.global_ranks, parts_by_rank(assignment), strict=True):
        ranks_by_count.setdefault(count, []).append(rank)
    listing = ", ".join(f"{count} to {format_ranks(ranks_by_count[count])}" for count in sorted(ranks_by_count))
    return f"the {assignment[-1]} parts go by the ranks' speeds: {listing}"

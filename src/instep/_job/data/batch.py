"""One batch, as one rank goes through it."""

from __future__ import annotations

import contextlib
import functools
import math
import sys
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from instep._api import group_of, skip
from instep._base.errors import ArgumentError, ArgumentTypeError, InstepError, name_some
from instep._job.data.cutting import Pass, Portion
from instep._job.data.stand_in import Habits, adding_nothing
from instep._job.data.sums import Sums
from instep._runtime import Kind, Visit, gather_numbers, runtime
from instep._torch import generators

_DOING = "the loop over a batch's parts"


class Source(NamedTuple):
    """What the batches of one pass have in common."""

    owner: object
    title: str  # the same words on all ranks
    cutting: Pass
    process_group: dist.ProcessGroup | None
    note_used: Callable[[int], None]
    read_again: Callable[[int], tuple[Portion, list[Any], Source]]  # a batch, for the ranks that there are now
    count_in: Callable[[Any], Any] | None  # a part's data
    has_indices: bool
    habits: defaultdict[object, Habits]  # by the place of the loop in the script


class Batch:
    """Gives this rank's parts as (data, weight), any number of times.

    Attributes:
        index: Its number in the epoch, also after a resume.
        size: Its samples, on all ranks together.
        part: The number of the part that a loop over it is at.
    """

    def __init__(self, portion: Portion, data: list[Any], source: Source) -> None:
        self.index, self.size = portion.index, portion.size
        self._visits = 0  # that went to the end
        self._habits, self._sums = Habits(), Sums()
        self._has_sat_out = False  # of a pass, for lack of a part
        self._weight = 0.0
        self._visit: Visit | None = None
        self._take(portion, data, source)

    def _take(self, portion: Portion, data: list[Any], source: Source) -> None:
        self._portion, self._data, self._source = portion, data, source
        self._at = portion.parts[0]
        self._own_counts: list[float] = [len(part.samples) for part in portion.parts]
        self._total: float | None = self.size if source.count_in is None else None

    def _follow_the_ranks(self) -> None:
        if self._source.cutting.generation != runtime.guard.generation:
            self._take(*self._source.read_again(self.index))

    @property
    def part(self) -> int:
        self._habits.reads_part = True
        return self._at.key[-1]

    @property
    def indices(self) -> list[Any]:
        """The places in the dataset of the present part's samples."""
        if not self._source.has_indices:
            raise InstepError("the samples of a stream have no indices.\nLet each of its items carry an id.")
        return list(self._at.samples)

    @property
    def count(self) -> float:
        """The tokens of the whole batch, as `count=` gives them, or else its samples. The first use is collective."""
        if self._total is None:
            total = runtime.guard.repeat("batch.count", self._add_up_counts)
            if math.isnan(total):
                raise ArgumentError(
                    f"count gave a negative or infinite number in batch {self.index}.\nHave it count tokens."
                )
            self._total = int(total) if total == int(total) else total
        return self._total

    def _add_up_counts(self) -> float:
        self._follow_the_ranks()
        assert self._source.count_in is not None
        self._own_counts = [float(self._source.count_in(data)) for data in self._data[: self._portion.own]]
        own = sum(self._own_counts) if all(0 <= each < math.inf for each in self._own_counts) else math.nan
        group = group_of(self._source.process_group)
        return sum(each for (each,) in gather_numbers(group, [own], f"the count of batch {self.index}"))

    def _open_visit(self) -> Visit | None:
        return self._visit if self._visit is not None and runtime.parts.is_open(self._visit) else None

    def add(self, **values: Tensor | float) -> None:
        """Note numbers of the present part, such as its mean loss, for `sum` and `mean`. It waits for nothing."""
        if (visit := self._open_visit()) is None:
            raise InstepError("batch.add was called outside the loop over the batch's parts.\nCall it inside.")
        for name, value in values.items():
            if not (isinstance(value, int | float) or (hasattr(value, "item") and math.prod(value.shape) == 1)):
                raise ArgumentTypeError(f"{name} is not one number.\nPass batch.add a number, such as the mean loss.")
            if not visit.is_stand_in:
                number = value.detach().clone() if isinstance(value, Tensor) else value
                self._sums.add(name, number, self._weight / self._source.cutting.ranks)

    def sum(self, name: str) -> float:
        """Add up what `add` got under this name, over all ranks' parts. The first call after a loop is collective."""
        return self._totals_of(name)[0]

    def mean(self, name: str) -> float:
        """Do as `sum`, with each part weighted by its share of the batch's samples, or of its `count`."""
        return self._totals_of(name)[1]

    def _totals_of(self, name: str) -> list[float]:
        if self._open_visit() is not None:
            raise InstepError("a batch has no sums inside the loop over its parts.\nAsk for them after that loop.")
        if self._sums.needs_exchange:
            group = group_of(self._source.process_group)
            runtime.parts.note_collective()
            with group.operation():
                group.meet_at(Kind.ROWS, f"the sums of batch {self.index}", f"sums {self.index}")
                self._sums.take(group.control.gather(self._sums.own()))
        if name not in self._sums.totals:
            known = name_some(sorted(self._sums.totals)) or "nothing"
            raise ArgumentError(f"this batch has sums of {known}, and none of {name!r}.\nPass it to batch.add first.")
        return self._sums.totals[name]

    def __iter__(self) -> Iterator[tuple[Any, float]]:
        caller = sys._getframe(1)
        habits = self._source.habits[caller.f_code, caller.f_lineno]
        visits: list[Visit] = []  # one for each try
        parts = functools.partial(self._parts, habits, visits)
        sums = yield from runtime.guard.loop(self, self._source.owner, parts, self._sums.own)
        self._finish(visits[-1])
        if sums is not None:
            self._sums.take(sums)

    def _parts(self, habits: Habits, visits: list[Visit]) -> Generator[tuple[Any, float], None, None]:
        """Go through this rank's parts. After a rank is lost, this may be called again for the same loop."""
        self._follow_the_ranks()
        portion, source, self._habits = self._portion, self._source, habits
        title, allows_steps = f"batch {self.index} of {source.title}", source.cutting.parts <= source.cutting.ranks
        self._visit = visit = Visit(title, source.owner, portion.own, portion.turns, allows_steps)
        visits.append(visit)
        activity, steps = runtime.passes.activity, runtime.steps
        self._sums.begin_loop()
        if habits.has_late_collectives:
            visit.note_collective()  # a rank's only backward could not know that one will follow
        total = self.count  # all ranks exchange it before any looks on
        if portion.own and portion.leaves_ranks_out:
            visit.onlookers_in = group_of(source.process_group)
        if not portion.own and not self._others_need_this_rank():
            self._has_sat_out = True
        elif not portion.own and self._has_sat_out and habits.is_better_left_out():
            self._answer_without_the_body()
        else:
            yield from self._go_through(visit, total)
        habits.needs_every_rank |= visit.has_collectives or runtime.steps != steps
        if portion.leaves_ranks_out:
            self._meet_ranks_without_parts(has_trained=runtime.passes.activity != activity)

    def _others_need_this_rank(self) -> bool:
        """Say whether a rank with no part must run the loop's body.

        It must not in an evaluation, which is to see each sample once. Only what the others do can tell.
        """
        group = group_of(self._source.process_group)
        with group.operation():
            return group.look_on(_DOING) != Kind.END_OF_PARTS

    def _answer_without_the_body(self) -> None:
        """Take part in the others' backward passes. The body would look for a rollout that this rank never made."""
        runtime.passes.note_training()
        skip()
        while self._others_need_this_rank():
            skip()

    def _go_through(self, visit: Visit, total: float) -> Iterator[tuple[Any, float]]:
        parts, passes = runtime.parts, runtime.passes  # this may be closed at exit, when the module's names are gone
        parts.enter(visit, generators.keep())
        try:
            while visit.turns_left:
                turn, before = min(visit.turn, len(self._data) - 1), passes.activity
                part = self._at = self._portion.parts[turn]
                failures, visit.has_trained_in_turn = passes.failures, False
                generators.seed_from("running", *part.key, self._visits)
                ranks, is_empty = self._source.cutting.ranks, visit.is_stand_in or not total
                self._weight = 0.0 if is_empty else ranks * self._own_counts[turn] / total
                with adding_nothing(visit) if visit.is_stand_in else contextlib.nullcontext():
                    yield self._data[turn], self._weight
                visit.advance()
        except GeneratorExit:
            has_trained = passes.activity != before and passes.failures == failures
            if visit.turns_left == 1 and has_trained and parts.is_open(visit):  # `zip` never asks for the end
                self._finish(visit)
            raise
        finally:
            parts.leave(visit)

    def _meet_ranks_without_parts(self, has_trained: bool) -> None:
        group = group_of(self._source.process_group)
        with group.operation():
            meeting = group.meet_at(Kind.END_OF_PARTS, f"the end of {_DOING}", flag=has_trained)
        if meeting.decision.tally.flag and not has_trained:  # so the others did it under no_sync
            for replica in group.replicas:
                replica.ledger.note_local_work()

    def _finish(self, visit: Visit) -> None:
        self._visits += 1
        self._habits.has_late_collectives |= visit.has_late_collectives
        self._sums.end_loop()
        runtime.parts.finish(visit)
        self._source.note_used(self.index)

"""One batch, as one rank goes through it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from instep._api import group_of, skip
from instep._base.errors import ArgumentError, InstepError
from instep._job.data.cutting import Portion
from instep._runtime import Kind, Visit, gather_numbers, runtime
from instep._tensors.kinds import is_lazy
from instep._torch import generators

_DOING = "the loop over a batch's parts"


@dataclasses.dataclass
class Habits:
    """What one loop over the parts has done with earlier batches. A rank with no part goes by it."""

    has_late_collectives: bool = False  # after a backward pass
    needs_every_rank: bool = False  # for a collective or a step
    reads_part: bool = False  # so it may look up what an earlier pass made of that part


class Source(NamedTuple):
    """What the batches of one pass have in common."""

    owner: object
    title: str  # the same words on all ranks
    ranks: int
    process_group: dist.ProcessGroup | None
    allows_steps: bool  # inside a part
    note_used: Callable[[int], None]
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
        self._portion, self._data, self._source = portion, data, source
        self._visits = 0  # that went to the end
        self._at, self._habits = portion.parts[0], Habits()
        self._has_sat_out = False  # of a pass, for lack of a part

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
        return self._counts[1]

    @functools.cached_property
    def _counts(self) -> tuple[list[float], float]:
        """Give those of this rank's parts, and the total."""
        if (count := self._source.count_in) is None:
            return [len(part.samples) for part in self._portion.parts], self.size
        own = [float(count(data)) for data in self._data[: self._portion.own]]
        is_valid = all(0 <= each < math.inf for each in own)
        group, doing = group_of(self._source.process_group), f"the count of batch {self.index}"
        total = sum(each for (each,) in gather_numbers(group, [sum(own) if is_valid else math.nan], doing))
        if math.isnan(total):
            raise ArgumentError(
                f"count gave a negative or infinite number in batch {self.index}.\nHave it count tokens."
            )
        return own, int(total) if total == int(total) else total

    def __iter__(self) -> Iterator[tuple[Any, float]]:
        portion, source = self._portion, self._source
        visit = Visit(
            f"batch {self.index} of {source.title}", source.owner, portion.own, portion.turns, source.allows_steps
        )
        caller, before = sys._getframe(1), runtime.passes.activity
        self._habits = habits = source.habits[caller.f_code, caller.f_lineno]
        if habits.has_late_collectives:
            visit.note_collective()  # a rank's only backward could not know that one will follow
        self.count  # noqa: B018 - all ranks exchange it before any looks on
        if portion.own and portion.leaves_ranks_out:
            visit.onlookers_in = group_of(source.process_group)
        steps = runtime.steps
        if not portion.own and not self._others_need_this_rank():
            self._has_sat_out = True
        elif self._has_sat_out and habits.reads_part and not habits.needs_every_rank and not _has_old_gradients():
            self._answer_without_the_body()
        else:
            yield from self._go_through(visit)
        habits.needs_every_rank |= visit.has_collectives or runtime.steps != steps
        if portion.leaves_ranks_out:
            group = group_of(source.process_group)
            with group.operation():
                has_trained = runtime.passes.activity != before
                meeting = group.meet_at(Kind.END_OF_PARTS, f"the end of {_DOING}", flag=has_trained)
            if meeting.decision.tally.flag and not has_trained:  # so the others did it under no_sync
                for replica in group.replicas:
                    replica.ledger.note_local_work()
        self._finish(visit)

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

    def _go_through(self, visit: Visit) -> Iterator[tuple[Any, float]]:
        runtime.parts.enter(visit, generators.keep())
        try:
            while visit.turns_left:
                turn, before = min(visit.turn, len(self._data) - 1), runtime.passes.activity
                part = self._at = self._portion.parts[turn]
                failures, visit.has_trained_in_turn = runtime.passes.failures, False
                generators.seed_from("running", *part.key, self._visits)
                counts, total = self._counts
                weight = 0.0 if visit.is_stand_in or not total else self._source.ranks * counts[turn] / total
                with _adding_nothing(visit) if visit.is_stand_in else contextlib.nullcontext():
                    yield self._data[turn], weight
                visit.advance()
        except GeneratorExit:
            has_trained = runtime.passes.activity != before and runtime.passes.failures == failures
            if visit.turns_left == 1 and has_trained:  # `zip` never asks for the end
                self._finish(visit)
            raise
        finally:
            runtime.parts.leave(visit)

    def _finish(self, visit: Visit) -> None:
        self._visits += 1
        self._habits.has_late_collectives |= visit.has_late_collectives
        runtime.parts.finish(visit)
        self._source.note_used(self.index)


def _has_old_gradients() -> bool:
    """Say whether gradients are left from an earlier step, which the loop's body may be the one to clear."""
    for replica in runtime.replicas():
        if any(map(Tensor.any, (now := replica.observe()).chosen(now.present - replica.ledger.fresh))):
            return True
    return False


@contextlib.contextmanager
def _adding_nothing(visit: Visit) -> Iterator[None]:
    """Surround a turn that only repeats a part. Its gradients are dropped, and its changes to buffers with a rule."""

    def drop(gradient: torch.Tensor | None) -> torch.Tensor | None:
        # A loss that is made of all ranks' rows counts on every rank, and has left out this one's.
        return None if gradient is None or visit.shares_its_loss else torch.zeros_like(gradient)

    with contextlib.ExitStack() as stack:
        for member in (member for group in runtime.groups for member in group.members):
            if member.replica.options.buffers:
                stack.enter_context(member.buffers.dropping_changes())
            for parameter in member.replica.named_parameters().values():
                if parameter.requires_grad and not is_lazy(parameter):
                    stack.callback(parameter.register_hook(drop).remove)
        yield

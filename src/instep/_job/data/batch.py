"""One batch, as one rank goes through it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch.distributed as dist

from instep._api import group_of
from instep._job.data.cutting import Portion
from instep._runtime import Kind, Visit, runtime
from instep._torch import generators

_DOING = "the loop over a batch's parts"


class Source(NamedTuple):
    """What the batches of one pass have in common."""

    owner: object
    title: str  # the same words on all ranks
    ranks: int
    process_group: dist.ProcessGroup | None
    allows_steps: bool  # inside a part
    note_used: Callable[[int], None]


class Batch:
    """Gives this rank's parts as (data, weight), any number of times.

    Attributes:
        index: Its number in the epoch, also after a resume.
        size: Its samples, on all ranks together.
    """

    def __init__(self, portion: Portion, data: list[Any], source: Source) -> None:
        self.index, self.size = portion.index, portion.size
        self._portion, self._data, self._source = portion, data, source
        self._visits = 0  # that went to the end

    def __iter__(self) -> Iterator[tuple[Any, float]]:
        portion, source = self._portion, self._source
        visit = Visit(
            f"batch {self.index} of {source.title}", source.owner, portion.own, portion.turns, source.allows_steps
        )
        if portion.own and portion.leaves_ranks_out:
            visit.onlookers_in = group_of(source.process_group)
        if portion.own or self._others_need_this_rank():
            yield from self._go_through(visit)
        if portion.leaves_ranks_out:
            group = group_of(source.process_group)
            with group.operation():
                group.meet_at(Kind.END_OF_PARTS, f"the end of {_DOING}")
        self._finish(visit)

    def _others_need_this_rank(self) -> bool:
        """Say whether a rank with no part must run the loop's body.

        It must not in an evaluation, which is to see each sample once. Only what the others do can tell.
        """
        group = group_of(self._source.process_group)
        with group.operation():
            return group.look_on(_DOING) != Kind.END_OF_PARTS

    def _go_through(self, visit: Visit) -> Iterator[tuple[Any, float]]:
        runtime.parts.enter(visit, generators.keep())
        try:
            while visit.turns_left:
                turn, before = min(visit.turn, len(self._data) - 1), runtime.passes.activity
                part = self._portion.parts[turn]
                generators.seed_from("running", *part.key, self._visits)
                weight = 0.0 if visit.is_stand_in else self._source.ranks * len(part.samples) / self.size
                with _dropping_changes() if visit.is_stand_in else contextlib.nullcontext():
                    yield self._data[turn], weight
                visit.advance()
        except GeneratorExit:
            if visit.turns_left == 1 and runtime.passes.activity != before:  # `zip` never asks for the end
                self._finish(visit)
            raise
        finally:
            runtime.parts.leave(visit)

    def _finish(self, visit: Visit) -> None:
        self._visits += 1
        runtime.parts.finish(visit)
        self._source.note_used(self.index)


@contextlib.contextmanager
def _dropping_changes() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for member in (member for group in runtime.groups for member in group.members):
            if member.replica.options.buffers:
                stack.enter_context(member.buffers.dropping_changes())
        yield

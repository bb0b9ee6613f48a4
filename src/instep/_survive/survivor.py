"""The guard of a job that survives: what it does at each point at which a rank may be lost, or may join."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Generator
from typing import Any

from torch.optim import Optimizer

from instep._base.errors import name_some
from instep._job.checkpoint import saving, together
from instep._job.checkpoint.checkpoint_file import RESERVED
from instep._job.data.batches import Batches
from instep._runtime import Guard, Holdings, Kind, runtime
from instep._survive import limits
from instep._survive.lease import Lease, log
from instep._survive.loops import Loops
from instep._survive.operations import Operations
from instep._survive.ranks import Ranks
from instep._survive.roster import Roster
from instep._torch import generators


class Survivor(Guard):
    allows_saving_behind = False  # a file that rank 0 still writes would be lost with it, and nobody would know

    def __init__(self, lease: Lease, roster: Roster) -> None:
        self.ranks, self._lease, self.default_parts = Ranks(lease, roster), lease, roster.founders
        self._is_founder = roster.states[lease.name] == "member"
        self._things: dict[str, Any] = {}  # that `load` got
        self._operations: Operations | None = None  # from the moment that this rank works with the others
        self._loops: Loops | None = None
        self._arrival: dict[str, Any] | None = None  # of a newcomer that has its state, and has not joined yet
        self._pauses_in: Batches | None = None  # before its next batch, as all ranks have agreed
        self._has_checked, self._has_stepped = False, False
        self._checked_optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()

    @property
    def generation(self) -> int:  # type: ignore[override]
        return self.ranks.generation

    def _outermost(self) -> Operations | None:
        """Give the operations, unless the coming one is part of another, or this rank is still alone."""
        operations = self._operations
        return None if operations is None or operations.is_inside or operations.group.closed else operations

    def keep_up_to_date(self, job: Any) -> None:
        self.ranks.jobs.add(job)

    def confirm_membership(self) -> None:
        if not self._things:
            limits.refuse_without_load("instep.save")
        self._lease.change()

    def before_collective(self) -> None:
        if (operations := self._outermost()) is not None:
            operations.own_work.before_collective()

    def attempt(self, doing: str, operation: Callable[[], Any]) -> Any:
        operations = self._outermost()
        return operation() if operations is None else operations.attempt(doing, operation)

    def repeat(self, doing: str, operation: Callable[[], Any]) -> Any:
        operations = self._outermost()
        return operation() if operations is None else operations.repeat(doing, operation)

    def around_backward(self, backward: Any) -> Any:
        def guarded(*arguments: Any) -> Any:
            if self._loops is None or not self._loops.is_running:
                return backward(*arguments)
            return self._loops.run_backward(functools.partial(backward, *arguments))

        return guarded

    def around_step_meeting(self, meet: Any) -> Any:
        def guarded(optimizer: Optimizer, holdings: Holdings, kind: Kind, met: frozenset[Any], **options: Any) -> None:
            operation = functools.partial(meet, optimizer, holdings, kind, met, **options)
            if met or runtime.guard is not self:  # the ranks may not meet again, and a forked worker is no rank
                operation()
            else:
                self._step(optimizer, holdings, operation)

        return guarded

    def _step(self, optimizer: Optimizer, holdings: Holdings, meet: Callable[[], None]) -> None:
        if (operations := self._operations) is None or self._loops is None:
            limits.refuse_without_load("optimizer.step()")
        if operations.is_inside:
            limits.refuse("it steps inside the loop over a batch's parts, which may run twice", "Step after that loop.")
        if optimizer not in self._checked_optimizers:
            limits.check_optimizer(optimizer, holdings, operations.group)
            self._checked_optimizers.add(optimizer)
        self._loops.refuse_cleared_gradients(holdings)
        operations.own_work.require_results()
        operations.repeat("optimizer.step()", meet, operations.own_work.half_overwritten)
        operations.own_work.note_step()
        self._has_stepped = True

    def loop(
        self, batch: Any, parts: Callable[[], Generator[Any, None, None]], sums: Callable[[], Any]
    ) -> Generator[Any, None, list[Any] | None]:
        if self._loops is None or self._outermost() is None:
            if self._loops is not None:
                self._loops.note_inner_loop()
            return (yield from super().loop(batch, parts, sums))
        self._lease.confirm_if_stale()
        owner = next((each for each in self._things.values() if each is batch._source.owner), None)

        def news(has_trained: bool) -> list[Any]:
            is_due = (self._has_stepped and not self._has_checked) or "waiting" in self._lease.latest.states.values()
            return [sums(), is_due and has_trained and owner is not None]

        reports = yield from self._loops.go_through(batch, parts, news)
        if any(wants_pause for _, wants_pause in reports):
            self._pauses_in = owner
        return [own for own, _ in reports]

    def between_batches(self, batches: object, may_be_alone: bool) -> bool:
        if self._arrival is not None and batches is self._things[self._arrival["batches"]]:
            generators.set_state(self._arrival["generators"])  # it may have drawn since, and the others have not
            self._arrival, self._has_checked = None, True
            self._begin()
        if batches is not self._pauses_in or may_be_alone or (operations := self._outermost()) is None:
            return False
        self._pauses_in, generation = None, self.generation
        offer = {"batches": next(name for name, thing in self._things.items() if thing is batches)}
        is_anyone_waiting: bool = self.repeat("the check of the state", functools.partial(self._prepare, offer))
        self._has_checked |= self._has_stepped
        # After a loss just now, the ranks may be at different points. The newcomers then wait for another batch.
        if is_anyone_waiting and generation == self.generation:
            self.ranks.change_if_current(self._invite)
            operations.regroup(offer if "content" in offer else None)
        return is_anyone_waiting

    @staticmethod
    def _invite(roster: Roster) -> None:
        roster.move(roster.having("waiting"), "guest")
        roster.generation += 1  # also if they have all died since

    def _prepare(self, offer: dict[str, Any]) -> bool:
        """Check that a newcomer could get all that it needs, add that to the offer, and say whether any waits."""
        with together.meeting("load", self._things) as ranks:
            limits.check_state(self._things, ranks.group)
            news = None
            if (
                content := saving.content_of(ranks, self._things, "could not give its state to a newcomer")
            ) is not None:
                news = [limits.what_differs(content, not self._has_checked), self._lease.change().having("waiting")]
                offer["content"] = content
            differing, waiting = ranks.group.control.announce(news, 0)
        if differing:
            fix = "Keep it equal on all ranks. Batches gives each part its own random numbers, without seed_each_rank."
            limits.refuse(f"each rank has its own state of {name_some(differing)}, which would die with it", fix)
        return bool(waiting)

    def load(self, things: dict[str, Any], read: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
        all_batches = [thing for thing in things.values() if isinstance(thing, Batches)]
        if self._things or not all_batches:
            return read(None)
        limits.check_things(things)
        if self._is_founder:
            values, offer = read(None), None
            self.ranks.attach()
        else:
            self.ranks.attach()
            if (offer := self.ranks.wait_for_state()) is None:
                log.warning("instep: no rank has survived, so the job goes on from its checkpoint, if it has one.")
            values = read(offer and offer["content"])
        self._things = things
        if offer is not None:
            self._arrival = {"batches": offer["batches"], "generators": offer["content"][RESERVED]["generators"][0]}
        else:
            self._begin()
            if not self._is_founder and len(all_batches) == 1:  # so that the others need not wait for a whole batch
                self._pauses_in = all_batches[0]
        return limits.NoPlainValues({name: value for name, value in values.items() if name in things})

    def _begin(self) -> None:
        """Join the members. The founders do so too, which shows at the start that they can make a new group."""
        assert self.ranks.group is not None
        self._operations = Operations(self.ranks, self.ranks.group)
        self._loops = Loops(self.ranks, self._operations)
        self._operations.regroup()

"""The guard of a job that survives: what it does at each point at which a rank may be lost, or may join."""

from __future__ import annotations

import functools
import json
import time
import weakref
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from instep._checkpoint import checkpoint_file
from instep._data.batches import Batches
from instep._engine.fault_tolerance import FaultTolerance
from instep._engine.hooks.parameter_owners import ParameterOwners
from instep._engine.runtime import runtime
from instep._protocol.sync_points import SyncReason
from instep._survive import identity, limits, newcomers
from instep._survive.budget import Budget
from instep._survive.lease import Lease, log
from instep._survive.membership import Membership
from instep._survive.operations import Operations
from instep._survive.other_batches import OtherBatches
from instep._survive.parts_loop import PartsLoop
from instep._survive.roster import Roster
from instep._transport.default_group import RendezvousInfo

_BRING_NO_VALUE = ("job.barrier", "job.stop_requested", "instep.save")


class Survivor(FaultTolerance):
    allows_background_save = False  # a file that rank 0 still writes would be lost with it, and nobody would know
    may_move_parts = True

    def __init__(self, lease: Lease, roster: Roster, budget: Budget) -> None:
        self.membership, self._lease, self.default_parts = Membership(lease, roster), lease, roster.size
        self._budget, self._top = budget, self.membership.top
        self._things: dict[str, Any] = {}  # that `load` got
        self._other_batches = OtherBatches()
        self._operations: Operations | None = None  # from the moment that this rank works with the others
        self._parts_loop: PartsLoop | None = None
        self._arrival: newcomers.Arrival | None = None  # of a newcomer that has its state, and has not joined yet
        self._pauses_in: str | None = None  # the Batches before whose next batch all ranks will pause
        self._looped_over: str | None = None  # the latest of the Batches among the things
        self._trained_on: set[str | None] = set()  # those that a step has followed
        self._has_checked = False
        self._joined_at: int | None = None  # a newcomer's count of steps, until its own steps have been checked
        self._checked_optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()

    @property
    def generation(self) -> int:  # type: ignore[override]
        return self.membership.generation

    @property
    def rendezvous_info(self) -> RendezvousInfo | None:  # type: ignore[override]
        return self._top.seat

    def _outermost(self) -> Operations | None:
        """Give the operations, unless the coming one is part of another, or this rank is still alone."""
        operations = self._operations
        return None if operations is None or operations.is_inside or operations.group.closed else operations

    def keep_up_to_date(self, job: Any) -> None:
        self._top.keep_up_to_date(job)

    def confirm_membership(self) -> None:
        if not self._things:
            limits.refuse_without_load("instep.save")
        self._lease.change()

    def before_collective(self, doing: str) -> None:
        if doing not in _BRING_NO_VALUE:
            self._top.note_collective(doing)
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
            if self._parts_loop is not None and runtime.fault_tolerance is self:
                self._parts_loop.before_backward()
            return backward(*arguments)

        return guarded

    def around_step_sync(self, meet: Any) -> Any:
        def guarded(
            optimizer: Optimizer, owners: ParameterOwners, kind: SyncReason, met: frozenset[Any], **options: Any
        ) -> None:
            operation = functools.partial(meet, optimizer, owners, kind, met, **options)
            if (
                met or runtime.fault_tolerance is not self
            ):  # the ranks may not meet again, and a forked worker is no rank
                operation()
            else:
                self._step(optimizer, owners, operation)

        return guarded

    def _step(self, optimizer: Optimizer, owners: ParameterOwners, meet: Callable[[], None]) -> None:
        if (operations := self._operations) is None:
            limits.refuse_without_load("optimizer.step()")
        if optimizer not in self._checked_optimizers:
            limits.check_optimizer(optimizer, owners, operations.group)
            self._checked_optimizers.add(optimizer)
        operations.repeat("optimizer.step()", meet, operations.own_work.half_overwritten)
        self._trained_on.add(self._looped_over)
        assert self._parts_loop is not None
        self._parts_loop.note_step()
        self._budget.note_step(runtime.steps)

    def run_parts(self, batches: object, attempt: Callable[[], object]) -> None:
        if self._parts_loop is None or self._outermost() is None:
            attempt()
            return
        self._lease.confirm_if_stale()
        name = next((name for name, thing in self._things.items() if thing is batches), None)
        self._looped_over = name or self._looped_over

        def wants_pause() -> bool:
            is_check_due = not self._has_checked or self._has_unchecked_steps()
            is_pause_due = is_check_due or "waiting" in self._lease.latest.states.values()
            return is_pause_due and name is not None and name in self._trained_on

        if self._parts_loop.run(attempt, wants_pause):
            self._pauses_in = name

    def _has_unchecked_steps(self) -> bool:
        """A newcomer whose script has lost a counter steps away from the others, which only a comparison shows."""
        return self._joined_at is not None and runtime.steps > self._joined_at

    def add_batches(self, batches: Batches) -> None:
        self._other_batches.add(batches)

    def between_batches(self, batches: object, may_be_alone: bool) -> None:
        if (arrival := self._arrival) is None:
            if self.rendezvous_info is not None and any(thing is batches for thing in self._things.values()):
                self._top.end()
        elif batches is self._things[arrival.batches]:
            arrival.finish(self.membership.group, self._other_batches)
            self._trained_on.add(arrival.batches)
            self._arrival, self._has_checked = None, True
            self._top.end()
            self._begin()
            self._joined_at = runtime.steps
        name, operations = self._pauses_in, self._outermost()
        if name is None or batches is not self._things[name] or operations is None:
            return
        if may_be_alone and operations.group.control.world_size > 1:
            return
        is_first_check = bool(self._trained_on) and not self._has_checked
        self._pauses_in, self._has_checked = None, self._has_checked or is_first_check
        if self._has_unchecked_steps() and not operations.own_work.unshared():
            self._joined_at = None
        newcomers.pause(self.membership, operations, self._things, self._other_batches, name, is_first_check)

    def load(self, path: str, things: dict[str, Any], read: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
        if self._things or not any(isinstance(thing, Batches) for thing in things.values()):
            return read(None)
        limits.check_start(things)
        self.membership.attach()
        values = self._load_as_founder(path, read) if self.membership.is_founder else self._load_live(things, read)
        self._things = things
        return limits.NoPlainValues({name: value for name, value in values.items() if name in things})

    def _load_as_founder(self, path: str, read: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
        if is_first := self.membership.first == self._lease.name:
            self._lease.store.set(f"code-{self._lease.latest.starts}", json.dumps(identity.own_code()))
        values = read(None)
        if is_first and checkpoint_file.exists(path):
            log.warning("instep: the job goes on from the checkpoint %s, after %d steps.", path, runtime.steps)
        elif is_first:
            log.warning("instep: there is no checkpoint at %s, so the job starts afresh.", path)
        self._begin()
        return values

    def _load_live(self, things: dict[str, Any], read: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
        while not self._lease.store.check([key := f"code-{self._lease.latest.starts}"]):  # until the founders' `load`
            time.sleep(0.05)
        identity.refuse_other_code(json.loads(self._lease.store.get(key)))
        self._arrival = newcomers.Arrival(self.membership.wait_for_state(), things, read)
        return self._arrival.load(self.membership.group)

    def _begin(self) -> None:
        """Join the members. The founders do so too, which shows at the start that they can make a new group."""
        self._operations = Operations(self.membership)
        self._parts_loop = PartsLoop(self.membership, self._operations)
        self._operations.regroup()

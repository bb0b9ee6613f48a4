"""The `FaultTolerance` of `--survive`, which the engine calls wherever a rank may be lost or may join."""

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
from instep._survive import identity, refusals
from instep._survive.batch_positions import BatchPositions
from instep._survive.lease import Lease, log
from instep._survive.membership import Membership
from instep._survive.operations import Operations
from instep._survive.parts_loop import RetryingPartsLoop
from instep._survive.restart_policy import RestartPolicy
from instep._survive.roster import Roster
from instep._survive.state_transfer import ReceivedState, check_state_and_admit
from instep._transport.default_group import RendezvousInfo

_ALLOWED_IN_SETUP_PHASE = ("job.barrier", "job.stop_requested", "instep.save")


class SurvivalManager(FaultTolerance):
    """Runs a rank's collectives so that they outlast a lost rank, and schedules the state checks at which ranks join.

    A state check comes between two batches: after the first step, whenever a rank waits to join, and after a joining
    rank's first step.
    """

    allows_background_save = False  # a file that rank 0 still writes would be lost with it, and nobody would know
    may_move_parts = True

    def __init__(self, lease: Lease, roster: Roster, restart_policy: RestartPolicy) -> None:
        self.lease, self.membership, self.default_parts = lease, Membership(lease, roster), roster.initial_world_size
        self._restart_policy, self._setup_phase = restart_policy, self.membership.setup_phase
        self._things: dict[str, Any] = {}  # the keyword arguments of `instep.load`
        self._batch_positions = BatchPositions()
        self._checked_optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()

        # None while this rank is alone, or before `instep.load`.
        self._operations: Operations | None = None
        self._parts_loop: RetryingPartsLoop | None = None

        # `Batches`, by their keywords in `instep.load`.
        self._last_batches: str | None = None  # whose parts ran last
        self._training_batches: set[str | None] = set()  # those that an optimizer step has followed
        self._check_due_in: str | None = None  # before whose next batch all ranks will check their state
        self._has_checked_state = False

        # Only on a joining rank.
        self._received_state: ReceivedState | None = None  # from `instep.load` until the first batch
        self._joined_at_step: int | None = None  # until a state check has followed a step of its own

    @property
    def generation(self) -> int:  # type: ignore[override]
        return self.membership.generation

    @property
    def rendezvous_info(self) -> RendezvousInfo | None:  # type: ignore[override]
        return self._setup_phase.rendezvous_info

    def keep_up_to_date(self, job: Any) -> None:
        self._setup_phase.keep_up_to_date(job)

    def confirm_membership(self) -> None:
        if not self._things:
            refusals.refuse_before_load("instep.save")
        self.lease.read_roster()

    # Collective operations

    def _idle_operations(self) -> Operations | None:
        """Return the `Operations` if a new operation can start: this rank works with the others, and runs none."""
        operations = self._operations
        return None if operations is None or operations.is_running or operations.group.closed else operations

    def before_collective(self, doing: str) -> None:
        if doing not in _ALLOWED_IN_SETUP_PHASE:
            self._setup_phase.check_collective(doing)
        if (operations := self._idle_operations()) is not None:
            operations.local_state.warn_once_after_loss()

    def attempt(self, doing: str, operation: Callable[[], Any]) -> Any:
        operations = self._idle_operations()
        return operation() if operations is None else operations.attempt(doing, operation)

    def repeat(self, doing: str, operation: Callable[[], Any]) -> Any:
        operations = self._idle_operations()
        return operation() if operations is None else operations.repeat(doing, operation)

    def around_backward(self, backward: Any) -> Any:
        def wrapper(*arguments: Any) -> Any:
            if self._parts_loop is not None and runtime.fault_tolerance is self:
                self._parts_loop.before_backward()
            return backward(*arguments)

        return wrapper

    def around_step_sync(self, sync: Any) -> Any:
        def wrapper(
            optimizer: Optimizer,
            owners: ParameterOwners,
            reason: SyncReason,
            synced_groups: frozenset[Any],
            **options: Any,
        ) -> None:
            operation = functools.partial(sync, optimizer, owners, reason, synced_groups, **options)
            # A step that has already synced may exchange no more headers, and a forked worker is no rank.
            if synced_groups or runtime.fault_tolerance is not self:
                operation()
            else:
                self._sync_step(optimizer, owners, operation)

        return wrapper

    def _sync_step(self, optimizer: Optimizer, owners: ParameterOwners, sync: Callable[[], None]) -> None:
        if (operations := self._operations) is None:
            refusals.refuse_before_load("optimizer.step()")
        if optimizer not in self._checked_optimizers:
            refusals.check_optimizer(optimizer, owners, operations.group)
            self._checked_optimizers.add(optimizer)
        operations.repeat("optimizer.step()", sync, operations.local_state.half_overwritten)
        self._training_batches.add(self._last_batches)
        assert self._parts_loop is not None
        self._parts_loop.after_step()
        self._restart_policy.record_progress(runtime.steps)

    def run_parts(self, batches: object, attempt: Callable[[], object]) -> None:
        if self._parts_loop is None or self._idle_operations() is None:
            attempt()
            return
        self.lease.confirm_if_stale()
        name = self._name_of(batches)
        self._last_batches = name or self._last_batches

        def wants_state_check() -> bool:
            is_anyone_waiting = "waiting" in self.lease.cached_roster.states.values()
            is_due = is_anyone_waiting or not self._has_checked_state or self._has_unchecked_steps()
            return is_due and name is not None and name in self._training_batches

        if self._parts_loop.run(attempt, wants_state_check):
            self._check_due_in = name

    # State checks, and joining

    def _name_of(self, batches: object) -> str | None:
        return next((name for name, thing in self._things.items() if thing is batches), None)

    def _has_unchecked_steps(self) -> bool:
        # A joining rank whose script has lost a counter diverges from the others, which only a comparison shows.
        return self._joined_at_step is not None and runtime.steps > self._joined_at_step

    def add_batches(self, batches: Batches) -> None:
        self._batch_positions.add(batches)

    def between_batches(self, batches: object, may_be_alone: bool) -> None:
        if (received := self._received_state) is None:
            if self.rendezvous_info is not None and self._name_of(batches) is not None:
                self._setup_phase.end()
        elif batches is self._things[received.batches_name]:
            self._join(received)
        self._check_state_if_due(batches, may_be_alone)

    def _join(self, received: ReceivedState) -> None:
        """At a joining rank's first batch, load the live state again, and regroup with the members, who wait there."""
        received.load_at_first_batch(self.membership.group, self._batch_positions)
        self._training_batches.add(received.batches_name)
        self._received_state, self._has_checked_state = None, True
        self._setup_phase.end()
        self._start_operations()
        self._joined_at_step = runtime.steps

    def _check_state_if_due(self, batches: object, may_be_alone: bool) -> None:
        name, operations = self._check_due_in, self._idle_operations()
        if name is None or batches is not self._things[name] or operations is None:
            return
        if may_be_alone and operations.group.control.world_size > 1:
            return
        is_first_check = bool(self._training_batches) and not self._has_checked_state
        self._check_due_in = None
        self._has_checked_state |= is_first_check
        if self._has_unchecked_steps() and not operations.local_state.unsynced():
            self._joined_at_step = None
        check_state_and_admit(self.membership, operations, self._things, self._batch_positions, name, is_first_check)

    # `instep.load`

    def load(self, path: str, things: dict[str, Any], read: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
        # Only the first call that is given a `Batches` defines the job's state. Any other just reads its file.
        if self._things or not any(isinstance(thing, Batches) for thing in things.values()):
            return read(None)
        refusals.check_load(things)
        self.membership.attach()
        if self.membership.is_initial_rank:
            values = self._load_checkpoint(path, read)
        else:
            values = self._load_live_state(things, read)
        self._things = things
        return refusals.NoPlainValues({name: value for name, value in values.items() if name in things})

    def _code_key(self) -> str:
        """Return the key in the store under which rank 0 of the latest start puts the digests of its code."""
        return f"code-{self.lease.cached_roster.starts}"

    def _load_checkpoint(self, path: str, read: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
        if is_rank0 := self.membership.is_rank0:
            self.lease.store.set(self._code_key(), json.dumps(identity.code_digests()))
        values = read(None)
        if is_rank0 and checkpoint_file.exists(path):
            log.warning("instep: the job goes on from the checkpoint %s, after %d steps.", path, runtime.steps)
        elif is_rank0:
            log.warning("instep: there is no checkpoint at %s, so the job starts afresh.", path)
        self._start_operations()
        return values

    def _load_live_state(self, things: dict[str, Any], read: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
        while not self.lease.store.check([key := self._code_key()]):  # until the initial ranks reach `instep.load`
            time.sleep(0.05)
        identity.refuse_edited_code(json.loads(self.lease.store.get(key)))
        self._received_state = ReceivedState(self.membership.wait_for_state(), things, read)
        return self._received_state.load(self.membership.group)

    def _start_operations(self) -> None:
        """Regroup with the members. The initial ranks do so too, which shows at the start that regrouping works."""
        self._operations = Operations(self.membership)
        self._parts_loop = RetryingPartsLoop(self.membership, self._operations)
        self._operations.regroup()

"""Repeats the loop over a batch's parts when a rank is lost, until all survivors hold the whole gradient."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

import torch

from instep._engine.fault_tolerance import RanksChangedError
from instep._engine.runtime import runtime
from instep._parts.rollback import Rollback
from instep._protocol.sync_points import SyncReason
from instep._survive.membership import Membership
from instep._survive.operations import Operations
from instep._utils.errors import PeerError

_DOING = "the loop over a batch's parts"


class RetryingPartsLoop:
    """Runs each loop over a batch's parts as one operation, which ends with a barrier of its own."""

    def __init__(self, membership: Membership, operations: Operations) -> None:
        self._membership, self._operations, self._group = membership, operations, operations.group
        # The generation of the first `batch.map` since the last step whose result may have an autograd graph.
        self._graph_generation: int | None = None

    def after_step(self) -> None:
        self._graph_generation = None

    def before_backward(self) -> None:
        """Restart all ranks if this backward pass may need a graph that was spread over the former ranks."""
        if runtime.state.loop is None and self._graph_generation not in (None, self._membership.generation):
            self._membership.restart_all("the ranks changed between batch.map and the backward pass through its result")

    def run(self, attempt: Callable[[], object], wants_state_check: Callable[[], bool]) -> bool:
        """Run the loop until all survivors have ended it, and return whether any of them then wants a state check."""
        training_before = runtime.counters.training
        with self._operations.running():
            wants_check = self._until_ended(attempt, wants_state_check)
        if runtime.counters.training == training_before and torch.is_grad_enabled() and self._graph_generation is None:
            self._graph_generation = self._membership.generation
        self._operations.local_state.mark_buffers_synced()
        return wants_check

    def _until_ended(self, attempt: Callable[[], object], wants_state_check: Callable[[], bool]) -> bool:
        operations = self._operations
        rollback, unsynced = Rollback(self._group.replicas), operations.local_state.unsynced()
        while True:
            try:
                attempt()
                return bool(operations.finish(self._final_barrier(wants_state_check())))
            except PeerError as error:
                if not self._membership.has_lost_a_rank:
                    raise
                with contextlib.suppress(RanksChangedError):
                    return bool(operations.recover(error, _DOING, unsynced))
            rollback.restore()
            self._membership.rebase_summed_buffers()

    def _final_barrier(self, flag: bool) -> bool:
        """Wait for all ranks, and return the OR of their flags.

        Only a rank that holds the whole result comes here. So if any rank gets past this, all have that result.
        """
        with self._group.collective_scope():
            doing, number = f"the end of {_DOING}", self._operations.finished + 1
            exchange = self._group.barrier(SyncReason.END_OF_PARTS, doing, "all", flag=flag, count=number)
            return exchange.decision.reduced.flag

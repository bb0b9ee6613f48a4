"""The loop over a batch's parts, done again by the survivors until all of them hold the whole batch's gradient."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

import torch

from instep._engine.fault_tolerance import RanksChangedError
from instep._engine.runtime import runtime
from instep._protocol.sync_points import SyncReason
from instep._survive.membership import Membership
from instep._survive.operations import Operations
from instep._survive.redo import Before
from instep._utils.errors import PeerError

_DOING = "the loop over a batch's parts"


class PartsLoop:
    def __init__(self, membership: Membership, operations: Operations) -> None:
        self._membership, self._operations, self._group = membership, operations, operations.group
        self._graphs_from: int | None = None  # the generation at the first `map` since the last step that may have one

    def note_step(self) -> None:
        self._graphs_from = None

    def before_backward(self) -> None:
        if runtime.state.loop is None and self._graphs_from not in (None, self._membership.generation):
            self._membership.give_up("the ranks changed between batch.map and the backward pass through its result")

    def run(self, attempt: Callable[[], object], wants_pause: Callable[[], bool]) -> bool:
        """Run the loop until all survivors have ended it, and say whether any of them then wants a pause."""
        activity = runtime.counters.training
        with self._operations.inside():
            is_wanted = self._until_ended(attempt, wants_pause)
        if runtime.counters.training == activity and torch.is_grad_enabled() and self._graphs_from is None:
            self._graphs_from = self._membership.generation
        self._operations.own_work.note_buffers_combined()
        return is_wanted

    def _until_ended(self, attempt: Callable[[], object], wants_pause: Callable[[], bool]) -> bool:
        operations = self._operations
        before, unshared = [Before(replica) for replica in self._group.replicas], operations.own_work.unshared()
        while True:
            try:
                attempt()
                return bool(operations.note_done(self._close(wants_pause())))
            except PeerError as error:
                if not self._membership.has_loss:
                    raise
                with contextlib.suppress(RanksChangedError):
                    return bool(operations.recover(error, _DOING, unshared))
            for model in before:
                model.put_back()
            self._membership.start_sums_afresh()

    def _close(self, flag: bool) -> bool:
        """Only a rank that holds the whole result comes here. So if any rank gets past it, all have that result."""
        with self._group.collective_scope():
            doing, number = f"the end of {_DOING}", self._operations.done + 1
            return self._group.barrier(
                SyncReason.END_OF_PARTS, doing, "all", flag=flag, count=number
            ).decision.reduced.flag

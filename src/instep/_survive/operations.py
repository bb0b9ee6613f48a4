"""Finishes or repeats the collective operation in which a rank was lost.

An operation is a loop over a batch's parts, the sync before an optimizer step, or a call such as `instep.save`. Each
rank counts those that it has finished. Every operation has a header exchange, so the survivors' counts differ by at
most one. A rank that is behind takes the result of one that is ahead. If none is ahead, all repeat the operation.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from instep._engine.fault_tolerance import RanksChangedError
from instep._engine.runtime import runtime
from instep._survive.lease import log
from instep._survive.local_state import RankLocalState
from instep._survive.membership import Membership, describe_lost
from instep._utils.errors import PeerError
from instep._utils.user_code import user_line

_LOST_RANK0 = (
    "instep: rank 0 was lost after %s and before the end of %s. If it was doing something alone there, such as "
    "writing a file, that is unfinished, and is not done again."
)


class Operations:
    """Runs and counts this rank's collective operations, and keeps the last one's result for the other survivors."""

    def __init__(self, membership: Membership) -> None:
        self._membership, self.group = membership, membership.group
        self.local_state = RankLocalState(self.group)
        self.is_running = False  # an operation that starts meanwhile counts as the same one
        self.finished = 0
        self._last_result: Any = None
        self._steps_at_start = runtime.steps
        self._user_lines = ("the start", user_line())  # of the last two operations

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self.is_running, self._steps_at_start = True, runtime.steps
        self._user_lines = (self._user_lines[1], user_line())
        try:
            yield
        finally:
            self.is_running = False

    def finish(self, result: Any) -> Any:
        """Count the running operation as finished, and return its result."""
        self.finished, self._last_result = self.finished + 1, result
        return result

    def attempt(self, doing: str, operation: Callable[[], Any], describe_damage: Callable[[], str] = str) -> Any:
        """Return the operation's result. Raise `RanksChangedError` if a rank is lost and no survivor has a result.

        When a rank is lost, `describe_damage` names whatever the interrupted operation has spoiled, if anything.
        """
        with self.running():
            try:
                return self.finish(operation())
            except PeerError as error:
                if not self._membership.has_lost_a_rank:
                    raise
                for replica in self.group.replicas:
                    replica.read_gradients()
                return self.recover(error, doing, self.local_state.unsynced() or describe_damage())

    def repeat(self, doing: str, operation: Callable[[], Any], describe_damage: Callable[[], str] = str) -> Any:
        """Attempt the operation until it has a result."""
        while True:
            with contextlib.suppress(RanksChangedError):
                return self.attempt(doing, operation, describe_damage)

    def recover(self, error: PeerError, doing: str, lost_state: str) -> Any:
        """Regroup without the lost rank, and end as `attempt` does. If there is `lost_state`, restart all ranks."""
        membership = self._membership
        membership.refuse_if_peers_finished(error)
        if lost_state:
            membership.restart_all(f"{describe_lost(error)} was lost in {doing}, with {lost_state}")
        self.local_state.has_lost_a_rank = True
        membership.report_loss(error)
        finished, was_rank0 = self.finished, membership.is_rank0
        self.regroup()
        if self.finished == finished:
            if membership.is_rank0 and not was_rank0:
                log.warning(_LOST_RANK0, *self._user_lines)
            raise RanksChangedError
        return self._last_result

    def regroup(self, live_state: Any = None) -> None:
        """Make a new group, and catch up with the rank that has finished most. A joining rank has finished none."""
        steps = self._steps_at_start if self.is_running else runtime.steps
        reports = self._membership.regroup([self.finished, self._last_result, steps], live_state)
        self.finished, self._last_result, self._steps_at_start = max(reports, key=lambda report: report[0])
        runtime.set_steps(self._steps_at_start)

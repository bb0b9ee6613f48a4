"""Numbers the collective operations, so that after a loss the survivors can tell who has finished which.

Each has a meeting of all ranks, so survivors are at most one apart. One that is behind takes the result of one that is
ahead. If none is ahead, all do the operation again.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from instep._engine.fault_tolerance import RanksChangedError
from instep._engine.runtime import runtime
from instep._survive.lease import log
from instep._survive.membership import Membership, lost_in
from instep._survive.own_work import OwnWork
from instep._utils.errors import PeerError
from instep._utils.user_code import user_line

_LOST_CHORES = (
    "instep: rank 0 was lost after %s and before the end of %s. If it was doing something alone there, such as "
    "writing a file, that is unfinished, and is not done again."
)


class Operations:
    def __init__(self, membership: Membership) -> None:
        self._membership, self.group = membership, membership.group
        self.own_work = OwnWork(self.group)
        self.is_inside = False  # of an operation, to which any other then belongs
        self.done, self._result, self._steps = 0, None, runtime.steps
        self._lines = ("the start", user_line())  # of the operation before the latest, and of that

    @contextlib.contextmanager
    def inside(self) -> Iterator[None]:
        self.is_inside, self._steps, self._lines = True, runtime.steps, (self._lines[1], user_line())
        try:
            yield
        finally:
            self.is_inside = False

    def note_done(self, result: Any) -> Any:
        self.done, self._result = self.done + 1, result
        return result

    def attempt(self, doing: str, operation: Callable[[], Any], obstacle: Callable[[], str] = str) -> Any:
        """Give the operation's result, or raise `RanksChangedError` if no survivor has one.

        After a loss, `obstacle` names whatever else has died with the rank.
        """
        with self.inside():
            try:
                return self.note_done(operation())
            except PeerError as error:
                if not self._membership.has_loss:
                    raise
                for replica in self.group.replicas:
                    replica.read_gradients()
                return self.recover(error, doing, self.own_work.unshared() or obstacle())

    def repeat(self, doing: str, operation: Callable[[], Any], obstacle: Callable[[], str] = str) -> Any:
        while True:
            with contextlib.suppress(RanksChangedError):
                return self.attempt(doing, operation, obstacle)

    def recover(self, error: PeerError, doing: str, unshared: str) -> Any:
        """Regroup after a loss, and give the result of the present operation as `attempt` does."""
        self._membership.refuse_to_outlast(error)
        if unshared:
            self._membership.give_up(f"{lost_in(error)} was lost in {doing}, with {unshared}")
        self.own_work.note_loss()
        self._membership.note_loss(error)
        done, first = self.done, self._membership.first
        self.regroup()
        if self.done == done:
            if first != self._membership.first == self._membership.lease.name:
                log.warning(_LOST_CHORES, *self._lines)
            raise RanksChangedError
        return self._result

    def regroup(self, offer: Any = None) -> None:
        """Make a new group, and catch up with the rank that is furthest on. A newcomer has done nothing yet."""
        steps = self._steps if self.is_inside else runtime.steps
        reports = self._membership.regroup([self.done, self._result, steps], offer)
        self.done, self._result, self._steps = max(reports, key=lambda report: report[0])
        runtime.set_steps(self._steps)

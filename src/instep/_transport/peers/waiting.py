"""Runs every wait of the host for another rank, with a timeout, open to Ctrl-C, and with a diagnosis if it fails."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from typing import Any, NoReturn

from instep._torch.timings import profiler_range
from instep._transport.peers.monitor import Awaited, GroupFailure, PeerMonitor, timeout_failure
from instep._utils.errors import InstepError
from instep._utils.user_code import user_line

log = logging.getLogger("instep")

POLL_S = 0.2  # no call blocks for longer, so that Ctrl-C gets through
PROBE_EVERY_S = 1.0  # how often a long wait looks for dead ranks
LOG_AFTER_S = 30.0

# Blocks for at most the given seconds, and returns whether the awaited thing has happened.
Poll = Callable[[float], bool]


class ConnectionLostError(Exception):
    """Raised by a `Poll` when its backend has lost a connection."""


class Waiter:
    """Waits for the other ranks of one group, and raises an error that names the rank which does not come."""

    def __init__(self, monitor: PeerMonitor, timeout: float) -> None:
        self.monitor = monitor
        self.timeout = timeout
        self._before_raising: list[Callable[[], None]] = []

    def call_before_raising(self, callback: Callable[[], None]) -> None:
        """Have `callback` called whenever the group's failure is about to be raised."""
        self._before_raising.append(callback)

    def set_timeout(self, seconds: float) -> None:
        self.timeout = seconds

    def raise_if_failed(self) -> None:
        if (failure := self.monitor.failure) is not None:
            self._fail(failure)

    def _fail(self, failure: GroupFailure) -> NoReturn:
        self.monitor.announce(failure)
        for callback in self._before_raising:
            callback()
        raise (self.monitor.failure or failure).error()

    def wait(self, poll: Poll, while_waiting: Callable[[], None] | None = None) -> None:
        """Poll until it succeeds, and call `while_waiting` between the polls.

        All ranks must make these waits in the same order, since their count shows which rank is behind.
        """
        monitor = self.monitor
        monitor.start("waits")
        try:
            with profiler_range("instep.wait"):
                if not poll(POLL_S):
                    self._keep_waiting(poll, while_waiting, monitor.awaited("waits"))
        except BaseException as error:
            self._raise_from_wait(error)
        monitor.finished["waits"] = monitor.started["waits"]

    def wait_uncounted(self, poll: Poll) -> None:
        """Like `wait`, for a wait that not all ranks make, or not at the same position in their order of waits."""
        try:
            self._keep_waiting(poll, None, self.monitor.awaited("waits", self.monitor.finished["waits"] + 1))
        except BaseException as error:
            self._raise_from_wait(error)

    def _keep_waiting(self, poll: Poll, while_waiting: Callable[[], None] | None, awaited: Awaited) -> None:
        monitor, start = self.monitor, time.monotonic() - POLL_S
        next_probe, has_logged = start + PROBE_EVERY_S, False
        while True:
            self.raise_if_failed()
            if while_waiting is not None:
                while_waiting()
            waited, failure = time.monotonic() - start, None
            if waited >= self.timeout:
                failure = monitor.search(awaited, self.timeout) or timeout_failure(self.timeout, awaited, None)
            elif time.monotonic() >= next_probe:
                failure = monitor.find_dead(awaited)
                next_probe = time.monotonic() + PROBE_EVERY_S
            if waited >= LOG_AFTER_S and not has_logged and not failure:
                has_logged = True
                if absent := monitor.describe_absent(awaited):
                    text = f"rank {monitor.global_rank} has waited {waited:.0f} s at {awaited.line}"
                    log.warning("instep: %s, and goes on waiting: %s", text, absent)
            # Poll even after a failure was found, since what a rank sent before it left may still be on its way.
            if poll(POLL_S):
                return
            if failure:
                self._fail(failure)

    def _raise_from_wait(self, error: BaseException) -> NoReturn:
        """Raise the right error for a wait that `error` has ended, and tell the other ranks."""
        if isinstance(error, ConnectionLostError):
            self._fail(self._find_dead("waits") or self._lost_connection_failure(error))
        if not isinstance(error, InstepError):
            self.abandon(error)
        raise error

    def abandon(self, cause: BaseException) -> None:
        """Fail the group because this rank has left a collective halfway, so that the others stop waiting for it."""
        global_rank = self.monitor.global_rank
        text = (
            f"rank {global_rank} was interrupted by {type(cause).__name__} at {user_line()}, "
            "in the middle of an exchange with the other ranks.\n"
            "The ranks cannot go on together. Restart the job from a checkpoint."
        )
        self.monitor.announce(GroupFailure(text, ranks=[global_rank]))

    def call_backend(self, counter: str, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call a function of Gloo or NCCL. If it fails because a rank has died, raise an error that names the rank."""
        try:
            return function(*arguments)
        except RuntimeError:
            if dead := self._find_dead(counter):
                self._fail(dead)
            raise

    def _find_dead(self, counter: str) -> GroupFailure | None:
        """Search for a dead rank after a connection was lost.

        This tries for a while, since a dying process may close the backend's sockets before its liveness port.
        """
        awaited, deadline = self.monitor.awaited(counter), time.monotonic() + 2
        while not (found := self.monitor.search(awaited, None)) and time.monotonic() < deadline:
            time.sleep(0.1)
        return found

    def _lost_connection_failure(self, error: ConnectionLostError) -> GroupFailure:
        absent = self.monitor.describe_absent(self.monitor.awaited("waits", 0))
        who = f": {absent}" if absent else "."
        return GroupFailure(
            f"lost the connection to another rank ({error}){who}\nCheck the network, then restart the job."
        )

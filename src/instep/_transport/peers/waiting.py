"""Every wait of the host for another rank: bounded, open to Ctrl-C, and explained when it fails."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any, NoReturn

from instep._transport.peers import patience
from instep._transport.peers.neighbours import Need, Neighbours, Verdict, gave_up
from instep._utils.errors import InstepError
from instep._utils.timings import named_range
from instep._utils.user_code import user_line

# Waits for at most the given seconds, and says whether the thing waited for has happened.
Attempt = Callable[[float], bool]


class LinkError(Exception):
    """Raised by an attempt when the library beneath has lost a connection."""


class Waiter:
    def __init__(self, neighbours: Neighbours, timeout: float) -> None:
        self.neighbours = neighbours
        self.timeout = timeout
        self._before_raising: list[Callable[[], None]] = []

    def call_before_raising(self, callback: Callable[[], None]) -> None:
        self._before_raising.append(callback)

    def set_timeout(self, seconds: float) -> None:
        self.timeout = seconds

    def check(self) -> None:
        """Raise if these ranks can no longer work together."""
        if (verdict := self.neighbours.verdict) is not None:
            self.fail(verdict)

    def fail(self, verdict: Verdict) -> NoReturn:
        self.neighbours.announce(verdict)
        for callback in self._before_raising:
            callback()
        raise (self.neighbours.verdict or verdict).error()

    def wait(self, attempt: Attempt, meanwhile: Callable[[], None] | None = None) -> None:
        """`meanwhile` is called between the attempts."""
        neighbours = self.neighbours
        neighbours.begin("waits")
        try:
            with named_range("instep.wait"):
                if not attempt(patience.SLICE_S):
                    self._keep_waiting(attempt, meanwhile, neighbours.need("waits"))
        except BaseException as error:
            self._end_broken_wait(error)
        neighbours.ended["waits"] = neighbours.begun["waits"]

    def wait_uncounted(self, attempt: Attempt) -> None:
        """Wait for what the ranks do at different places in their order of waits."""
        try:
            self._keep_waiting(attempt, None, self.neighbours.need("waits", self.neighbours.ended["waits"] + 1))
        except BaseException as error:
            self._end_broken_wait(error)

    def _end_broken_wait(self, error: BaseException) -> NoReturn:
        if isinstance(error, LinkError):
            self.fail(self.find_dead("waits") or self._lost_link(error))
        if not isinstance(error, InstepError):
            self.abandon(error)
        raise error

    def abandon(self, cause: BaseException) -> None:
        """This rank has left an exchange halfway, and the others must not wait for it."""
        text = (
            f"rank {self.neighbours.name} was interrupted by {type(cause).__name__} at {user_line()}, "
            "in the middle of an exchange with the other ranks.\n"
            "The ranks cannot go on together. Restart the job from a checkpoint."
        )
        self.neighbours.announce(Verdict(text, ranks=[self.neighbours.name]))

    def find_dead(self, counter: str) -> Verdict | None:
        """Find the rank that has died, after a lost connection.

        A process closes its sockets one by one, and the library's may have gone first.
        """
        need, deadline = self.neighbours.need(counter), time.monotonic() + 2
        while not (found := self.neighbours.search(need, None)) and time.monotonic() < deadline:
            time.sleep(0.1)
        return found

    def call_library(self, counter: str, function: Callable[..., Any], *arguments: Any) -> Any:
        """If the call fails because a rank has gone, raise the error that names the rank."""
        try:
            return function(*arguments)
        except RuntimeError:
            if dead := self.find_dead(counter):
                self.fail(dead)
            raise

    def _lost_link(self, error: LinkError) -> Verdict:
        absent = self.neighbours.find_absent(self.neighbours.need("waits", 0))
        who = f": {absent}" if absent else "."
        return Verdict(f"lost the connection to another rank ({error}){who}\nCheck the network, then restart the job.")

    def _keep_waiting(self, attempt: Attempt, meanwhile: Callable[[], None] | None, need: Need) -> None:
        neighbours, start = self.neighbours, time.monotonic() - patience.SLICE_S
        next_probe, logged = start + patience.PROBE_EVERY_S, False
        while True:
            self.check()
            if meanwhile is not None:
                meanwhile()
            waited, verdict = time.monotonic() - start, None
            if waited >= self.timeout:
                verdict = neighbours.search(need, self.timeout) or gave_up(self.timeout, need, None)
            elif time.monotonic() >= next_probe:
                verdict, next_probe = neighbours.find_dead(need), time.monotonic() + patience.PROBE_EVERY_S
            if waited >= patience.LOG_AFTER_S and not logged and not verdict:
                logged = True
                if absent := neighbours.find_absent(need):
                    text = f"rank {neighbours.name} has waited {waited:.0f} s at {need.line}"
                    patience.log.warning("instep: %s, and goes on waiting: %s", text, absent)
            # Also with a verdict, since what a rank sent before it left may still be on its way.
            if attempt(patience.SLICE_S):
                return
            if verdict:
                self.fail(verdict)

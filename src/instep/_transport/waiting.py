"""Every wait for another rank: bounded, open to Ctrl-C, and explained when it fails."""

from __future__ import annotations

import logging
import sys
import time
from collections.abc import Callable, Iterable
from typing import NoReturn

from instep._errors import InstepError, PeerError, StallError, name_ranks, rank_table
from instep._source import describe_stack, main_frame, user_line
from instep._transport import watch

log = logging.getLogger("instep")

LOG_AFTER_S = 30.0
SLICE_S = 0.2
_PROBE_EVERY_S = 1.0
_ANSWER_WITHIN_S = 1.5
# While it waits, a rank probes only so many others, or a long wait would cost ranks² connections a second.
_NEIGHBOURS = 16

# Waits for at most the given seconds, and says whether the thing waited for has happened.
Attempt = Callable[[float], bool]


class LinkError(Exception):
    """Raised by an attempt when the library beneath has lost a connection."""


class Waiter:
    """All ranks go through the same sequence of waits, so a count shows who is behind."""

    def __init__(self, rank: int, timeout: float) -> None:
        self.timeout = timeout
        self.rank = rank
        self._peers: dict[int, tuple[watch.Address, str]] = {}
        self._entered = 0
        self._completed = 0
        self._farewells: dict[int, watch.Message] = {}
        self._verdict: watch.Message | None = None
        self._refusal_means_death = False
        self.responder = watch.Responder(self._answer)

    @property
    def broken(self) -> bool:
        return self._verdict is not None

    def introduce(self, peers: dict[int, tuple[watch.Address, str]]) -> None:
        """Learn where the other ranks listen, in the order of a ring that starts after this one."""
        order = sorted(peers.keys() - {self.rank}, key=lambda rank: (rank < self.rank, rank))
        self._peers = {rank: peers[rank] for rank in order}
        # A firewall refuses connections too, and must not make a slow rank look dead.
        replies = self._ask(order[:_NEIGHBOURS], {})
        self._refusal_means_death = watch.REFUSED not in replies.values()

    def check(self) -> None:
        """Raise if these ranks can no longer work together."""
        if self._verdict is not None:
            raise (StallError if self._verdict["stalled"] else PeerError)(self._verdict["text"])

    def wait(self, attempt: Attempt) -> None:
        self._entered += 1
        try:
            if not attempt(SLICE_S):
                self._keep_waiting(attempt)
        except LinkError as error:
            self._explain_lost_link(error)
        except InstepError:
            raise
        except BaseException as error:
            self.abandon(error)
            raise
        self._completed = self._entered

    def abandon(self, cause: BaseException) -> None:
        """This rank has left an exchange halfway, and the others must not wait for it."""
        self._announce(
            f"rank {self.rank} was interrupted by {type(cause).__name__} at {user_line()}, "
            "in the middle of an exchange with the other ranks.\n"
            "The ranks cannot go on together. Restart the job from a checkpoint."
        )

    def close(self) -> None:
        """Say goodbye, so that a rank that still waits for this one can tell why."""
        error = getattr(sys, "last_value", None)
        cause = "" if error is None else f"{type(error).__name__}: {error}".splitlines()[0][:300]
        farewell = {"rank": self.rank, "completed": self._completed, "cause": cause}
        if not self.broken:
            self._ask(list(self._peers)[-_NEIGHBOURS:], {"farewell": farewell}, 0.5)
        self.responder.close()

    def _answer(self, message: watch.Message) -> watch.Message:
        if "farewell" in message:
            self._farewells[message["farewell"]["rank"]] = message["farewell"]
        if "verdict" in message:
            self._verdict = self._verdict or message["verdict"]
        return {"entered": self._entered, "stack": describe_stack(main_frame())}

    def _ask(
        self, ranks: Iterable[int], message: watch.Message, seconds: float = _ANSWER_WITHIN_S
    ) -> dict[int, watch.Message]:
        return watch.ask({rank: self._peers[rank] for rank in ranks}, message, seconds)

    def _keep_waiting(self, attempt: Attempt) -> None:
        start = time.monotonic() - SLICE_S
        next_probe, logged = start + _PROBE_EVERY_S, False
        while True:
            self.check()
            waited = time.monotonic() - start
            if waited >= self.timeout:
                absent = self._describe_absent()
                if attempt(0):
                    return
                self._fail(
                    f"gave up after {self.timeout:g} s at {user_line()}: {absent}\n"
                    "Every rank must make the same backward passes and collective calls. If that rank "
                    "is only slow, pass a longer timeout= to instep.replicate.",
                    stalled=True,
                )
            if waited >= LOG_AFTER_S and not logged:
                logged = True
                text = f"rank {self.rank} has waited {waited:.0f} s at {user_line()}"
                log.warning("instep: %s, and goes on waiting: %s", text, self._describe_absent())
            if time.monotonic() >= next_probe:
                dead = self._dead(self._ask(list(self._peers)[:_NEIGHBOURS], {}, SLICE_S))
                # What a rank sent before it left may still be on its way.
                if dead and not attempt(SLICE_S):
                    self._fail(self._describe_dead(dead))
                if dead:
                    return
                next_probe = time.monotonic() + _PROBE_EVERY_S
            if attempt(SLICE_S):
                return

    def _dead(self, replies: dict[int, watch.Message]) -> list[int]:
        """The ranks that are gone without having done their part in the present wait."""
        refused = {rank for rank, reply in replies.items() if reply is watch.REFUSED}
        farewells = self._farewells.copy()
        gone = farewells.keys() | (refused if self._refusal_means_death else set())
        return sorted(rank for rank in gone if farewells.get(rank, {}).get("completed", -1) < self._entered)

    def _explain_lost_link(self, error: LinkError) -> NoReturn:
        # A process closes its sockets one by one, and Gloo's may have gone first.
        deadline = time.monotonic() + 2
        while True:
            self.check()
            replies = self._ask(self._peers, {})
            if dead := self._dead(replies):
                self._fail(self._describe_dead(dead))
            if time.monotonic() >= deadline:
                break
            time.sleep(0.1)
        silent = self._peers.keys() - replies.keys()
        who = f"{name_ranks(silent)}, which gives no answer" if silent else "another rank"
        self._fail(f"lost the connection to {who} ({error}).\nCheck the network, then restart the job.")

    def _describe_dead(self, dead: list[int]) -> str:
        def fate(rank: int) -> str:
            if rank not in self._farewells:
                return "died without a word: a signal, a crash, or the kernel's out-of-memory killer"
            cause = self._farewells[rank]["cause"]
            return f"ended with {cause}" if cause else "reached the end of its script"

        early = any(rank in self._farewells and not self._farewells[rank]["cause"] for rank in dead)
        fix = (
            "If its data ran out first, give all ranks the same number of batches, or call "
            "instep.skip() in place of backward() until all are done."
            if early
            else "Its own log has the cause. Restart the job from a checkpoint."
        )
        table = rank_table({rank: [fate(rank)] for rank in dead})
        return f"{name_ranks(dead)} left while the others waited at {user_line()}.\n{table}\n{fix}"

    def _describe_absent(self) -> str:
        replies = self._ask(self._peers, {})
        rows = {}
        for rank in self._peers:
            reply = replies.get(rank, watch.REFUSED)
            if reply is watch.REFUSED:
                rows[rank] = ["gives no answer: it is frozen, holds the GIL, or cannot be reached"]
            elif reply["entered"] < self._entered:
                rows[rank] = [f"is in {reply['stack']}"]
        if not rows:
            return "all ranks have arrived, but their data has not. The network may be slow or cut."
        return f"{name_ranks(rows)} did not arrive.\n{rank_table(rows)}"

    def _announce(self, text: str, stalled: bool = False) -> None:
        """Tell all ranks, or they would blame this one when it exits."""
        if self._verdict is None:
            self._verdict = {"text": text, "stalled": stalled}
            self._ask(self._peers, {"verdict": self._verdict}, 0.5)

    def _fail(self, text: str, stalled: bool = False) -> NoReturn:
        self._announce(text, stalled)
        self.check()
        raise AssertionError("a verdict always raises")

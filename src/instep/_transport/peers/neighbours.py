"""What this rank hears of the others through their liveness ports, and the verdict that ends a group's work."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from instep._transport.peers import liveness, ring
from instep._transport.peers.liveness import Message
from instep._utils.errors import InstepError, PeerError, StallError, name_ranks, rank_table
from instep._utils.user_code import describe_stack, main_frame, user_line

_ANSWER_WITHIN_S = 1.5
_TELL_WITHIN_S = 0.5
_SEARCH_S = 5.0


class Need(NamedTuple):
    """What a rank is waiting for. All ranks do the same things in the same order, so a count shows who is behind."""

    counter: str  # "waits" on the host, "collectives" on an accelerator, or the script's own of those: "users"
    number: int
    line: str


class Verdict(NamedTuple):
    text: str
    stalled: bool = False
    ranks: Sequence[int] = ()

    def error(self) -> InstepError:
        return StallError(self.text) if self.stalled else PeerError(self.text, ranks=self.ranks)


class Neighbours:
    """Ranks are numbered within the group here. Messages show their `names` in the whole job."""

    def __init__(self, rank: int, names: list[int], host: str) -> None:
        self.name = names[rank]
        self.verdict: Verdict | None = None
        self.begun = {"waits": 0, "collectives": 0, "buckets": 0}
        self.ended = {"waits": 0, "collectives": 0}
        self._rank, self._names = rank, names
        self._following = ring.following(rank, len(names))
        self._knows_all = len(self._following) == len(names) - 1
        self._contacts: dict[int, tuple[liveness.Address, str]] = {}
        self._farewells: dict[int, Message] = {}
        self._refusal_means_death = False
        self._alarm_heard = False
        self._errands: list[threading.Thread] = []
        self.responder = liveness.Responder(host, self._answer)

    def introduce(self, contacts: dict[int, tuple[liveness.Address, str]]) -> None:
        self._contacts = contacts
        # A firewall refuses connections too, and must not make a slow rank look dead.
        self._refusal_means_death = liveness.REFUSED not in self._ask(self._following, {}).values()

    def most_buckets(self) -> int:
        """The most that a neighbour has launched, of those who have not yet passed this rank's present wait."""
        replies = self._ask(ring.listeners(self._rank, len(self._names)), {}, _TELL_WITHIN_S).values()
        level = (r for r in replies if r is not liveness.REFUSED and r["ended"]["waits"] <= self.ended["waits"])
        return max((reply["begun"]["buckets"] for reply in level), default=0)

    def find_dead(self, need: Need, seconds: float = _TELL_WITHIN_S) -> Verdict | None:
        """Give a verdict on the neighbours that are gone without having done their part."""
        refused = [rank for rank, reply in self._ask(self._following, {}, seconds).items() if reply is liveness.REFUSED]
        fates: dict[int, Message | None] = dict.fromkeys(refused if self._refusal_means_death else ())
        fates |= self._farewells
        dead = {
            self._names[r]: fate for r, fate in fates.items() if not fate or fate["ended"][need.counter] < need.number
        }
        return _left(dead, need.line) if dead else None

    def find_absent(self, need: Need) -> str | None:
        """A description of the neighbours that have not begun what this rank waits for."""
        replies, rows = self._ask(self._following, {"stack": True}), {}
        for rank in self._following:
            reply = replies.get(rank, liveness.REFUSED)
            if reply is liveness.REFUSED:
                rows[self._names[rank]] = ["gives no answer: it is frozen, holds the GIL, or cannot be reached"]
            elif reply["begun"][need.counter] < need.number:
                rows[self._names[rank]] = [f"is in {reply['stack']}"]
        if not rows:
            return None
        scope = "" if self._knows_all else f", of the {len(self._following)} after rank {self.name}"
        return f"{name_ranks(rows)} did not arrive{scope}.\n{rank_table(rows)}"

    def search(self, need: Need, timeout: float | None) -> Verdict | None:
        """Find who is dead, or who is absent once `timeout` has run out. In a big job all ranks help, each nearby."""
        found = self._look_nearby(need, timeout)
        if found is None and not self._knows_all:
            self._hear_alarm(need, timeout)
            deadline = time.monotonic() + _SEARCH_S
            while self.verdict is None and time.monotonic() < deadline:
                time.sleep(0.05)
        return self.verdict or found

    def _look_nearby(self, need: Need, timeout: float | None) -> Verdict | None:
        if dead := self.find_dead(need, _ANSWER_WITHIN_S):
            return dead
        is_waiting = timeout is not None and self.begun[need.counter] >= need.number
        absent = self.find_absent(need) if is_waiting else None
        return gave_up(timeout, need, absent) if timeout and absent else None

    def announce(self, verdict: Verdict) -> None:
        """Tell all ranks, or they would blame this one when it exits. The first verdict stands."""
        if self.verdict is None:
            self.verdict = verdict
            self._pass_on({"verdict": verdict})

    def announce_own_end(self, cause: str) -> None:
        self.announce(_left({self.name: {"cause": cause}}, None))

    def say_farewell(self, cause: str) -> None:
        """Tell the neighbours that this rank leaves, so that a rank that still waits for this one can tell why."""
        if self.verdict is None:
            farewell = {"rank": self._rank, "ended": self.ended, "cause": cause}
            self._ask(ring.preceding(self._rank, len(self._names)), {"farewell": farewell}, _TELL_WITHIN_S)

    def all_said_farewell(self) -> bool:
        return self._farewells.keys() >= set(self._following)

    def close(self) -> None:
        for errand in self._errands:
            errand.join(_SEARCH_S)
        self.responder.close()

    def _answer(self, message: Message) -> Message:
        if "farewell" in message:
            self._farewells[message["farewell"]["rank"]] = message["farewell"]
        if "verdict" in message and self.verdict is None:
            self.verdict = Verdict(*message["verdict"])
            self._run_errand(lambda: self._pass_on(message))
        if "alarm" in message:
            self._hear_alarm(Need(*message["alarm"]), message["timeout"])
        # In this order, so that buckets of a later round never come with an earlier count of waits.
        reply: Message = {"begun": dict(self.begun), "ended": dict(self.ended)}
        return reply | {"stack": describe_stack(main_frame())} if "stack" in message else reply

    def _hear_alarm(self, need: Need, timeout: float | None) -> None:
        def help_to_search() -> None:
            self._pass_on({"alarm": need, "timeout": timeout})
            if found := self._look_nearby(need, timeout):
                self.announce(found)

        if not self._alarm_heard:
            self._alarm_heard = True
            self._run_errand(help_to_search)

    def _run_errand(self, errand: Callable[[], None]) -> None:
        """The responder's own thread must stay free to answer."""
        thread = threading.Thread(target=errand, name="instep-errand", daemon=True)
        thread.start()
        self._errands.append(thread)

    def _pass_on(self, message: Message) -> None:
        self._ask(ring.listeners(self._rank, len(self._names)), message, _TELL_WITHIN_S)

    def _ask(self, ranks: Iterable[int], message: Message, seconds: float = _ANSWER_WITHIN_S) -> dict[int, Message]:
        return liveness.ask({rank: self._contacts[rank] for rank in ranks if rank in self._contacts}, message, seconds)

    def begin(self, counter: str) -> int:
        """Count one more thing of this kind that the rank has begun, and give its number."""
        self.begun[counter] += 1
        return self.begun[counter]

    def need(self, counter: str, number: int | None = None) -> Need:
        return Need(counter, self.begun[counter] if number is None else number, user_line())


def gave_up(timeout: float, need: Need, absent: str | None) -> Verdict:
    absent = (
        absent or "all ranks have arrived, but their data has not. The network may be slow or cut, or a device hung."
    )
    return Verdict(
        f"gave up after {timeout:g} s at {need.line}: {absent}\n"
        "Every rank must make the same backward passes and collective calls. If that rank "
        "is only slow, pass a longer timeout= to instep.replicate.",
        stalled=True,
    )


def _left(farewells: dict[int, Message | None], line: str | None) -> Verdict:
    def fate(farewell: Message | None) -> str:
        if farewell is None:
            return "died without a word: a signal, a crash, or the kernel's out-of-memory killer"
        return f"ended with {farewell['cause']}" if farewell["cause"] else "reached the end of its script"

    early = any(farewell and not farewell["cause"] for farewell in farewells.values())
    fix = (
        "If its data ran out first, give all ranks the same number of batches, or call "
        "instep.skip() in place of backward() until all are done."
        if early
        else "Its own log has the cause. Restart the job from a checkpoint."
    )
    table = rank_table({name: [fate(farewell)] for name, farewell in farewells.items()})
    when = f"while the others waited at {line}" if line else "in the middle of a collective"
    return Verdict(f"{name_ranks(farewells)} left {when}.\n{table}\n{fix}", ranks=list(farewells))

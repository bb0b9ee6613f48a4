"""Finds dead and stuck ranks through their liveness ports, and tells all ranks when the group has failed."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from instep._transport.peers import liveness, ring
from instep._transport.peers.liveness import Endpoint, LivenessServer, Message
from instep._utils.errors import InstepError, PeerError, StallError, format_ranks, rank_table
from instep._utils.user_code import describe_stack, main_thread_frame, user_line

_LONG_QUERY_S = 1.5
_SHORT_QUERY_S = 0.5
_SEARCH_S = 5.0


class Awaited(NamedTuple):
    """The operation that a rank is waiting for.

    All ranks run the same operations in the same order, so a sequence number shows which rank is behind.
    """

    # "waits" of the host, instep's "collectives" on an accelerator, or the script's own "user_collectives"
    counter: str
    number: int
    line: str  # of the script


class GroupFailure(NamedTuple):
    """Why the ranks of a group can no longer work together. Every rank raises it as an error."""

    text: str
    stalled: bool = False
    ranks: Sequence[int] = ()  # the global ranks that have left

    def error(self) -> InstepError:
        return StallError(self.text) if self.stalled else PeerError(self.text, ranks=self.ranks)


class PeerMonitor:
    """Reports this rank's progress to the others, and queries theirs when a wait takes long.

    A rank monitors only its neighbours, the ranks that follow it in the `ring`. Every message gets the progress
    counters as its reply. It may also have one of these keys:

    - "stack" asks for the stack of the main thread.
    - "exit" says that the sender is closing the group, how far it came, and why.
    - "search" asks every rank to check its own neighbours, and is forwarded to all.
    - "failure" says that the group has failed, and is forwarded to all.
    """

    def __init__(self, rank: int, global_ranks: list[int], host: str) -> None:
        self.global_rank = global_ranks[rank]
        self.failure: GroupFailure | None = None
        # The progress counters: how many operations of each kind this rank has started and finished.
        self.started = {"waits": 0, "collectives": 0, "buckets": 0}
        self.finished = {"waits": 0, "collectives": 0}
        self._rank, self._global_ranks = rank, global_ranks
        self._neighbours = ring.following(rank, len(global_ranks))
        self._gossip_targets = ring.gossip_targets(rank, len(global_ranks))
        self._monitors_all = len(self._neighbours) == len(global_ranks) - 1
        self._endpoints: dict[int, Endpoint] = {}
        self._exit_notices: dict[int, Message] = {}
        self._refusal_means_death = False
        self._has_joined_search = False
        self._threads: list[threading.Thread] = []
        self.server = LivenessServer(host, self._handle)

    def set_endpoints(self, endpoints: dict[int, Endpoint]) -> None:
        """Learn where this rank's contacts listen, and test that the neighbours can be reached."""
        self._endpoints = endpoints
        # A firewall refuses connections too, and must not make a slow rank look dead.
        self._refusal_means_death = liveness.REFUSED not in self._query(self._neighbours, {}).values()

    def close(self) -> None:
        for thread in self._threads:
            thread.join(_SEARCH_S)
        self.server.close()

    # This rank's progress

    def start(self, counter: str) -> int:
        """Count one more started operation of this kind, and return its sequence number."""
        self.started[counter] += 1
        return self.started[counter]

    def awaited(self, counter: str, number: int | None = None) -> Awaited:
        """Describe an operation of this kind, by default the last one that was started."""
        return Awaited(counter, self.started[counter] if number is None else number, user_line())

    # The other ranks' progress

    def most_buckets_launched(self) -> int:
        """Return the most buckets that a contact has launched, of those that are not past this rank's current wait."""
        replies = self._query(self._gossip_targets, {}, _SHORT_QUERY_S).values()
        counts = (
            reply["started"]["buckets"]
            for reply in replies
            if reply is not liveness.REFUSED and reply["finished"]["waits"] <= self.finished["waits"]
        )
        return max(counts, default=0)

    def find_dead(self, awaited: Awaited, seconds: float = _SHORT_QUERY_S) -> GroupFailure | None:
        """Return a failure if any neighbour has died or exited without finishing the awaited operation."""
        replies = self._query(self._neighbours, {}, seconds)
        gone: dict[int, Message | None] = {}  # with the exit notice, if the rank has sent one
        if self._refusal_means_death:
            gone = {rank: None for rank, reply in replies.items() if reply is liveness.REFUSED}
        gone |= self._exit_notices
        causes = {
            self._global_ranks[rank]: None if notice is None else notice["cause"]
            for rank, notice in gone.items()
            if notice is None or notice["finished"][awaited.counter] < awaited.number
        }
        return _exit_failure(causes, awaited.line) if causes else None

    def describe_absent(self, awaited: Awaited) -> str | None:
        """Describe the neighbours that have not started the awaited operation, or return None if all have."""
        replies, rows = self._query(self._neighbours, {"stack": True}), {}
        for rank in self._neighbours:
            reply = replies.get(rank, liveness.REFUSED)
            if reply is liveness.REFUSED:
                rows[self._global_ranks[rank]] = ["gives no answer: it is frozen, holds the GIL, or cannot be reached"]
            elif reply["started"][awaited.counter] < awaited.number:
                rows[self._global_ranks[rank]] = [f"is in {reply['stack']}"]
        if not rows:
            return None
        scope = "" if self._monitors_all else f", of the {len(self._neighbours)} after rank {self.global_rank}"
        return f"{format_ranks(rows)} did not arrive{scope}.\n{rank_table(rows)}"

    def search(self, awaited: Awaited, timeout: float | None) -> GroupFailure | None:
        """Search the whole group for dead ranks, and also for absent ones if a `timeout` has expired.

        In a big job, all ranks help: each checks its own neighbours.
        """
        found = self._check_neighbours(awaited, timeout)
        if found is None and not self._monitors_all:
            self._join_search(awaited, timeout)
            deadline = time.monotonic() + _SEARCH_S
            while self.failure is None and time.monotonic() < deadline:
                time.sleep(0.05)
        return self.failure or found

    def _check_neighbours(self, awaited: Awaited, timeout: float | None) -> GroupFailure | None:
        if dead := self.find_dead(awaited, _LONG_QUERY_S):
            return dead
        is_waiting = timeout is not None and self.started[awaited.counter] >= awaited.number
        absent = self.describe_absent(awaited) if is_waiting else None
        return timeout_failure(timeout, awaited, absent) if timeout and absent else None

    def _join_search(self, awaited: Awaited, timeout: float | None) -> None:
        def forward_and_check() -> None:
            self._gossip({"search": awaited, "timeout": timeout})
            if found := self._check_neighbours(awaited, timeout):
                self.announce(found)

        if not self._has_joined_search:
            self._has_joined_search = True
            self._run_on_thread(forward_and_check)

    # Telling the other ranks

    def announce(self, failure: GroupFailure) -> None:
        """Record the group's failure, unless it has one already, and tell all ranks.

        They would otherwise blame this rank when it exits.
        """
        if self.failure is None:
            self.failure = failure
            self._gossip({"failure": failure})

    def announce_own_exit(self, cause: str) -> None:
        """Fail the group because this rank leaves in the middle of a collective."""
        self.announce(_exit_failure({self.global_rank: cause}, None))

    def send_exit_notice(self, cause: str) -> None:
        """Tell the ranks that monitor this one that it leaves, so that any that still waits for it can say why."""
        if self.failure is None:
            notice = {"rank": self._rank, "finished": self.finished, "cause": cause}
            self._query(ring.preceding(self._rank, len(self._global_ranks)), {"exit": notice}, _SHORT_QUERY_S)

    def all_neighbours_exited(self) -> bool:
        return self._exit_notices.keys() >= set(self._neighbours)

    # Messages

    def _handle(self, message: Message) -> Message:
        """Handle another rank's message, on the server's thread, and return the reply."""
        if "exit" in message:
            self._exit_notices[message["exit"]["rank"]] = message["exit"]
        if "failure" in message and self.failure is None:
            self.failure = GroupFailure(*message["failure"])
            self._run_on_thread(lambda: self._gossip(message))
        if "search" in message:
            self._join_search(Awaited(*message["search"]), message["timeout"])
        # Copied in this order, so that the buckets of a later gradient sync never come with an earlier count of waits.
        reply: Message = {"started": dict(self.started), "finished": dict(self.finished)}
        if "stack" in message:
            reply["stack"] = describe_stack(main_thread_frame())
        return reply

    def _run_on_thread(self, task: Callable[[], None]) -> None:
        """Run the task on a new thread, since the server's own must stay free to reply."""
        thread = threading.Thread(target=task, name="instep-gossip", daemon=True)
        thread.start()
        self._threads.append(thread)

    def _gossip(self, message: Message) -> None:
        self._query(self._gossip_targets, message, _SHORT_QUERY_S)

    def _query(self, ranks: Iterable[int], message: Message, seconds: float = _LONG_QUERY_S) -> dict[int, Message]:
        peers = {rank: self._endpoints[rank] for rank in ranks if rank in self._endpoints}
        return liveness.query(peers, message, seconds)


def timeout_failure(timeout: float, awaited: Awaited, absent: str | None) -> GroupFailure:
    """Return the failure for a wait that has timed out. `absent` describes the missing ranks, if there are any."""
    absent = (
        absent or "all ranks have arrived, but their data has not. The network may be slow or cut, or a device hung."
    )
    return GroupFailure(
        f"gave up after {timeout:g} s at {awaited.line}: {absent}\n"
        "Every rank must make the same backward passes and collective calls. If that rank "
        "is only slow, pass a longer timeout= to instep.replicate.",
        stalled=True,
    )


def _exit_failure(causes: dict[int, str | None], line: str | None) -> GroupFailure:
    """Return the failure for ranks that have left.

    `causes` has each one's error by global rank: "" if its script ended normally, and None if it sent no exit notice.
    """

    def describe(cause: str | None) -> str:
        if cause is None:
            return "died without a word: a signal, a crash, or the kernel's out-of-memory killer"
        return f"ended with {cause}" if cause else "reached the end of its script"

    advice = (
        "If its data ran out first, give all ranks the same number of batches, or call "
        "instep.skip() in place of backward() until all are done."
        if "" in causes.values()
        else "Its own log has the cause. Restart the job from a checkpoint."
    )
    table = rank_table({rank: [describe(cause)] for rank, cause in causes.items()})
    when = f"while the others waited at {line}" if line else "in the middle of a collective"
    return GroupFailure(f"{format_ranks(causes)} left {when}.\n{table}\n{advice}", ranks=list(causes))

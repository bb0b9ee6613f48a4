"""Private Gloo groups: a tree of small teams for control traffic, and one of all ranks for tensors."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from instep._torch.distributed import private_gloo
from instep._transport.peers import address
from instep._transport.peers.rendezvous import Rendezvous
from instep._transport.peers.waiting import Attempt, LinkError, Waiter
from instep._utils.background import ends_within, in_background
from instep._utils.errors import InstepError

# The waiter bounds each wait. Gloo's own timeout would close the connections and name nobody.
_NEVER = timedelta(days=20)
_TEAM_SIZE = 8
_HEADER_OPTIONS = dist.AllToAllOptions()
_as_words = functools.partial(torch.frombuffer, dtype=torch.int64)


def teams_of(rank: int, size: int) -> list[range]:
    """This rank's teams in a tree, lowest first. The first member of each also joins the team above.

    Gloo's all-reduce passes even one word round a ring of all ranks, twice. Up and down a tree is far shorter.
    """
    teams, stride = [], 1
    while stride < size and rank % stride == 0:
        span = stride * _TEAM_SIZE
        teams.append(range(rank - rank % span, min(rank - rank % span + span, size), stride))
        stride = span
    return [team for team in teams if len(team) > 1]


def _name_of(team: range) -> str:
    return f"control-{team.start}-{team.step}"


def header_route(rank: int, size: int) -> list[range]:
    """The teams in which this rank combines a header, in turn: up to the top, and down again."""
    teams = teams_of(rank, size)
    return teams + [team for team in reversed(teams) if team.start or team.step * _TEAM_SIZE < size]


@contextlib.contextmanager
def _new_threads_wait_their_turn() -> Iterator[None]:
    """Threads started in here take an idle core when they wake, but push no running thread off its own.

    Gloo's threads wake each other while they hold a socket's lock. One that took the holder's core
    would spin on that lock for a whole time slice. A new thread inherits its maker's policy.
    """
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def _start(backend: Any, method: str, options: Any, *tensors: Any) -> Attempt:
    options.timeout = _NEVER
    work = getattr(backend, method)(*tensors, options)

    def attempt(seconds: float) -> bool:
        try:
            work.wait(timedelta(seconds=max(seconds, 0.001)))
        except RuntimeError:
            if not work.is_completed():
                return False
            try:
                work.wait()  # it may have succeeded just after the slice ended
            except RuntimeError as error:
                raise LinkError(str(error).splitlines()[0]) from error
        return True

    return attempt


class _HeaderExchange:
    """Combines a header in one team after another. In a team each member sends to all, which takes one hop."""

    def __init__(self, teams: Sequence[Any], bits: int, size: int) -> None:
        self.bits, self._size, self._teams_left = bits, size, list(teams)
        self._incoming = bytearray()
        self._in_team: Attempt | None = None

    def attempt(self, seconds: float) -> bool:
        while self._teams_left:
            if self._in_team is None:
                team = self._teams_left[0]
                outgoing = bytearray(self.bits.to_bytes(self._size, "little") * team.size())
                self._incoming = bytearray(len(outgoing))
                tensors = map(_as_words, (self._incoming, outgoing))
                self._in_team = _start(team, "alltoall_base", _HEADER_OPTIONS, *tensors, [], [])
            if not self._in_team(seconds):
                return False
            for start in range(0, len(self._incoming), self._size):
                self.bits |= int.from_bytes(self._incoming[start : start + self._size], "little")
            self._teams_left, self._in_team = self._teams_left[1:], None
        return True


class Gloo:
    """The group of all ranks is made on first use, which they reach together.

    So a job whose tensors are all on accelerators never connects every rank to every other.
    """

    def __init__(self, rank: int, size: int, host: str, meeting: Rendezvous, waiter: Waiter) -> None:
        self._rank, self._size, self._host = rank, size, host
        self._meeting, self._waiter = meeting, waiter
        self._groups: dict[str, Any] = {}
        self._teams: list[Any] = []  # the groups along the route
        # Groups of their own keep the header from queueing behind buckets.
        self._route = [(_name_of(team), team) for team in header_route(rank, size)]

    def connect_teams(self) -> None:
        """Headers go one at a time, and on busy cores a second thread would only delay them."""
        for name, team in self._route:
            if name not in self._groups:
                self._connect(name, team, threads=1)
            self._teams.append(self._groups[name])

    def combine(self, bits: int, size: int, meanwhile: Callable[[], None] | None) -> int:
        """Give the bitwise OR of all ranks' numbers, which take `size` bytes."""
        self._waiter.check()
        exchange = _HeaderExchange(self._teams, bits, size)
        self._waiter.wait(exchange.attempt, meanwhile)  # as one wait, since ranks differ in their number of teams
        return exchange.bits

    def pass_down(self, data: Tensor) -> None:
        """Broadcast from the first rank through the tree of teams, which needs no further connection."""
        self._waiter.check()
        teams = [self._groups[_name_of(team)] for team in teams_of(self._rank, self._size)]
        under_way: list[Attempt] = []

        def attempt(seconds: float) -> bool:
            while under_way or teams:
                if not under_way:
                    under_way.append(_start(teams.pop(), "broadcast", dist.BroadcastOptions(), [data]))
                if not under_way[0](seconds):
                    return False
                under_way.clear()
            return True

        self._waiter.wait(attempt)

    def send(self, data: Tensor, source: int, target: int) -> None:
        """Send between the first rank and one other, in a group of the two."""
        self._waiter.check()
        other, options = max(source, target), dist.BroadcastOptions()
        if (name := f"pair-{other}") not in self._groups:
            self._connect_in_background(name, range(0, other + 1, other), threads=1)
        options.rootRank = int(source == other)
        self._waiter.wait_uncounted(_start(self._groups[name], "broadcast", options, [data]))

    def launch(self, method: str, options: Any, *tensors: Any) -> Callable[[], None]:
        """Start a collective of all ranks, and return the call that waits for it."""
        self._waiter.check()
        if "data" not in self._groups:
            self._connect_in_background("data", range(self._size), threads=2)
        attempt = _start(self._groups["data"], method, options, *tensors)
        return lambda: self._waiter.wait(attempt)

    def _connect_in_background(self, name: str, team: range, threads: int) -> None:
        connecting = in_background(lambda: self._connect(name, team, threads))
        self._waiter.wait_uncounted(functools.partial(ends_within, connecting))
        self._waiter.call_library("waits", connecting.result)

    def _connect(self, name: str, team: range, threads: int) -> None:
        """This blocks until the whole team has come, and is deaf to Ctrl-C."""
        store, timeout = self._meeting.store_for(name), timedelta(seconds=max(self._waiter.timeout, 30))
        places = [{"interface": name} for name in address.gloo_interfaces()] or [{"hostname": self._host}]
        try:
            with _new_threads_wait_their_turn():
                self._groups[name] = private_gloo(store, team.index(self._rank), len(team), timeout, places, threads)
        except RuntimeError as error:
            raise InstepError(
                f"the ranks could not connect over Gloo, which instep needs even beside NCCL: {error}\n"
                f"This rank listens at {self._host}. Set GLOO_SOCKET_IFNAME to a network interface on which "
                "all hosts reach each other."
            ) from error

    def close(self) -> None:
        # Gloo's destructor waits for collectives that will never end, and Gloo has no abort.
        # A receive that times out fails them all.
        if self._waiter.neighbours.verdict:
            for group in self._groups.values():
                for peer in set(range(group.size())) - {group.rank()}:
                    with contextlib.suppress(RuntimeError):
                        group.recv([torch.empty(1, device="cpu")], peer, 0).wait(timedelta(milliseconds=1))
        # Their threads must end now: one that frees a tensor during interpreter exit aborts the process.
        self._groups.clear()
        self._teams.clear()

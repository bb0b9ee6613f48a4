"""Private Gloo groups: a tree of small subgroups for the control plane, and a group of all ranks for tensors.

Gloo's all-reduce passes even one word around a ring of all ranks, twice. The way up and down a tree is far shorter.
Groups of their own also keep a header from queueing behind buckets.
"""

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
from instep._transport.peers.waiting import ConnectionLostError, Poll, Waiter
from instep._utils.background import finishes_within, in_background
from instep._utils.errors import InstepError

# The waiter bounds each wait. Gloo's own timeout would close the connections and name nobody.
_NEVER = timedelta(days=20)
_SUBGROUP_SIZE = 8
_HEADER_OPTIONS = dist.AllToAllOptions()
_as_words = functools.partial(torch.frombuffer, dtype=torch.int64)


def _subgroups_of(rank: int, world_size: int) -> list[range]:
    """Return this rank's subgroups in the tree, lowest first. The first rank of each is in the subgroup above too."""
    subgroups, stride = [], 1
    while stride < world_size and rank % stride == 0:
        span = stride * _SUBGROUP_SIZE
        first = rank - rank % span
        subgroups.append(range(first, min(first + span, world_size), stride))
        stride = span
    return [ranks for ranks in subgroups if len(ranks) > 1]


def _group_name(ranks: range) -> str:
    return f"control-{ranks.start}-{ranks.step}"


def header_route(rank: int, world_size: int) -> list[range]:
    """Return the subgroups in which this rank reduces a header, in order: up to the root, and down again."""
    subgroups = _subgroups_of(rank, world_size)
    below_root = [ranks for ranks in subgroups if ranks.start > 0 or ranks.step * _SUBGROUP_SIZE < world_size]
    return subgroups + below_root[::-1]


@contextlib.contextmanager
def _batch_policy_for_new_threads() -> Iterator[None]:
    """Give the threads that start in this context the policy SCHED_BATCH, so that they preempt no running thread.

    Gloo's threads wake each other while they hold a socket's lock. A thread that took the holder's core
    would spin on that lock for a whole time slice. A new thread inherits the policy of the one that starts it.
    """
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def _start(group: Any, method: str, options: Any, *tensors: Any) -> Poll:
    """Start a collective, and return the function that polls it."""
    options.timeout = _NEVER
    work = getattr(group, method)(*tensors, options)

    def poll(seconds: float) -> bool:
        try:
            work.wait(timedelta(seconds=max(seconds, 0.001)))
        except RuntimeError:
            if not work.is_completed():
                return False
            try:
                work.wait()  # it may have succeeded just after the timeout
            except RuntimeError as error:
                raise ConnectionLostError(str(error).splitlines()[0]) from error
        return True

    return poll


class _TreeAllReduce:
    """ORs bits in one subgroup after another. Within a subgroup each rank sends to all, which takes one hop."""

    def __init__(self, groups: Sequence[Any], bits: int, nbytes: int) -> None:
        self.bits, self._nbytes, self._remaining = bits, nbytes, list(groups)
        self._incoming = bytearray()
        self._poll_current: Poll | None = None

    def poll(self, seconds: float) -> bool:
        while self._remaining:
            if self._poll_current is None:
                group = self._remaining[0]
                outgoing = bytearray(self.bits.to_bytes(self._nbytes, "little") * group.size())
                self._incoming = bytearray(len(outgoing))
                tensors = map(_as_words, (self._incoming, outgoing))
                self._poll_current = _start(group, "alltoall_base", _HEADER_OPTIONS, *tensors, [], [])
            if not self._poll_current(seconds):
                return False
            for start in range(0, len(self._incoming), self._nbytes):
                self.bits |= int.from_bytes(self._incoming[start : start + self._nbytes], "little")
            self._remaining, self._poll_current = self._remaining[1:], None
        return True


class GlooGroups:
    """This rank's private Gloo groups, and the collectives on them.

    The group of all ranks is made on first use, which the ranks reach together. So a job whose tensors are all on
    accelerators never connects every rank to every other.
    """

    def __init__(self, rank: int, world_size: int, host: str, rendezvous: Rendezvous, waiter: Waiter) -> None:
        self._rank, self._world_size, self._host = rank, world_size, host
        self._rendezvous, self._waiter = rendezvous, waiter
        self._groups: dict[str, Any] = {}
        self._route: list[Any] = []  # the groups along `header_route`

    def connect_tree(self) -> None:
        """Connect this rank's subgroups. Collective."""
        for ranks in header_route(self._rank, self._world_size):
            if (name := _group_name(ranks)) not in self._groups:
                # Headers go one at a time, and on busy cores a second thread would only delay them.
                self._connect(name, ranks, threads=1)
            self._route.append(self._groups[name])

    def all_reduce_or(self, bits: int, nbytes: int, while_waiting: Callable[[], None] | None) -> int:
        """Return the bitwise OR of all ranks' bits, which take `nbytes` bytes."""
        self._waiter.raise_if_failed()
        all_reduce = _TreeAllReduce(self._route, bits, nbytes)
        # This must count as one wait, since the ranks differ in their number of subgroups.
        self._waiter.wait(all_reduce.poll, while_waiting)
        return all_reduce.bits

    def broadcast_from_rank_0(self, data: Tensor) -> None:
        """Broadcast down the tree, which needs no further connection."""
        self._waiter.raise_if_failed()
        remaining = [self._groups[_group_name(ranks)] for ranks in _subgroups_of(self._rank, self._world_size)]
        poll_current: Poll | None = None

        def poll(seconds: float) -> bool:
            nonlocal poll_current
            while remaining:
                if poll_current is None:
                    poll_current = _start(remaining[-1], "broadcast", dist.BroadcastOptions(), [data])
                if not poll_current(seconds):
                    return False
                remaining.pop()
                poll_current = None
            return True

        self._waiter.wait(poll)

    def send(self, data: Tensor, source: int, target: int) -> None:
        """Send between rank 0 and one other rank, in a group of these two."""
        self._waiter.raise_if_failed()
        other, options = max(source, target), dist.BroadcastOptions()
        if (name := f"pair-{other}") not in self._groups:
            self._connect_in_background(name, [0, other], threads=1)
        options.rootRank = int(source == other)
        self._waiter.wait_uncounted(_start(self._groups[name], "broadcast", options, [data]))

    def launch(self, method: str, options: Any, *tensors: Any) -> Callable[[], None]:
        """Start a collective of all ranks, and return the call that waits for it."""
        self._waiter.raise_if_failed()
        if "data" not in self._groups:
            self._connect_in_background("data", range(self._world_size), threads=2)
        poll = _start(self._groups["data"], method, options, *tensors)
        return lambda: self._waiter.wait(poll)

    def _connect_in_background(self, name: str, ranks: Sequence[int], threads: int) -> None:
        connecting = in_background(lambda: self._connect(name, ranks, threads))
        self._waiter.wait_uncounted(functools.partial(finishes_within, connecting))
        self._waiter.call_backend("waits", connecting.result)

    def _connect(self, name: str, ranks: Sequence[int], threads: int) -> None:
        """Make a Gloo group of these ranks. This blocks until all have come, and Ctrl-C cannot interrupt it."""
        store, timeout = self._rendezvous.store_for(name), timedelta(seconds=max(self._waiter.timeout, 30))
        devices = [{"interface": interface} for interface in address.gloo_interfaces()] or [{"hostname": self._host}]
        try:
            with _batch_policy_for_new_threads():
                self._groups[name] = private_gloo(store, ranks.index(self._rank), len(ranks), timeout, devices, threads)
        except RuntimeError as error:
            raise InstepError(
                f"the ranks could not connect over Gloo, which instep needs even beside NCCL: {error}\n"
                f"This rank listens at {self._host}. Set GLOO_SOCKET_IFNAME to a network interface on which "
                "all hosts reach each other."
            ) from error

    def close(self) -> None:
        # Gloo's destructor waits for collectives that will never end, and Gloo has no abort.
        # A receive that times out fails them all.
        if self._waiter.monitor.failure:
            for group in self._groups.values():
                for peer in set(range(group.size())) - {group.rank()}:
                    with contextlib.suppress(RuntimeError):
                        group.recv([torch.empty(1, device="cpu")], peer, 0).wait(timedelta(milliseconds=1))
        # The groups' threads must end now: one that frees a tensor during interpreter exit aborts the process.
        self._groups.clear()
        self._route.clear()

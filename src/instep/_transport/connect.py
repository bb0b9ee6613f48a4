"""Chooses a transport for a process group, and sets it up."""

from __future__ import annotations

import contextlib
import functools
import operator
import os
import socket
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist

from instep._torch.distributed import backends_of, group_timeout
from instep._transport.c10d.data_plane import C10dDataPlane
from instep._transport.c10d.link import Link
from instep._transport.control import ControlPlane
from instep._transport.data import DataPlane, SingleRankDataPlane
from instep._transport.peers import address, ring
from instep._transport.peers.monitor import PeerMonitor
from instep._transport.peers.rendezvous import Rendezvous
from instep._transport.peers.waiting import Waiter
from instep._transport.shm.data_plane import SharedMemoryDataPlane
from instep._transport.shm.segment import Segment, unlink
from instep._transport.shm.window import Window, window_bytes
from instep._utils.errors import ArgumentError, MismatchError, format_ranks, rank_table, warn


class Transport(NamedTuple):
    """Everything with which a rank communicates in one process group."""

    control: ControlPlane  # for headers and small values
    data: DataPlane  # for tensors
    link: Link | None  # None in a group of one rank

    def overlaps(self, device_type: str) -> bool:
        """Say whether gradients on this kind of device can be reduced while the backward pass goes on."""
        return self.link is not None and (device_type != "cpu" or isinstance(self.data, C10dDataPlane))

    def bringing_no_model_state(self) -> contextlib.AbstractContextManager[None]:
        """Surround collectives whose results go into no weight or buffer before the next optimizer step."""
        return contextlib.nullcontext() if self.link is None else self.link.bringing_no_model_state()

    def name(self, device_type: str) -> str:
        """Return the name of what carries tensors on this kind of device, such as "nccl" or "shared memory"."""
        if self.link is None:
            return "none"
        return self.link.backend_name(device_type) if self.overlaps(device_type) else "shared memory"


def chosen_transport() -> str:
    """Return the value of INSTEP_TRANSPORT, and raise if it is invalid."""
    choice = os.environ.get("INSTEP_TRANSPORT") or "auto"
    if choice not in ("auto", "shm", "group"):
        raise ArgumentError(
            f"INSTEP_TRANSPORT is {choice!r}, which names no transport.\n"
            "Set it to 'auto', 'shm' or 'group', or leave it unset."
        )
    return choice


def connect(
    group: dist.ProcessGroup | None, timeout: float | None, check: Callable[[], None] | None = None
) -> Transport:
    """Connect the ranks of a process group. Collective.

    `check` is called meanwhile, and raises when the other ranks should not be waited for any longer.
    """
    choice = chosen_transport()
    global_ranks = [0] if group is None else dist.get_process_group_ranks(group)
    if group is None or len(global_ranks) == 1:
        control = ControlPlane(0, global_ranks, lambda bits, nbytes, while_waiting: bits)
        return Transport(control, SingleRankDataPlane(), None)
    timeout = timeout or group_timeout(group)
    rendezvous = Rendezvous(group.get_group_store(), group.rank(), global_ranks, timeout)
    try:
        transport, why_no_shm = rendezvous.run(lambda: _set_up(group, global_ranks, rendezvous, choice, timeout), check)
    finally:
        unlink(rendezvous.session)  # on every rank, since the one that created the file may have died
    if choice == "shm" and why_no_shm:
        warn(f"INSTEP_TRANSPORT is 'shm', but {why_no_shm}. The process group is used instead.")
    return transport


def _set_up(
    group: dist.ProcessGroup, global_ranks: list[int], rendezvous: Rendezvous, choice: str, timeout: float
) -> tuple[Transport, str]:
    """Make the transport. Also return why shared memory cannot be used, or "" if no reason was found."""
    rank, world_size = group.rank(), len(global_ranks)
    only_gloo = all(backend.name == "gloo" for backend in backends_of(group).values())
    host = address.choose(rendezvous, only_gloo)
    monitor = PeerMonitor(rank, global_ranks, host)
    try:
        own = {"choice": choice, "endpoint": [monitor.server.address, monitor.server.token], **_describe_host()}
        topology = rendezvous.exchange("topology", own, functools.partial(topology_by_rank, global_ranks))
        if table := topology["differing_choices"]:
            raise MismatchError(f"the ranks differ in INSTEP_TRANSPORT.\n{table}\nSet it alike on all.")
        monitor.set_endpoints(dict(zip(ring.contacts(rank, world_size), topology["contacts"], strict=True)))
        link = Link(group, global_ranks, host, rendezvous, Waiter(monitor, timeout))
        segment, why_no_shm = None, "" if topology["one_host"] else "the ranks are on different hosts"
        if choice != "group" and topology["one_host"]:
            segment, why_no_shm = _attach_segment(rendezvous, rank, global_ranks, spins=topology["a_core_each"])
        if segment is not None:
            window = Window(segment, link.waiter, rank, world_size)
            control = ControlPlane(rank, global_ranks, window.all_reduce_or)
            return Transport(control, SharedMemoryDataPlane(window, C10dDataPlane(link, control)), link), ""
        link.gloo.connect_tree()
        control = ControlPlane(rank, global_ranks, link.gloo.all_reduce_or)
        data = C10dDataPlane(link, control, spans_hosts=not topology["one_host"])
        return Transport(control, data, link), why_no_shm
    except BaseException:
        monitor.close()
        raise


def _describe_host() -> dict[str, object]:
    """Return this host's id, the cores that this process may use as a hexadecimal mask, and its CPU quota.

    The id is only a hint, which spares a job on many hosts the attempt to share memory.
    """
    if sys.platform != "linux":
        return {"host": socket.gethostname(), "cores": "0", "quota": 0}
    cores = sum(1 << core for core in os.sched_getaffinity(0))
    host, quota = "", float(os.cpu_count() or 1)
    with contextlib.suppress(OSError):
        host = Path("/proc/sys/kernel/random/boot_id").read_text()
    with contextlib.suppress(OSError, ValueError):
        allowed, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        quota = int(allowed) / int(period)
    return {"host": host, "cores": f"{cores:x}", "quota": quota}


def topology_by_rank(global_ranks: list[int], infos: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return what each rank needs to know about the others. Its size does not grow with the world size."""
    world_size = len(infos)
    choices = {global_rank: [info["choice"]] for global_rank, info in zip(global_ranks, infos, strict=True)}
    choices_differ = len({info["choice"] == "group" for info in infos}) > 1  # "auto" and "shm" go together
    cores = functools.reduce(operator.or_, (int(info["cores"], 16) for info in infos))
    common = {
        "differing_choices": rank_table(choices) if choices_differ else None,
        "one_host": len({info["host"] for info in infos}) == 1,
        "a_core_each": world_size <= min(cores.bit_count(), *(info["quota"] for info in infos)),
    }
    return [
        common | {"contacts": [infos[other]["endpoint"] for other in ring.contacts(rank, world_size)]}
        for rank in range(world_size)
    ]


def _attach_segment(
    rendezvous: Rendezvous, rank: int, global_ranks: list[int], spins: bool
) -> tuple[Segment | None, str]:
    """Return a segment of shared memory that all ranks have mapped, or on all ranks None and the reason."""
    world_size = len(global_ranks)

    def first_error(errors: list[str]) -> list[str]:
        failed = {global_rank: error for global_rank, error in zip(global_ranks, errors, strict=True) if error}
        return [f"{format_ranks(failed)} cannot use /dev/shm ({failed[min(failed)]})" if failed else ""] * world_size

    segment, own_error = None, "it needs Linux"
    if sys.platform == "linux":
        try:
            segment, own_error = Segment(rendezvous.session, rank, world_size, window_bytes(world_size), spins), ""
        except OSError as error:
            own_error = str(error)
    if reason := rendezvous.exchange("attached", own_error, first_error):
        return None, reason
    if segment is None or not segment.has_all_ranks():
        return None, "the ranks do not share one /dev/shm"
    return segment, ""

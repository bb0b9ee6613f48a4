"""Chooses a transport for a process group, and sets it up."""

from __future__ import annotations

import contextlib
import os
import socket
import sys
from pathlib import Path

import torch.distributed as dist

from instep._errors import ArgumentError, MismatchError, name_ranks, rank_table, warn
from instep._torch.distributed import group_timeout
from instep._transport import shm, window
from instep._transport.base import Alone, Transport
from instep._transport.group import GroupTransport
from instep._transport.rendezvous import Rendezvous
from instep._transport.segment import Segment
from instep._transport.waiting import Waiter


def chosen_transport() -> str:
    choice = os.environ.get("INSTEP_TRANSPORT") or "auto"
    if choice not in ("auto", "shm", "group"):
        raise ArgumentError(
            f"INSTEP_TRANSPORT is {choice!r}, which names no transport.\n"
            "Set it to 'auto', 'shm' or 'group', or leave it unset."
        )
    return choice


def start_default_group(on_gpu: bool, timeout: float | None) -> None:
    """From torchrun's variables.

    Torchrun may keep its store across a restart, and Gloo would then dial the dead ranks' addresses.
    So the group gets a part of the store that is new.
    """
    seconds = timeout or dist.default_pg_timeout.total_seconds()
    store, rank, size = next(dist.rendezvous("env://"))
    store.set_timeout(dist.default_pg_timeout)
    meeting = Rendezvous(store, rank, list(range(size)), seconds)
    meeting.gather("started", None)
    backend = "cpu:gloo,cuda:nccl" if on_gpu and dist.is_nccl_available() else "gloo"
    dist.init_process_group(backend, store=meeting.store_for("default"), rank=rank, world_size=size)


def connect(group: dist.ProcessGroup | None, timeout: float | None) -> Transport:
    choice = chosen_transport()
    if group is None:
        return Alone()
    rank, size = group.rank(), group.size()
    names = dist.get_process_group_ranks(group)
    if size == 1:
        return Alone(names[0])
    waiter = Waiter(names[rank], timeout or group_timeout(group))
    try:
        meeting = Rendezvous(group.get_group_store(), rank, names, waiter.timeout)
        card = {"choice": choice, "listens": [waiter.responder.address, waiter.responder.token], **_host()}
        cards = dict(zip(names, meeting.gather("cards", card), strict=True))
        waiter.introduce({name: tuple(card["listens"]) for name, card in cards.items()})
        if len({card["choice"] == "group" for card in cards.values()}) > 1:
            table = rank_table({name: [card["choice"]] for name, card in cards.items()})
            raise MismatchError(f"the ranks differ in INSTEP_TRANSPORT.\n{table}\nSet it alike on all.")
        transport = GroupTransport(group, names, meeting, waiter)
        if choice != "group":
            one_host = len({card["host"] for card in cards.values()}) == 1
            found = _share_memory(meeting, rank, names) if one_host else "the ranks are on different hosts"
            if isinstance(found, Segment):
                cores = {core for card in cards.values() for core in card["cores"]}
                found.spins = size <= min(len(cores), *(card["quota"] for card in cards.values()))
                return shm.SharedMemoryTransport(found, transport)
            if choice == "shm":
                warn(f"INSTEP_TRANSPORT is 'shm', but {found}. The process group is used instead.")
        transport.connect()
        return transport
    except BaseException:
        waiter.responder.close()
        raise


def _host() -> dict[str, object]:
    """Hints only: they spare a job on many hosts the attempt to share memory."""
    if sys.platform != "linux":
        return {"host": socket.gethostname(), "cores": [], "quota": 0}
    cores = sorted(os.sched_getaffinity(0))
    host, quota = "", float(os.cpu_count() or 1)
    with contextlib.suppress(OSError):
        host = Path("/proc/sys/kernel/random/boot_id").read_text()
    with contextlib.suppress(OSError, ValueError):
        allowed, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        quota = int(allowed) / int(period)
    return {"host": host, "cores": cores, "quota": quota}


def _share_memory(meeting: Rendezvous, rank: int, names: list[int]) -> Segment | str:
    """A segment that all ranks have attached, or on all ranks the reason why there is none."""
    segment, fault = None, "it needs Linux"
    try:
        if sys.platform == "linux":
            try:
                segment, fault = Segment(meeting.session, rank, len(names), window.payload_bytes(len(names))), ""
            except OSError as error:
                fault = str(error)
        faults = dict(zip(names, meeting.gather("attached", fault), strict=True))
    finally:
        if segment is not None:
            segment.unlink()
    if failed := [name for name, fault in faults.items() if fault]:
        return f"{name_ranks(failed)} cannot use /dev/shm ({faults[failed[0]]})"
    return segment if segment and segment.has_all_ranks() else "the ranks do not share one /dev/shm"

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

from instep._torch.distributed import group_timeout, libraries_of
from instep._transport.c10d.group_data import GroupData
from instep._transport.c10d.link import Link
from instep._transport.control import Control
from instep._transport.data import Alone, Data
from instep._transport.peers import address, ring
from instep._transport.peers.neighbours import Neighbours
from instep._transport.peers.rendezvous import Rendezvous
from instep._transport.peers.waiting import Waiter
from instep._transport.shm import window
from instep._transport.shm.segment import Segment, unlink
from instep._transport.shm.shared_data import SharedMemoryData
from instep._utils.errors import ArgumentError, MismatchError, name_ranks, rank_table, warn


class Transport(NamedTuple):
    control: Control
    data: Data
    link: Link | None  # a rank that runs alone has none

    def overlaps(self, device_type: str) -> bool:
        """Say whether such gradients can travel in the background."""
        return self.link is not None and (device_type != "cpu" or isinstance(self.data, GroupData))

    def name(self, device_type: str) -> str:
        """Give the name of what carries such tensors."""
        if self.link is None:
            return "none"
        return self.link.library_name(device_type) if self.overlaps(device_type) else "shared memory"


def alone(name: int = 0) -> Transport:
    return Transport(Control(0, [name], lambda bits, size, meanwhile: bits), Alone(), None)


def chosen_transport() -> str:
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
    """`check` raises when the other ranks should not be waited for any longer."""
    choice = chosen_transport()
    rank, names = (0, [0]) if group is None else (group.rank(), dist.get_process_group_ranks(group))
    if group is None or len(names) == 1:
        return alone(names[0])
    timeout = timeout or group_timeout(group)
    meeting = Rendezvous(group.get_group_store(), rank, names, timeout)
    try:
        transport, no_shared_memory = meeting.attend(lambda: _set_up(group, names, meeting, choice, timeout), check)
    finally:
        unlink(meeting.session)  # also the file of a rank that has died
    if choice == "shm" and no_shared_memory:
        warn(f"INSTEP_TRANSPORT is 'shm', but {no_shared_memory}. The process group is used instead.")
    return transport


def _set_up(
    group: dist.ProcessGroup, names: list[int], meeting: Rendezvous, choice: str, timeout: float
) -> tuple[Transport, str]:
    """Make the transport, and give the reason why there is no shared memory, if that was tried."""
    rank = group.rank()
    host = address.choose(meeting, only_gloo=all(library.name == "gloo" for library in libraries_of(group).values()))
    neighbours = Neighbours(rank, names, host)
    try:
        card = {"choice": choice, "listens": [neighbours.responder.address, neighbours.responder.token], **_host()}
        answer = meeting.ask("cards", card, functools.partial(answer_cards, names))
        if answer["choices"]:
            raise MismatchError(f"the ranks differ in INSTEP_TRANSPORT.\n{answer['choices']}\nSet it alike on all.")
        neighbours.introduce(dict(zip(ring.contacts(rank, len(names)), answer["contacts"], strict=True)))
        link = Link(group, names, host, meeting, Waiter(neighbours, timeout))
        found: Segment | str = "" if answer["one_host"] else "the ranks are on different hosts"
        if choice != "group" and not found:
            found = _share_memory(meeting, rank, names, spins=answer["a_core_each"])
        if isinstance(found, Segment):
            boxes = window.Window(found, link.waiter, rank, len(names))
            control = Control(rank, names, boxes.combine)
            return Transport(control, SharedMemoryData(boxes, GroupData(link, control)), link), ""
        link.gloo.connect_teams()
        control = Control(rank, names, link.gloo.combine)
        return Transport(control, GroupData(link, control), link), found
    except BaseException:
        neighbours.close()
        raise


def _host() -> dict[str, object]:
    """Hints only: they spare a job on many hosts the attempt to share memory."""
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


def answer_cards(names: list[int], cards: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Describe what each rank needs to know of the others, which does not grow with their number."""
    size, choices = len(cards), {name: [card["choice"]] for name, card in zip(names, cards, strict=True)}
    cores = functools.reduce(operator.or_, (int(card["cores"], 16) for card in cards))
    common = {
        "choices": rank_table(choices) if len({card["choice"] == "group" for card in cards}) > 1 else None,
        "one_host": len({card["host"] for card in cards}) == 1,
        "a_core_each": size <= min(cores.bit_count(), *(card["quota"] for card in cards)),
    }
    return [common | {"contacts": [cards[r]["listens"] for r in ring.contacts(rank, size)]} for rank in range(size)]


def _share_memory(meeting: Rendezvous, rank: int, names: list[int], spins: bool) -> Segment | str:
    """A segment that all ranks have attached, or on all ranks the reason why there is none."""

    def first_fault(faults: list[str]) -> list[str]:
        failed = {name: fault for name, fault in zip(names, faults, strict=True) if fault}
        return [f"{name_ranks(failed)} cannot use /dev/shm ({failed[min(failed)]})" if failed else ""] * len(names)

    segment, fault = None, "it needs Linux"
    if sys.platform == "linux":
        try:
            segment, fault = Segment(meeting.session, rank, len(names), window.payload_bytes(len(names)), spins), ""
        except OSError as error:
            fault = str(error)
    fault = meeting.ask("attached", fault, first_fault)
    return fault or (segment if segment and segment.has_all_ranks() else "the ranks do not share one /dev/shm")

"""Starts the default process group from the launcher's variables, for a script that has not."""

from __future__ import annotations

import contextlib
import os
import sys
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from instep._torch import stores
from instep._torch.distributed import default_group, default_library, stop_prefixing_tracebacks
from instep._transport.devices import choose_devices, device_at, device_card, name_for_nccl
from instep._transport.peers import address
from instep._transport.peers.rendezvous import Rendezvous
from instep._utils.background import ends_within, in_background
from instep._utils.errors import InstepError, StallError, first_line, warn
from instep._utils.launchers import Launch, meeting_point, this_launch, variables_set
from instep._utils.long_waits import logged_if_long
from instep._utils.user_code import user_line

_started_for_cpu: weakref.WeakSet[dist.ProcessGroup] = weakref.WeakSet()


class Seat(NamedTuple):
    """Where a rank meets the others."""

    store: dist.Store
    rank: int
    size: int


def start(device: torch.device | None, timeout: float | None, seat: Seat | None) -> bool:
    """Start it if this process has a launcher, and say whether it has. Without a `device`, plan for `init`'s choice."""
    seconds = timeout or dist.default_pg_timeout.total_seconds()
    if (seat := seat or _seat_from_launcher(seconds)) is None:
        return False
    meeting = Rendezvous(seat.store, seat.rank, list(range(seat.size)), seconds)
    card = device_card(ask_device=device is None)  # on this thread, since each has its own current device

    def agree_and_start() -> bool:
        index = meeting.ask("devices", card, choose_devices)
        own = device or device_at(index)
        is_shared: bool = meeting.ask("gpus", name_for_nccl(own), _any_is_shared)
        _start(meeting, seat, torch.device("cpu") if is_shared else own)
        return is_shared

    if meeting.attend(agree_and_start):
        warn("some ranks share a GPU, which NCCL refuses, so the slower Gloo is used. Start one rank for each GPU.")
    if device is not None and device.type == "cpu":
        _started_for_cpu.add(default_group())
    return True


def warn_if_started_for_cpu(group: dist.ProcessGroup | None, device: torch.device) -> None:
    """Warn that Gloo is about to carry a device's tensors, if nobody chose that."""
    if group is not None and group in _started_for_cpu and (library := default_library(device.type)) != "gloo":
        _started_for_cpu.discard(group)
        warn(
            f"the process group was started for a model on the CPU, so Gloo carries the tensors on {device}, "
            f"and not the faster {library}. Call instep.init() first, or move the model before instep.replicate."
        )


def _seat_from_launcher(seconds: float) -> Seat | None:
    launch = this_launch()
    if launch is None or (launch.size == 1 and (launch.launcher != "torchrun" or "MASTER_ADDR" not in os.environ)):
        return None
    return Seat(_open_store(launch, seconds), launch.rank, launch.size)


def _open_store(launch: Launch, seconds: float) -> dist.Store:
    host, port = meeting_point(launch)
    is_host = launch.rank == 0 and not stores.is_hosted_by_torchrun()

    def open_it() -> dist.Store:
        if is_host and stores.is_loopback(host):
            with contextlib.suppress(OSError):  # torch then shares this process's earlier server, or says what is wrong
                return stores.host_on_loopback(host, port)
        timeout = timedelta(seconds=seconds + 1)
        return dist.TCPStore(host, port, None, is_host, timeout, wait_for_workers=False, multi_tenant=True)

    dialling = in_background(open_it)
    with logged_if_long(lambda: f"rank 0 to open the store at {host}:{port}. This is rank {launch.rank}."):
        if not ends_within(dialling, seconds):
            raise StallError(
                f"gave up after {seconds:g} s at {user_line()}: the store at MASTER_ADDR gives no answer. This is "
                f"rank {launch.rank} of {launch.size}, and the address is {host}:{port}.\n"
                "Check that rank 0 has started, and that this rank can reach that address."
            )
    try:
        store = dialling.result()
    except dist.DistNetworkError as error:
        raise InstepError(
            f"rank {launch.rank} cannot use {host}:{port} to meet the others ({first_line(error)}).\n"
            "Set MASTER_ADDR to the host of rank 0, and MASTER_PORT to a free port there."
        ) from error
    store.set_timeout(dist.default_pg_timeout)
    return store


def _any_is_shared(gpus: list[str]) -> list[bool]:
    named = list(filter(None, gpus))
    return [len(set(named)) < len(named)] * len(gpus)


def _start(meeting: Rendezvous, seat: Seat, device: torch.device) -> None:
    library = default_library(device.type)
    interface = address.interface_of(address.choose(meeting, only_gloo=library == "gloo"))
    backend, variables = "gloo", {}
    if library != "gloo":
        backend = f"cpu:gloo,{device.type}:{library}"
        # Beside an accelerator, Gloo may never be used, so it connects on demand.
        variables["TORCH_GLOO_LAZY_INIT"] = os.environ.get("TORCH_GLOO_LAZY_INIT", "1")
        variables["LOCAL_RANK"] = str(device.index)  # from torch 2.16 on, NCCL binds itself to this device
    _init_group(meeting, backend, interface, variables, rank=seat.rank, world_size=seat.size)


def _init_group(
    meeting: Rendezvous, backend: str, interface: str | None, variables: dict[str, str], **options: Any
) -> None:
    wanted = {"GLOO_SOCKET_IFNAME": os.environ.get("GLOO_SOCKET_IFNAME") or interface, **variables}
    # Torchrun may keep its store across a restart, and Gloo would then dial the dead ranks' addresses.
    store = meeting.store_for("default")
    with variables_set({name: value for name, value in wanted.items() if value}):
        dist.init_process_group(backend, store=store, **options)


class Place(NamedTuple):
    """Where a rank is to be in a new default group."""

    store: dist.Store
    rank: int
    size: int
    backend: str
    timeout: float


def start_again(place: Place, check: Callable[[], None]) -> None:
    """Replace the default group. `check` raises when the other ranks should not be waited for any longer."""
    meeting = Rendezvous(place.store, place.rank, list(range(place.size)), place.timeout)
    only_gloo = all(entry.endswith("gloo") for entry in place.backend.split(","))
    interface = meeting.attend(lambda: address.interface_of(address.choose(meeting, only_gloo)), check)
    stop(broken=True)
    stop_prefixing_tracebacks()
    # A Gloo that connects on demand waits for nobody here. A call that failed halfway would leave torch's
    # count of groups raised, and so part this rank's keys from the others' for good.
    variables, timeout = {"TORCH_GLOO_LAZY_INIT": "1"}, timedelta(seconds=place.timeout)
    _init_group(meeting, place.backend, interface, variables, rank=place.rank, world_size=place.size, timeout=timeout)


def stop(broken: bool) -> None:
    """Destroy the default group.

    A library's `shutdown` may wait for all ranks, which do not come after an error.
    """
    if dist.group.WORLD is not None:
        if broken or hasattr(sys, "last_value"):
            dist.group.WORLD.abort()
        dist.destroy_process_group()

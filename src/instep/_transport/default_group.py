"""Starts, replaces and destroys the default process group, for a script that leaves that to instep."""

from __future__ import annotations

import os
import sys
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from instep._torch import stores
from instep._torch.distributed import default_backend, default_group, stop_prefixing_tracebacks
from instep._transport.devices import choose_devices, device_at, device_info, nccl_device_id
from instep._transport.peers import address
from instep._transport.peers.rendezvous import Rendezvous
from instep._utils.background import finishes_within, in_background
from instep._utils.errors import InstepError, StallError, first_line, warn
from instep._utils.launchers import LaunchInfo, current_launch, master_address, temporary_environment
from instep._utils.long_waits import logged_if_long
from instep._utils.user_code import user_line

_started_for_cpu: weakref.WeakSet[dist.ProcessGroup] = weakref.WeakSet()
# A collective that fails in any NCCL group sets a flag for the process, and a key in the store that no prefix hides.
# Unless this is off, the monitor thread of the first NCCL group polls both. It then dumps the flight recorder, sleeps
# for 8 minutes, and kills the process. Destroying the group waits for that sleep, and the key outlives a restart.
_NO_FLIGHT_RECORDER_DUMP = {"TORCH_NCCL_DUMP_ON_TIMEOUT": "0"}


class RendezvousInfo(NamedTuple):
    """The store through which a rank finds the others, and its position among them."""

    store: dist.Store
    rank: int
    world_size: int


def start(device: torch.device | None, timeout: float | None, info: RendezvousInfo | None) -> bool:
    """Start the default group if a launcher started this process, and return whether one did.

    The backend suits `device`, or else the device that `instep.init` will choose. `info` replaces the launcher's
    environment variables.
    """
    seconds = timeout or dist.default_pg_timeout.total_seconds()
    if (info := info or _info_from_launcher(seconds)) is None:
        return False
    rendezvous = Rendezvous(info.store, info.rank, list(range(info.world_size)), seconds)
    own_device_info = device_info(ask_device=device is None)  # here, since each thread has its own current device

    def agree_and_start() -> bool:
        index = rendezvous.exchange("devices", own_device_info, choose_devices)
        own_device = device or device_at(index)
        is_shared: bool = rendezvous.exchange("gpus", nccl_device_id(own_device), _any_is_shared)
        _start_for_device(rendezvous, info, torch.device("cpu") if is_shared else own_device)
        return is_shared

    if rendezvous.run(agree_and_start):
        warn("some ranks share a GPU, which NCCL refuses, so the slower Gloo is used. Start one rank for each GPU.")
    if device is not None and device.type == "cpu":
        _started_for_cpu.add(default_group())
    return True


def warn_if_started_for_cpu(group: dist.ProcessGroup | None, device: torch.device) -> None:
    """Warn that Gloo is about to carry a device's tensors, if nobody chose that."""
    if group is not None and group in _started_for_cpu and (backend := default_backend(device.type)) != "gloo":
        _started_for_cpu.discard(group)
        warn(
            f"the process group was started for a model on the CPU, so Gloo carries the tensors on {device}, "
            f"and not the faster {backend}. Call instep.init() first, or move the model before instep.replicate."
        )


def _info_from_launcher(seconds: float) -> RendezvousInfo | None:
    launch = current_launch()
    if launch is None or (
        launch.world_size == 1 and (launch.launcher != "torchrun" or "MASTER_ADDR" not in os.environ)
    ):
        return None
    return RendezvousInfo(_open_store(launch, seconds), launch.rank, launch.world_size)


def _open_store(launch: LaunchInfo, seconds: float) -> dist.Store:
    """Connect to the store at the launcher's address. Rank 0 hosts it, unless torchrun does."""
    host, port = master_address(launch)
    is_host = launch.rank == 0 and not stores.is_hosted_by_torchrun()

    def open_store() -> dist.Store:
        if is_host and stores.is_loopback(host) and (store := stores.host_if_port_is_free(host, port)) is not None:
            return store
        timeout = timedelta(seconds=seconds + 1)
        return dist.TCPStore(host, port, None, is_host, timeout, wait_for_workers=False, multi_tenant=True)

    opening = in_background(open_store)
    with logged_if_long(lambda: f"rank 0 to open the store at {host}:{port}. This is rank {launch.rank}."):
        if not finishes_within(opening, seconds):
            raise StallError(
                f"gave up after {seconds:g} s at {user_line()}: the store at MASTER_ADDR gives no answer. This is "
                f"rank {launch.rank} of {launch.world_size}, and the address is {host}:{port}.\n"
                "Check that rank 0 has started, and that this rank can reach that address."
            )
    try:
        store = opening.result()
    except dist.DistNetworkError as error:
        raise InstepError(
            f"rank {launch.rank} cannot use {host}:{port} to reach the others ({first_line(error)}).\n"
            "Set MASTER_ADDR to the host of rank 0, and MASTER_PORT to a free port there."
        ) from error
    store.set_timeout(dist.default_pg_timeout)
    return store


def _any_is_shared(gpus: list[str]) -> list[bool]:
    """Return, once for each rank, whether any two ranks have the same GPU."""
    ids = list(filter(None, gpus))
    return [len(set(ids)) < len(ids)] * len(gpus)


def _start_for_device(rendezvous: Rendezvous, info: RendezvousInfo, device: torch.device) -> None:
    device_backend = default_backend(device.type)
    interface = address.interface_of(address.choose(rendezvous, only_gloo=device_backend == "gloo"))
    backend, variables = "gloo", {}
    if device_backend != "gloo":
        backend = f"cpu:gloo,{device.type}:{device_backend}"
        # Beside an accelerator, Gloo may never be used, so it connects on demand.
        variables["TORCH_GLOO_LAZY_INIT"] = os.environ.get("TORCH_GLOO_LAZY_INIT", "1")
        variables["LOCAL_RANK"] = str(device.index)  # from torch 2.16 on, NCCL binds itself to this device
    _init_group(rendezvous, backend, interface, variables, rank=info.rank, world_size=info.world_size)


def _init_group(
    rendezvous: Rendezvous, backend: str, interface: str | None, variables: dict[str, str], **options: Any
) -> None:
    defaults = {"GLOO_SOCKET_IFNAME": interface, **_NO_FLIGHT_RECORDER_DUMP}
    wanted = {name: os.environ.get(name) or value for name, value in defaults.items()} | variables
    # Torchrun may keep its store across a restart, and Gloo would then connect to the dead ranks' addresses.
    store = rendezvous.store_for("default")
    with temporary_environment({name: value for name, value in wanted.items() if value}):
        dist.init_process_group(backend, store=store, **options)


class GroupSpec(NamedTuple):
    """The arguments with which a rank joins a new default group."""

    store: dist.Store
    rank: int
    world_size: int
    backend: str
    timeout: float


def replace(spec: GroupSpec, check: Callable[[], None]) -> None:
    """Replace the default group. `check` raises when the other ranks should not be waited for any longer."""
    rendezvous = Rendezvous(spec.store, spec.rank, list(range(spec.world_size)), spec.timeout)
    only_gloo = all(entry.endswith("gloo") for entry in spec.backend.split(","))
    interface = rendezvous.run(lambda: address.interface_of(address.choose(rendezvous, only_gloo)), check)
    stop(broken=True)
    stop_prefixing_tracebacks()
    # Gloo connects on demand, so that this call waits for nobody. If it failed halfway, torch's count of groups would
    # stay raised, and this rank's keys in the store would differ from the other ranks' for good.
    variables, timeout = {"TORCH_GLOO_LAZY_INIT": "1"}, timedelta(seconds=spec.timeout)
    _init_group(
        rendezvous, spec.backend, interface, variables, rank=spec.rank, world_size=spec.world_size, timeout=timeout
    )


def stop(broken: bool) -> None:
    """Destroy the default group, and abort it first after an error.

    A backend's `shutdown` may wait for all ranks, and after an error they do not all come.
    """
    if dist.group.WORLD is not None:
        if broken or hasattr(sys, "last_value"):
            dist.group.WORLD.abort()
        dist.destroy_process_group()

"""Starts the default process group from torchrun's variables, for a script that has not."""

from __future__ import annotations

import os
import sys

import torch.distributed as dist

from instep._base.background import ends_within, in_background
from instep._base.errors import StallError, warn
from instep._base.source import user_line
from instep._torch.distributed import default_library
from instep._transport.peers import address
from instep._transport.peers.rendezvous import Rendezvous


def start(device_type: str, timeout: float | None, gpu: str = "") -> None:
    """Torchrun may keep its store across a restart, and Gloo would then dial the dead ranks' addresses.

    So the group gets a part of the store that is new. `gpu` is this rank's, if its library cannot share one.
    """
    seconds = timeout or dist.default_pg_timeout.total_seconds()
    dialling = in_background(lambda: next(dist.rendezvous("env://")))
    if not ends_within(dialling, seconds):
        raise StallError(
            f"gave up after {seconds:g} s at {user_line()}: the store at MASTER_ADDR gives no answer, or still "
            "waits for a rank.\nCheck that all ranks have started, and can reach that address."
        )
    store, rank, size = dialling.result()
    store.set_timeout(dist.default_pg_timeout)
    meeting = Rendezvous(store, rank, list(range(size)), seconds)

    def agree_and_start() -> bool:
        is_shared: bool = meeting.ask("gpus", gpu, _any_is_shared)
        _start(meeting, "gloo" if is_shared else default_library(device_type), device_type, rank, size)
        return is_shared

    if meeting.attend(agree_and_start):
        warn("some ranks share a GPU, which NCCL refuses, so the slower Gloo is used. Start one rank for each GPU.")


def _any_is_shared(gpus: list[str]) -> list[bool]:
    named = list(filter(None, gpus))
    return [len(set(named)) < len(named)] * len(gpus)


def _start(meeting: Rendezvous, library: str, device_type: str, rank: int, size: int) -> None:
    interface = address.interface_of(address.choose(meeting, only_gloo=library == "gloo"))
    # Torch takes these only as variables. Beside an accelerator, Gloo may never be used, so it connects on demand.
    wanted = {"GLOO_SOCKET_IFNAME": interface, "TORCH_GLOO_LAZY_INIT": library != "gloo" and "1"}
    lent = {name: value for name, value in wanted.items() if value and name not in os.environ}
    os.environ.update(lent)
    try:
        backend = "gloo" if library == "gloo" else f"cpu:gloo,{device_type}:{library}"
        dist.init_process_group(backend, store=meeting.store_for("default"), rank=rank, world_size=size)
    finally:
        for name in lent:
            del os.environ[name]


def stop(broken: bool) -> None:
    """At exit. A library's `shutdown` may wait for all ranks, which do not come after an error."""
    if dist.group.WORLD is not None:
        if broken or hasattr(sys, "last_value"):
            dist.group.WORLD.abort()
        dist.destroy_process_group()

"""Decides which of a host's accelerators each rank uses."""

from __future__ import annotations

import collections
import os
import socket
from typing import Any

import torch

from instep._torch.distributed import accelerator_count


def device_info(ask_device: bool) -> dict[str, Any]:
    """Return what `choose_devices` needs to know about this rank.

    The current device is read only with `ask_device`, since reading it starts the driver.
    """
    return {
        "host": socket.gethostname(),
        "local_rank": os.environ.get("LOCAL_RANK"),
        "current": torch.accelerator.current_device_index() if ask_device and accelerator_count() else 0,
    }


def choose_devices(infos: list[dict[str, Any]]) -> list[int]:
    """Return each rank's device index: its LOCAL_RANK, or else the script's choice, or else its position on its host.

    Device 0 is also the default. So it counts as the script's choice only if a rank on that host has another device.
    """
    hosts_with_choices = {info["host"] for info in infos if info["current"] != 0}
    earlier_ranks: collections.Counter[str] = collections.Counter()
    indices = []
    for info in infos:
        if info["local_rank"] is not None:
            indices.append(int(info["local_rank"]))
        elif info["host"] in hosts_with_choices:
            indices.append(info["current"])
        else:
            indices.append(earlier_ranks[info["host"]])
        earlier_ranks[info["host"]] += 1
    return indices


def device_at(index: int) -> torch.device:
    """Return the accelerator with this index, modulo their number, or the CPU if there is no accelerator."""
    accelerator, count = torch.accelerator.current_accelerator(), accelerator_count()
    if accelerator is None or count == 0:
        return torch.device("cpu")
    return torch.device(accelerator.type, index % count)


def nccl_device_id(device: torch.device) -> str:
    """Return the id by which NCCL tells GPUs apart, or "" for another kind of device.

    NCCL refuses two ranks on one GPU, unless they pose as two hosts through NCCL_HOSTID.
    """
    if device.type != "cuda":
        return ""
    return f"{torch.cuda.get_device_properties(device).uuid} {os.environ.get('NCCL_HOSTID')}"

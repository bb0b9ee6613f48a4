"""Decides which of a host's accelerators each rank uses."""

from __future__ import annotations

import collections
import os
import socket
from typing import Any

import torch

from instep._torch.distributed import accelerator_count


def device_card(ask_device: bool) -> dict[str, Any]:
    """Describe what the other ranks need to know of this one. Asking the device starts its driver."""
    return {
        "host": socket.gethostname(),
        "local_rank": os.environ.get("LOCAL_RANK"),
        "current": torch.accelerator.current_device_index() if ask_device and accelerator_count() else 0,
    }


def choose_devices(cards: list[dict[str, Any]]) -> list[int]:
    """Choose each rank's index: its LOCAL_RANK, or else the script's choice, or else its place on its host.

    Device 0 is current also where nothing was chosen. So it is a choice only if a rank of that host is on another.
    """
    hosts_with_choices = {card["host"] for card in cards if card["current"] != 0}
    earlier_ranks: collections.Counter[str] = collections.Counter()
    indices = []
    for card in cards:
        if card["local_rank"] is not None:
            indices.append(int(card["local_rank"]))
        elif card["host"] in hosts_with_choices:
            indices.append(card["current"])
        else:
            indices.append(earlier_ranks[card["host"]])
        earlier_ranks[card["host"]] += 1
    return indices


def device_at(index: int) -> torch.device:
    """Give the accelerator of this index.

    Where ranks outnumber the devices, they take turns. Where there is none, this is the CPU.
    """
    accelerator, count = torch.accelerator.current_accelerator(), accelerator_count()
    if accelerator is None or count == 0:
        return torch.device("cpu")
    return torch.device(accelerator.type, index % count)


def name_for_nccl(device: torch.device) -> str:
    """NCCL refuses two ranks on one GPU, unless they pose as two hosts. Other devices get no name."""
    if device.type != "cuda":
        return ""
    return f"{torch.cuda.get_device_properties(device).uuid} {os.environ.get('NCCL_HOSTID')}"

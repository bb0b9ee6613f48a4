"""Private facts about process groups."""

from __future__ import annotations

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d


def default_group() -> dist.ProcessGroup:
    """Unlike `dist.group.WORLD`, this raises torch's own error when there is none."""
    return distributed_c10d._get_default_group()


def is_registered(group: dist.ProcessGroup) -> bool:
    """False once `destroy_process_group` has run; nothing public tells."""
    return group in distributed_c10d._world.pg_map


def _backend(group: dist.ProcessGroup, device_type: str) -> Any:
    if device_type not in {device.type for device in group._device_types}:
        return None
    backend = group._get_backend(torch.device(device_type))
    return getattr(backend, "wrapped_pg", backend)  # TORCH_DISTRIBUTED_DEBUG wraps it


def backend_name(group: dist.ProcessGroup, device_type: str) -> str | None:
    """Which library the user chose for tensors on this kind of device."""
    backend = _backend(group, device_type)
    return None if backend is None else str(backend.name())


def group_timeout(group: dist.ProcessGroup) -> float:
    """A group's timeout has a public setter and no public getter."""
    for device in group._device_types:
        options = getattr(_backend(group, device.type), "options", None)
        if options is not None:
            return float(options._timeout.total_seconds())
    return dist.default_pg_timeout.total_seconds()


def private_gloo(store: dist.Store, rank: int, size: int, timeout: timedelta, threads: int) -> Any:
    """`new_group` would need every rank of the world, and would shift the user's group names.

    Only the plain constructor reads GLOO_SOCKET_IFNAME, and only the other takes a number of threads.
    """
    options: Any = dist.ProcessGroupGloo(dist.HashStore(), 0, 1, timeout).options
    options._threads = threads * len(options._devices)
    return dist.ProcessGroupGloo(store, rank, size, options)


def private_nccl(store: dist.Store, rank: int, ranks: list[int], name: str, timeout: timedelta) -> Any:
    """As `private_gloo`. The names are for NCCL's own logs."""
    options: Any = dist.ProcessGroupNCCL.Options()
    options._timeout = timeout
    options.global_ranks_in_group = ranks
    options.group_name = name
    return dist.ProcessGroupNCCL(store, rank, len(ranks), options)


def allgather_options() -> Any:
    """The one class of options that `torch.distributed` does not export."""
    return torch._C._distributed_c10d.AllgatherOptions()

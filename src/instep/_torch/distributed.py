"""Reads and makes process groups and their backends, where torch has no public way to do so."""

from __future__ import annotations

import contextlib
import copy
import inspect
import sys
import weakref
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from instep._utils.errors import InstepError

# Set while a private backend is made. After an error, NCCL's watchdog and its monitor would end the process, perhaps
# while a handler saves. Or they would abort in silence, and let garbage through. instep's own watchdog does their job.
# NCCL's watchdog thread still runs. For each failed collective it sleeps four times the dump's timeout, and the
# backend's destructor waits for it.
QUIET_NCCL_WATCHDOG = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "1",
}
MODULES_WITH_INIT_PROCESS_GROUP = (dist, distributed_c10d)  # both export `init_process_group`


def receiving_methods() -> list[str]:
    """Return the names of the methods of `ProcessGroup` through which a rank receives other ranks' data."""
    verbs = ("all", "broadcast", "gather", "recv", "reduce", "scatter")
    return [name for name in vars(dist.ProcessGroup) if name.lstrip("_").startswith(verbs)]


def stop_prefixing_tracebacks() -> None:
    """Remove the `excepthook` that `init_process_group` has set. The next call would add a second rank prefix."""
    if getattr(sys.excepthook, "__name__", "") == "_distributed_excepthook":
        sys.excepthook = inspect.getclosurevars(sys.excepthook).nonlocals["old_hook"]


def default_group() -> dist.ProcessGroup:
    """Return the default group. Unlike `dist.group.WORLD`, this raises torch's own error when there is none."""
    return distributed_c10d._get_default_group()


def is_registered(group: dist.ProcessGroup) -> bool:
    """Say whether torch still knows the group, which it does until `destroy_process_group`."""
    return group in distributed_c10d._world.pg_map


def _backend(group: dist.ProcessGroup, device_type: str) -> Any:
    if device_type not in {device.type for device in group._device_types}:
        return None
    backend = group._get_backend(torch.device(device_type))
    return getattr(backend, "wrapped_pg", backend)  # TORCH_DISTRIBUTED_DEBUG wraps it


def default_backend(device_type: str) -> str:
    """Return the name of torch's default backend for this kind of device, or "gloo" if this build lacks that one."""
    name = dist.Backend.default_device_backend_map.get(device_type, "gloo")
    return name if dist.is_backend_available(name) else "gloo"


def accelerator_count() -> int:
    """Count the accelerators that ranks can train on together, which leaves out Apple's."""
    accelerator = torch.accelerator.current_accelerator()
    has_backend = accelerator is not None and accelerator.type != "mps"
    return torch.accelerator.device_count() if has_backend else 0


class UserBackend:
    """The backend that the user's group has for one kind of device. It does not keep that group alive."""

    def __init__(self, name: str, group: dist.ProcessGroup, device_type: str) -> None:
        self.name = name
        self._group, self._device_type = weakref.ref(group), device_type

    def _torch_backend(self) -> Any:
        group = self._group()
        return None if group is None else _backend(group, self._device_type)

    def backends_waiting_for(self, ranks: Iterable[int]) -> list[Any]:
        """Return this backend, and those of the script's other groups that contain one of these global ranks."""
        ranks_of = distributed_c10d._world.pg_group_ranks
        groups = {self._group(), *(group for group in list(ranks_of) if ranks_of[group].keys() & set(ranks))}
        backends = (_backend(group, self._device_type) for group in groups if group is not None)
        return [backend for backend in backends if backend is not None]

    def make_private(
        self, store: dist.Store, rank: int, ranks: list[int], label: str, seconds: float, device: torch.device
    ) -> Any:
        """Make a private backend of the same kind, among the global `ranks`.

        `new_group` would need every rank of the world, and would shift the names of the script's later groups.
        """
        # The backend's own timeout names nobody, so instep's must come first.
        timeout = timedelta(seconds=2 * seconds, minutes=10)
        user_options = getattr(self._torch_backend(), "options", None)
        if plugin := dist.Backend._plugins.get(self.name.upper()):
            if not plugin.extended_api:
                return plugin.creator_fn(store, rank, len(ranks), timeout)
            common: Any = torch._C._distributed_c10d._DistributedBackendOptions()
            common.store, common.group_rank, common.group_size, common.timeout = store, rank, len(ranks), timeout
            common.group_id, common.global_ranks_in_group = label, ranks
            if hasattr(common, "process_group"):  # NCCL's plugin takes this group's device, or else LOCAL_RANK's
                common.process_group = dist.ProcessGroup(store, rank, len(ranks))
                common.process_group.bound_device_id = device
            # A plugin writes into the options that it is given, so it never gets the user's own.
            options = None
            if self.name.startswith(("nccl", "xccl")) and user_options is not None:
                options = private_options(type(user_options)(), user_options, ranks, label, timeout)
            else:
                with contextlib.suppress(TypeError):  # options that C++ defines may have no copy
                    options = copy.copy(user_options)
            return plugin.creator_fn(common, options)
        if self.name == "ucc":
            return dist.ProcessGroupUCC(store, rank, len(ranks), timeout=timeout)
        if self.name not in ("nccl", "xccl"):
            raise InstepError(
                f"instep cannot make a private group of the {self.name!r} backend.\n"
                f"Start the process group with {default_backend(self._device_type)!r}."
            )
        kind = getattr(dist, f"ProcessGroup{self.name.upper()}")
        return kind(store, rank, len(ranks), private_options(kind.Options(), user_options, ranks, label, timeout))


def private_options(options: Any, user_options: Any, ranks: list[int], label: str, timeout: timedelta) -> Any:
    """Fill in the options of a private backend, with some of the user's settings, and return them.

    A full copy would include `split_from`, which waits for ranks outside the group. `ranks` and `label` are for logs.
    """
    for name in ("is_high_priority_stream", "config", "encryption_psk"):
        if hasattr(user_options, name):
            setattr(options, name, getattr(user_options, name))
    options._timeout, options.global_ranks_in_group, options.group_name = timeout, ranks, label
    return options


def backends_of(group: dist.ProcessGroup) -> dict[str, UserBackend]:
    """Return the group's backends by device type."""
    pairs = (entry.split(":") for entry in dist.get_backend_config(group).split(","))
    return {device_type: UserBackend(name, group, device_type) for device_type, name in pairs}


def group_timeout(group: dist.ProcessGroup) -> float:
    """Return the group's timeout in seconds. Torch has a public setter for it, but no getter."""
    for device in group._device_types:
        options: Any = getattr(_backend(group, device.type), "options", None)
        if hasattr(options, "_timeout"):
            return float(options._timeout.total_seconds())
    return dist.default_pg_timeout.total_seconds()


def private_gloo(
    store: dist.Store, rank: int, world_size: int, timeout: timedelta, devices: list[dict[str, str]], threads: int
) -> Any:
    """Make a Gloo group with `threads` threads for each of `devices`, which name an interface or a host's address.

    Only Gloo's private options take these settings.
    """
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(**device) for device in devices]
    options._timeout, options._threads = timeout, threads * len(devices)
    return gloo(store, rank, world_size, options)


def allgather_options() -> Any:
    """Make the one class of options that `torch.distributed` does not export."""
    return torch._C._distributed_c10d.AllgatherOptions()


def count_collectives(group: Any) -> int | None:
    """Return how many collectives this rank has launched on the group, or None if a backend does not count them."""
    try:
        return sum(group._get_backend(device)._get_sequence_number_for_group() for device in group._device_types)
    except RuntimeError:
        return None

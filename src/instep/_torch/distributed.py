"""Private facts about process groups."""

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

# For the making of a private backend. After an error, NCCL's watchdog and its monitor would end the process, perhaps
# while a handler saves. Or they would abort in silence, and let garbage through. instep's own watch does their job.
# The watchdog's thread still runs. For each failed collective it sleeps four times the dump's timeout, and the
# backend's destructor waits for it.
QUIET_WATCHDOG = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "1",
}
WHERE_GROUPS_START = (dist, distributed_c10d)


def methods_that_bring_values() -> list[str]:
    """Name the methods of a process group that the functions of `torch.distributed` call to get other ranks' data."""
    verbs = ("all", "broadcast", "gather", "recv", "reduce", "scatter")
    return [name for name in vars(dist.ProcessGroup) if name.lstrip("_").startswith(verbs)]


def stop_prefixing_tracebacks() -> None:
    """Take off the hook that `init_process_group` has set. The next call would put its rank before this one's."""
    if getattr(sys.excepthook, "__name__", "") == "_distributed_excepthook":
        sys.excepthook = inspect.getclosurevars(sys.excepthook).nonlocals["old_hook"]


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


def default_library(device_type: str) -> str:
    """Give the backend that torch would choose for this kind of device, where it was built with that."""
    name = dist.Backend.default_device_backend_map.get(device_type, "gloo")
    return name if dist.is_backend_available(name) else "gloo"


def accelerator_count() -> int:
    """Count the accelerators that ranks can train on together, which leaves out Apple's."""
    accelerator = torch.accelerator.current_accelerator()
    has_library = accelerator is not None and accelerator.type != "mps"
    return torch.accelerator.device_count() if has_library else 0


class Library:
    """The backend that the user's group has for one kind of device. It does not keep that group alive."""

    def __init__(self, name: str, group: dist.ProcessGroup, device_type: str) -> None:
        self.name = name
        self._group, self._device_type = weakref.ref(group), device_type

    def _users_backend(self) -> Any:
        group = self._group()
        return None if group is None else _backend(group, self._device_type)

    def backends_waiting_for(self, ranks: Iterable[int]) -> list[Any]:
        """Give the user's backend, and those of the script's other groups that hold one of these ranks."""
        members = distributed_c10d._world.pg_group_ranks
        groups = {self._group(), *(group for group in list(members) if members[group].keys() & set(ranks))}
        backends = (_backend(group, self._device_type) for group in groups if group is not None)
        return [backend for backend in backends if backend is not None]

    def make_private(
        self, store: dist.Store, rank: int, ranks: list[int], label: str, seconds: float, device: torch.device
    ) -> Any:
        """Another of its kind. `new_group` would need every rank of the world, and would shift the groups' names."""
        # The library's own timeout names nobody, so instep's must come first.
        timeout = timedelta(seconds=2 * seconds, minutes=10)
        users_options = getattr(self._users_backend(), "options", None)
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
            if self.name.startswith(("nccl", "xccl")) and users_options is not None:
                options = private_options(type(users_options)(), users_options, ranks, label, timeout)
            else:
                with contextlib.suppress(TypeError):  # options that C++ defines may have no copy
                    options = copy.copy(users_options)
            return plugin.creator_fn(common, options)
        if self.name == "ucc":
            return dist.ProcessGroupUCC(store, rank, len(ranks), timeout=timeout)
        if self.name not in ("nccl", "xccl"):
            raise InstepError(
                f"instep cannot make a private group of the {self.name!r} backend.\n"
                f"Start the process group with {default_library(self._device_type)!r}."
            )
        kind = getattr(dist, f"ProcessGroup{self.name.upper()}")
        return kind(store, rank, len(ranks), private_options(kind.Options(), users_options, ranks, label, timeout))


def private_options(options: Any, users: Any, ranks: list[int], label: str, timeout: timedelta) -> Any:
    """Fill in the options of a private backend.

    They are not a copy of the user's, whose `split_from` would wait for ranks outside the group. The names are for
    logs.
    """
    for name in ("is_high_priority_stream", "config", "encryption_psk"):
        if hasattr(users, name):
            setattr(options, name, getattr(users, name))
    options._timeout, options.global_ranks_in_group, options.group_name = timeout, ranks, label
    return options


def libraries_of(group: dist.ProcessGroup) -> dict[str, Library]:
    """Give the group's libraries, by the kind of device."""
    pairs = (entry.split(":") for entry in dist.get_backend_config(group).split(","))
    return {device_type: Library(name, group, device_type) for device_type, name in pairs}


def group_timeout(group: dist.ProcessGroup) -> float:
    """A group's timeout has a public setter and no public getter."""
    for device in group._device_types:
        options: Any = getattr(_backend(group, device.type), "options", None)
        if hasattr(options, "_timeout"):
            return float(options._timeout.total_seconds())
    return dist.default_pg_timeout.total_seconds()


def private_gloo(
    store: dist.Store, rank: int, size: int, timeout: timedelta, places: list[dict[str, str]], threads: int
) -> Any:
    """Make a Gloo group with `threads` for each place, which is an interface or a host's address.

    Only the private options take them.
    """
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(**place) for place in places]
    options._timeout, options._threads = timeout, threads * len(places)
    return gloo(store, rank, size, options)


def allgather_options() -> Any:
    """Make the one class of options that `torch.distributed` does not export."""
    return torch._C._distributed_c10d.AllgatherOptions()


def collectives_so_far(group: Any) -> int | None:
    """Count how many this rank has launched on the group's backends, or None if one of them does not count."""
    try:
        return sum(group._get_backend(device)._get_sequence_number_for_group() for device in group._device_types)
    except RuntimeError:
        return None

"""`init`, and the job that it returns."""

from __future__ import annotations

import os
from typing import Any

import torch
import torch.distributed as dist

from instep._api import group_of
from instep._base.errors import ArgumentError, MismatchError, rank_table
from instep._base.source import user_line
from instep._base.stopping import Stopping
from instep._job import generators
from instep._job.checks import whole_number
from instep._runtime import Kind, runtime
from instep._torch.autograd import untraced
from instep._torch.distributed import accelerator_count, libraries_of
from instep._torch.requirements import require_supported_torch


class Job:
    """This process's place among the ranks."""

    def __init__(self, rank: int, size: int, device: torch.device, stopping: Stopping) -> None:
        self.rank, self.size, self.device = rank, size, device
        self._stopping = stopping

    def __repr__(self) -> str:
        return f"Job(rank={self.rank}, size={self.size}, device={str(self.device)!r})"

    def print(self, *values: object, **options: Any) -> None:
        """On rank 0 only."""
        if self.rank == 0:
            print(*values, **{"flush": True, **options})

    def barrier(self) -> None:
        """Wait until all ranks have come here. Collective."""
        _any("job.barrier", False)

    def any(self, flag: object) -> bool:
        """Whether the flag is true on any rank. Collective."""
        return _any("job.any", bool(flag))

    def stop_requested(self) -> bool:
        """Whether any rank has had SIGTERM or Ctrl-C. Collective. The first call sets the signal handlers."""
        self._stopping.listen()
        return _any("job.stop_requested", self._stopping.is_requested)

    def seed_each_rank(self) -> None:
        """From now on each rank draws random numbers of its own, also in a plain DataLoader's workers."""
        generators.seed_from("rank", self.rank, int(torch.randint(2**62, (), device="cpu")))


@untraced
def _any(doing: str, flag: bool) -> bool:
    group = group_of(None, "cpu")
    runtime.parts.note_collective()
    with group.operation():
        return group.meet_at(Kind.JOB, doing, doing, flag)


def init(seed: int | None = None) -> Job:
    """Start the process group if there is none, pick this rank's device, and seed all ranks alike. Collective.

    Without a seed, the first call takes rank 0's `torch.initial_seed()`, and a later one seeds nothing.
    """
    if seed is not None and (seed := whole_number("seed", seed, least=0)) >= 2**64:
        raise ArgumentError(f"seed is {seed}.\nPass one below 2**64.")
    require_supported_torch()
    with runtime.between_backwards("init"):
        device = _own_device()
        runtime.start_default_group(device.type, gpu=_name_for_nccl(device))
        group = group_of(None, device.type)
        control = group.transport.control
        with group.operation():
            group.meet_at(Kind.JOB, "instep.init", "init")
            reports = control.gather_by_name([seed, user_line()])
            first_seed = control.announce(torch.initial_seed(), 0)
    if len({given for given, _ in reports.values()}) > 1:
        table = rank_table({rank: [f"seed={given}", line] for rank, (given, line) in reports.items()})
        raise MismatchError(
            f"the ranks give instep.init different seeds.\n{table}\n"
            "Pass the same on all. For a random stream of each rank's own, call job.seed_each_rank() afterwards."
        )
    stopping = runtime.run.stopping
    if seed is not None or stopping is None:
        seed = first_seed if seed is None else seed
        stopping = runtime.run.begin(seed)
        generators.start(seed)
    return Job(control.rank, control.size, device, stopping)


def _own_device() -> torch.device:
    accelerator, count = torch.accelerator.current_accelerator(), accelerator_count()
    world = dist.group.WORLD
    if accelerator is None or not count or (world is not None and accelerator.type not in libraries_of(world)):
        return torch.device("cpu")
    if "LOCAL_RANK" in os.environ:
        index = int(os.environ["LOCAL_RANK"])
    else:  # the script may have chosen one already
        index = torch.accelerator.current_device_index() or own_rank(None)[0]
    torch.accelerator.set_device_index(index % count)
    return torch.device(accelerator.type, index % count)


def _name_for_nccl(device: torch.device) -> str:
    """NCCL refuses two ranks on one GPU, unless they pose as two hosts."""
    if device.type != "cuda":
        return ""
    return f"{torch.cuda.get_device_properties(device).uuid} {os.environ.get('NCCL_HOSTID')}"


def own_rank(process_group: dist.ProcessGroup | None) -> tuple[int, int]:
    """And the number of ranks. It starts no group, so one rank alone may ask."""
    if dist.is_initialized():
        return dist.get_rank(process_group), dist.get_world_size(process_group)
    if {"RANK", "WORLD_SIZE"} <= os.environ.keys():
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return 0, 1

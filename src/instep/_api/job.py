"""`init`, and the job that it returns."""

from __future__ import annotations

import os
from typing import Any

import torch
import torch.distributed as dist

from instep._engine.collectives.checked import any_flag
from instep._engine.group import ReplicaGroup
from instep._engine.hooks.install import watch_steps
from instep._engine.runtime import group_of, runtime
from instep._protocol.sync_points import SyncReason
from instep._torch import rng
from instep._torch.autograd import disable_compile
from instep._torch.distributed import backends_of
from instep._torch.requirements import require_supported_torch
from instep._torch.stores import allow_a_group_of_one
from instep._transport.devices import choose_devices, device_at, device_info
from instep._utils.argument_checks import check_whole_number
from instep._utils.errors import ArgumentError, MismatchError, rank_table
from instep._utils.exit_status import override_exit_status
from instep._utils.launchers import can_be_restarted
from instep._utils.stop_signals import StopListener
from instep._utils.user_code import user_line


class Job:
    """This process's place in the job, and the calls that involve all ranks. `instep.init` returns it.

    Import the class for type annotations only, and do not construct it. Under `instep run --survive`, `rank` and `size`
    can change in mid-run, so read them when you need them.

    Attributes:
        rank (int): This process's number, from 0. Under plain `python` it is 0.
        size (int): The world size, which is the number of ranks. Under plain `python` it is 1.
        device (torch.device): This rank's accelerator, or else the CPU.

    Examples:
        ```python
        import instep
        import torch

        def describe(job: instep.Job) -> str:
            return f"rank {job.rank} of {job.size}"

        job = instep.init()
        model = torch.nn.Linear(4, 1).to(job.device)
        job.print(describe(job))  # prints: rank 0 of 2
        ```
    """

    def __init__(self, rank: int, size: int, device: torch.device, stopping: StopListener) -> None:
        self.rank, self.size, self.device = rank, size, device
        self._stopping = stopping
        runtime.fault_tolerance.keep_up_to_date(self)

    def __repr__(self) -> str:
        return f"Job(rank={self.rank}, size={self.size}, device={str(self.device)!r})"

    def print(self, *values: object, **options: Any) -> None:
        """Print on rank 0 only, and flush. It takes the arguments of Python's `print`. Not collective.

        Its arguments are evaluated on every rank, so one of them may be a collective call, such as `instep.stats()`.
        """
        if self.rank == 0:
            print(*values, **{"flush": True, **options})

    def barrier(self) -> None:
        """Wait until all ranks have come here. Collective.

        Unlike `torch.distributed.barrier`, it raises an error that names a rank that is dead or at another call.

        Examples:
            ```python
            import instep
            import torch

            job = instep.init()
            if job.rank == 0:
                torch.save(torch.arange(3), "data.pt")
            job.barrier()  # the others wait for the file
            job.print(torch.load("data.pt"))  # prints: tensor([0, 1, 2])
            ```
        """
        _any("job.barrier", False)

    def any(self, flag: object) -> bool:
        """Return whether the flag is true on any rank. Collective.

        Use it where one rank alone knows something, such as the time, and all must take the same branch.

        Examples:
            ```python
            import instep

            job = instep.init()
            is_out_of_time = job.rank == job.size - 1
            job.print(job.any(is_out_of_time))  # prints: True
            ```
        """
        return _any("job.any", bool(flag))

    def stop_requested(self) -> bool:
        """Return whether any rank has received SIGTERM, SIGUSR1 or Ctrl-C. Collective.

        The answer turns true on all ranks at the same call, so they can save together and leave. The first call
        installs the signal handlers. See [pre-emption](../how-to/preemption.md).

        Examples:
            ```python
            import instep

            job = instep.init()
            for step in range(3):
                if job.stop_requested():
                    instep.save("run.pt", step=step)
                    break
            job.print(step)  # prints: 2
            ```
        """
        self._stopping.listen()
        is_requested = self._stopping.is_known_to_all = _any("job.stop_requested", self._stopping.is_requested)
        if is_requested and not self._stopping.is_requested and can_be_restarted():
            # Another host is leaving. With a status of 0, this host's torchrun would take the job for finished.
            override_exit_status(os.EX_TEMPFAIL)
        return is_requested

    def seed_each_rank(self) -> None:
        """Seed the global generators differently on each rank. Not collective.

        With a plain DataLoader, call this once after building the model, or all ranks draw the same dropout and noise.
        It also reaches the loader's workers. The run then depends on the number of ranks. `instep.Batches` does not
        need it, since it seeds each part.

        Examples:
            ```python
            import instep
            import torch

            job = instep.init(seed=0)
            job.seed_each_rank()
            draws = instep.gather_objects([torch.rand(1).item()])
            job.print(len(set(draws)))  # prints: 2
            ```
        """
        rng.seed_from("rank", self.rank, int(torch.randint(2**62, (), device="cpu")))


@disable_compile
def _any(doing: str, flag: bool) -> bool:
    return runtime.fault_tolerance.repeat(doing, lambda: any_flag(group_of(None), flag, doing))


def init(seed: int | None = None) -> Job:
    """Start the job: make the process group, choose this rank's device, and seed all ranks alike. Collective.

    If there is no default process group yet, this starts one from [the launcher's environment
    variables](environment.md). Under plain `python` the job has one rank.

    The rank's accelerator becomes the current device. It is the one that `LOCAL_RANK` names. Without that variable, it
    is the one that the script has already chosen, or else the one at the rank's position on its host. Torch cannot tell
    a choice of device 0 from no choice, so device 0 counts as chosen only if another rank of the host has chosen
    another. Ranks that share a GPU communicate through Gloo, with a warning.

    Args:
        seed: The seed for the global generators of torch, numpy and `random`. Without one, the first call takes rank
            0's `torch.initial_seed()`, and a later call seeds nothing.

    Returns:
        The job, which has this process's `rank`, the world `size` and the `device`.

    Raises:
        MismatchError: The ranks have passed different seeds.

    Examples:
        ```python
        import instep
        import torch

        job = instep.init(seed=0)
        job.print(torch.randint(100, (3,)).tolist())  # prints: [44, 39, 33]
        ```
    """
    if seed is not None and (seed := check_whole_number("seed", seed, least=0)) >= 2**64:
        raise ArgumentError(f"seed is {seed}.\nPass one below 2**64.")
    require_supported_torch()
    with runtime.outside_backward("init"):
        watch_steps()
        group = group_of(None)
        if not dist.is_initialized():  # no launcher has started this process
            runtime.hook_once("a group of one", allow_a_group_of_one)
        control = group.control
        with group.collective_scope():
            group.barrier(SyncReason.JOB, "instep.init", "init")
            reports = control.gather_by_rank([seed, user_line()])
            rank0_seed = control.broadcast(torch.initial_seed(), 0)
            device = _select_device(group)
    if len({given for given, _ in reports.values()}) > 1:
        table = rank_table({rank: [f"seed={given}", line] for rank, (given, line) in reports.items()})
        raise MismatchError(
            f"the ranks give instep.init different seeds.\n{table}\n"
            "Pass the same on all. For a random stream of each rank's own, call job.seed_each_rank() afterwards."
        )
    stopping = runtime.run.stopping
    if seed is not None or stopping is None:
        seed = rank0_seed if seed is None else seed
        stopping = runtime.run.begin(seed)
        runtime.set_steps(0)
        runtime.state.in_bitwise_batch = False
        if control.world_size > 1:
            runtime.diagnostics.same_seed.start()
        rng.seed_all(seed)
    return Job(control.rank, control.world_size, device, stopping)


def _select_device(group: ReplicaGroup) -> torch.device:
    """Choose this rank's device and make it current. Collective. It is the CPU if the backend has no accelerator."""
    control, world = group.control, dist.group.WORLD
    backend_fits = world is None or device_at(0).type in backends_of(world)
    index = choose_devices(control.gather(device_info(ask_device=backend_fits)))[control.rank]
    device = device_at(index) if backend_fits else torch.device("cpu")
    if device.type != "cpu":
        torch.accelerator.set_device_index(device.index)
    return device

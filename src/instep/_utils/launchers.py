"""Reads the rank, the world size and rank 0's address from the environment that torchrun, MPI or SLURM has set."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import zlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from instep._utils.errors import ArgumentError

# Each launcher with its variables for the rank and the world size. One may run inside another, and then sees
# the other's variables too, so the innermost comes first.
_LAUNCHERS = {
    "torchrun": ("RANK", "WORLD_SIZE"),
    "mpirun": ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    "mpirun_rsh": ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    "mpiexec": ("PMI_RANK", "PMI_SIZE"),
}
_RANKS_WITHOUT_A_SIZE = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "SLURM_PROCID")
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # SLURM numbers a batch script and an interactive shell from here
_PORTS = range(20_000, 32_000)  # below those that Linux hands out by itself


class LaunchInfo(NamedTuple):
    """How this process was started."""

    launcher: str
    rank: int
    world_size: int


def current_launch() -> LaunchInfo | None:
    """Return which launcher started this process, and as which rank, or None if no launcher did."""
    for launcher, (rank, world_size) in _LAUNCHERS.items():
        if rank in os.environ and world_size in os.environ:
            return LaunchInfo(launcher, _int_variable(rank), _int_variable(world_size))
    if "SLURM_PROCID" in os.environ and (step_size := _step_size_variable()):
        return LaunchInfo("srun", _int_variable("SLURM_PROCID"), _int_variable(step_size))
    for rank in _RANKS_WITHOUT_A_SIZE:
        if rank in os.environ and _int_variable(rank) > 0:
            raise ArgumentError(
                f"{rank} is {os.environ[rank]}, so this process is one of several, but nothing says of how many.\n"
                "Set RANK and WORLD_SIZE in each process. To train alone, set RANK=0 and WORLD_SIZE=1."
            )
    return None


def _step_size_variable() -> str | None:
    """Name the variable that has the number of tasks in this SLURM job step, or return None outside a step.

    Only srun starts a step. A batch script has SLURM_NTASKS too, though it runs once.
    """
    if "SLURM_STEP_NUM_TASKS" in os.environ:
        return "SLURM_STEP_NUM_TASKS"
    is_in_step = _slurm_step_id() is not None or _int_variable("SLURM_PROCID") > 0
    return "SLURM_NTASKS" if is_in_step and "SLURM_NTASKS" in os.environ else None


def _slurm_step_id() -> int | None:
    """Return the id of this SLURM job step, if srun has started it."""
    step = os.environ.get("SLURM_STEP_ID") or os.environ.get("SLURM_STEPID") or ""
    return int(step) if step.isdigit() and int(step) < _FIRST_SPECIAL_STEP else None


def rank_and_world_size() -> tuple[int, int]:
    launch = current_launch()
    return (0, 1) if launch is None else (launch.rank, launch.world_size)


def can_be_restarted() -> bool:
    """Return whether torchrun runs this job on several hosts, and may start its ranks again."""
    return int(os.getenv("TORCHELASTIC_MAX_RESTARTS") or 0) > 0 and int(os.getenv("GROUP_WORLD_SIZE") or 1) > 1


def master_address(launch: LaunchInfo) -> tuple[str, int]:
    """Return the host and the port at which rank 0 listens for the others."""
    # Under mpirun, the SLURM step is that of Open MPI's helpers, which leaves out the first node.
    is_open_mpi = launch.launcher == "mpirun"
    is_step = launch.launcher == "srun" or os.environ.get("SLURM_STEP_NUM_TASKS") == str(launch.world_size)
    variables = ["SLURM_JOB_NODELIST", "SLURM_NODELIST"]
    if is_step and not is_open_mpi:
        variables.insert(0, "SLURM_STEP_NODELIST")
    nodes = next(filter(None, map(os.environ.get, variables)), "")
    host = os.environ.get("MASTER_ADDR") or _first_node(nodes)
    port = _int_variable("MASTER_PORT") if os.environ.get("MASTER_PORT") else _port_of_slurm_step(is_open_mpi)
    if not host or port is None:
        how = "mpirun -x MASTER_ADDR=node1 -x MASTER_PORT=29500" if launch.launcher == "mpirun" else "export"
        raise ArgumentError(
            f"this process is rank {launch.rank} of {launch.world_size}, but does not know where to find the others.\n"
            f"Set MASTER_ADDR to the host of rank 0, and MASTER_PORT to a free port there, with `{how}`. "
            "To let each process train alone, set RANK=0 and WORLD_SIZE=1."
        )
    return host, port


def _first_node(node_list: str) -> str:
    """Return the node in a SLURM node list that runs rank 0, or "" if the list is empty."""
    # The components of a heterogeneous job get their ranks one after another, but its node list is sorted as a whole.
    nodes, count = _expand_node_list(node_list), int(os.environ.get("SLURM_HET_SIZE") or 0)
    components = [set(_expand_node_list(os.environ.get(f"SLURM_JOB_NODELIST_HET_GROUP_{i}", ""))) for i in range(count)]
    return next((node for component in (*components, nodes) for node in nodes if node in component), "")


def _expand_node_list(node_list: str) -> list[str]:
    """Expand a SLURM node list such as `rack[3-4]-gpu[07,09-12],spare`."""
    nodes: list[str] = []
    for entry in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", node_list):
        pieces = re.split(r"\[(.*?)\]", entry)  # text and ranges of numbers alternate
        choices = [_expand_ranges(piece) if index % 2 else [piece] for index, piece in enumerate(pieces)]
        nodes += map("".join, itertools.product(*choices))
    return nodes


def _expand_ranges(ranges: str) -> list[str]:
    bounds = [each.split("-") for each in ranges.split(",")]
    return [str(number).zfill(len(ends[0])) for ends in bounds for number in range(int(ends[0]), int(ends[-1]) + 1)]


def _port_of_slurm_step(is_open_mpi: bool) -> int | None:
    """Derive a port from the SLURM job and step, so that two of them on one node do not use the same."""
    if "SLURM_JOB_ID" not in os.environ:
        return None
    run = zlib.crc32(os.fsencode(os.environ.get("PMIX_NAMESPACE", ""))) if is_open_mpi else _slurm_step_id() or 0
    return _PORTS[(_int_variable("SLURM_JOB_ID") * 101 + run) % len(_PORTS)]


def _int_variable(name: str) -> int:
    try:
        return int(os.environ[name])
    except ValueError:
        raise ArgumentError(f"{name} is {os.environ[name]!r}.\nSet it to a whole number.") from None


@contextlib.contextmanager
def temporary_environment(values: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables inside a block, for settings that torch takes only from the environment."""
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)

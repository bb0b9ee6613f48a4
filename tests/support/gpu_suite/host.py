"""Examines a GPU host. It asks in forked processes, since one that has used CUDA cannot fork ranks."""

import collections
import contextlib
import os
import platform
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
import torch.distributed as dist

from support import platforms, ranks

_MOST_WORKERS = 12
# An estimate for one test. It has up to five processes, each with a CUDA context and NCCL's buffers.
_BYTES_FOR_A_TEST = 6 << 30


class NoGpuError(Exception):
    pass


class Host(NamedTuple):
    rows: dict  # for the report
    workers: int


def examine():
    """Describe the host, or raise `NoGpuError`. If NCCL does not work, the tests will use Gloo."""
    (found,) = ranks.launch(_describe_gpus, 0, reference=True)
    if not isinstance(found, tuple):
        why = f"cannot use one: {getattr(found, 'text', found)}" if torch.cuda.device_count() else "finds none"
        raise NoGpuError(f"the GPU suite needs a CUDA GPU, and torch {torch.__version__} {why}")
    rows, gpus, free_bytes = found
    if refusal := _refusal_of_nccl():
        platforms.current.backend = "gloo"
        rows["Collectives"] = f"Gloo on CUDA tensors, since NCCL refused: {refusal}"
    else:
        where = "the ranks share one GPU, through sockets" if gpus == 1 else "a GPU for each rank, as far as they go"
        rows["Collectives"] = f"{platforms.current.backend}; {where}"
    os.environ["BACKEND_FOR_TESTS"] = platforms.current.backend
    return Host(rows, workers_for(usable_cores(), min(free_bytes, psutil.virtual_memory().available)))


def workers_for(cores, free_bytes):
    return max(1, min(_MOST_WORKERS, int(cores * 3 / 4), free_bytes // _BYTES_FOR_A_TEST))


def usable_cores():
    cores = len(os.sched_getaffinity(0))
    with contextlib.suppress(OSError, ValueError):  # a container may have a quota
        allowed, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return min(cores, int(allowed) / int(period))
    return cores


def _describe_gpus(_):
    count = torch.cuda.device_count()
    names = collections.Counter(map(torch.cuda.get_device_name, range(count)))
    nccl = ".".join(map(str, torch.cuda.nccl.version())) if dist.is_nccl_available() else "none"
    rows = {
        "Versions": f"Python {platform.python_version()}, torch {torch.__version__}, CUDA {torch.version.cuda}, "
        f"cuDNN {torch.backends.cudnn.version()}, NCCL {nccl}",
        "Devices": ", ".join(f"{count} x {name}" for name, count in names.items()),
    }
    return rows, count, torch.cuda.mem_get_info(0)[0]  # every test has processes on the first GPU


def _sum_of_ones(job):
    dist.all_reduce(ones := torch.ones(1))
    return ones.item()


def _refusal_of_nccl():
    try:
        results = ranks.launch(_sum_of_ones, limit=40)
    except AssertionError:
        return "it hung"
    failures = (result.text if isinstance(result, ranks.Raised) else str(result) for result in results if result != 2)
    return " ".join(next(failures, "").split())[-200:]

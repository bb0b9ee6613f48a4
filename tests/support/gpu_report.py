"""Prepares the GPU suite, keeps it to its time, and prints a table for a report."""

import collections
import os
import platform
import time

import pytest
import torch
import torch.distributed as dist

from support import platforms, ranks


def _describe_gpus(_):
    if not torch.cuda.is_available():
        return None
    names = collections.Counter(map(torch.cuda.get_device_name, range(torch.cuda.device_count())))
    nccl = ".".join(map(str, torch.cuda.nccl.version())) if dist.is_nccl_available() else "none"
    return {
        "Versions": f"Python {platform.python_version()}, torch {torch.__version__}, CUDA {torch.version.cuda}, "
        f"cuDNN {torch.backends.cudnn.version()}, NCCL {nccl}",
        "Devices": ", ".join(f"{count} x {name}" for name, count in names.items()),
    }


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


class GpuReport:
    """A test adds a row with `record_property`."""

    def __init__(self):
        self.rows, self.start = {}, time.monotonic()
        self.outcomes = collections.defaultdict(lambda: collections.defaultdict(list))

    def pytest_sessionstart(self):
        (found,) = ranks.launch(_describe_gpus, 0, reference=True)
        if not isinstance(found, dict):
            pytest.exit(f"the GPU suite needs a CUDA GPU, and torch {torch.__version__} finds none", returncode=2)
        self.rows = found
        shared = found["Devices"].startswith("1 x") and "," not in found["Devices"]
        where = "two ranks on one GPU, through sockets" if shared else "a GPU for each rank, as far as they go"
        if refusal := _refusal_of_nccl():
            os.environ["BACKEND_FOR_TESTS"] = platforms.current.backend = "gloo"
            self.rows["Collectives"] = f"Gloo on CUDA tensors, since NCCL refused: {refusal}"
        else:
            self.rows["Collectives"] = f"NCCL, {where}"

    def pytest_runtest_setup(self):
        if time.monotonic() > platforms.current.deadline - 15:
            pytest.skip("out of time")

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            folder = report.nodeid.split("/")[1]
            outcome = f"skipped ({report.longrepr[2].removeprefix('Skipped: ')})" if report.skipped else report.outcome
            self.outcomes[folder][outcome].append(report.nodeid.partition("::test_")[2])
            self.rows.update(report.user_properties)

    def pytest_terminal_summary(self, terminalreporter):
        rows = dict(self.rows)
        for folder, outcomes in self.outcomes.items():
            rows[f"tests/{folder}"] = ", ".join(f"{len(names)} {outcome}" for outcome, names in outcomes.items())
        if failed := [name for outcomes in self.outcomes.values() for name in outcomes.get("failed", ())]:
            rows["Failed"] = ", ".join(failed)
        rows["Time"] = f"{time.monotonic() - self.start:.0f} s"
        lines = ["| instep's GPU suite | |", "| --- | --- |", *(f"| {key} | {value} |" for key, value in rows.items())]
        terminalreporter.write_line("\n" + "\n".join(lines))

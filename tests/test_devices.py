"""Runs on_device.py on whatever GPUs there are. The CPU runs it too, which keeps the scenarios themselves right."""

import functools
import os
import sys

import pytest
import torch
from scripts import ROOT, finish, torchrun

SEES_GPUS = {"CUDA_VISIBLE_DEVICES": os.environ["GPUS_FOR_TESTS"]}


@functools.cache
def count_gpus():
    ask = [sys.executable, "-W", "ignore", "-c", "import torch; print(torch.cuda.device_count())"]
    return int(finish(ask, **SEES_GPUS).split()[-1]) if torch.version.cuda else 0


@pytest.mark.timeout(300)
@pytest.mark.parametrize(
    ("device", "backend", "ranks", "gpus"),
    [
        pytest.param("cpu", "gloo", 2, 0, marks=pytest.mark.slow),
        ("cuda", "gloo", 2, 1),
        ("cuda", "nccl", 1, 1),
        ("cuda", "nccl", 2, 2),
    ],
)
def test_training_on_a_device(device, backend, ranks, gpus, group_transport):
    if gpus and count_gpus() < gpus:
        pytest.skip(f"needs {gpus} GPU{'s' * (gpus > 1)}")
    command = [*torchrun(ranks), ROOT / "tests/on_device.py", device, backend]
    output = finish(command, limit=280, NCCL_SOCKET_IFNAME="lo", **SEES_GPUS if gpus else {})
    assert output.count(" passed") == ranks

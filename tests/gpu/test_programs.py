"""Whole programs on a GPU. Without one they run on the CPU, which keeps the programs themselves right."""

import contextlib
import importlib.util
import os
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from support import platforms, scripts
from support.ranks import launch

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]
PROGRAMS = Path(__file__).parent / "programs"
ONE_GPU_FOR_ALL = {"NCCL_IB_DISABLE": "1", "NCCL_MNNVL_ENABLE": "0", "HF_HUB_OFFLINE": "1"}


def assert_all_succeed(commands, folder):
    with contextlib.ExitStack() as stack:
        processes = [
            stack.enter_context(scripts.started(command, folder, NCCL_HOSTID=f"host-{host}", **ONE_GPU_FOR_ALL))
            for host, command in enumerate(commands)
        ]
        for process in processes:
            output, _ = process.communicate(timeout=140)
            assert process.returncode == 0, output


@pytest.mark.parametrize(("name", "needs"), [("trainer", "peft"), ("lightning", "lightning"), ("hooks", "torch")])
def test_a_framework_gets_the_weights_that_stock_gives(name, needs, tmp_path):
    if not importlib.util.find_spec(needs):  # importing it might start CUDA, after which this process cannot fork ranks
        pytest.skip(f"it needs {needs}")
    for launcher, file in [(scripts.TORCHRUN, "stock.pt"), ([*scripts.INSTEP, "run"], "instep.pt")]:
        hosts = [*launcher, "--nnodes=2", "--nproc-per-node=1", *scripts.on_loopback()]
        program = [PROGRAMS / "frameworks.py", name, file]
        assert_all_succeed([[*hosts, f"--node-rank={host}", *program] for host in range(2)], tmp_path)
    stock, ours = torch.load(tmp_path / "stock.pt"), torch.load(tmp_path / "instep.pt")
    assert stock["engine"].startswith("torch") and ours["engine"].startswith("instep")
    torch.testing.assert_close(ours["weights"], stock["weights"], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-9), ("float32", 1e-4)])
def test_a_noisy_run_is_the_same_on_any_number_of_ranks(dtype, tolerance, tmp_path):
    assert_all_succeed([[sys.executable, PROGRAMS / "same_run.py", dtype]], tmp_path)
    on_one, *others = torch.load(tmp_path / "weights.pt")
    torch.testing.assert_close(others, [on_one] * 2, rtol=0, atol=tolerance)


def test_the_library_lets_survivors_abort_and_form_a_new_group(record_property, monkeypatch):
    """Plain torch. Of three ranks, one dies inside an all-reduce."""
    monkeypatch.setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0")
    if platforms.current.backend == "gloo":
        pytest.skip("this asks NCCL")

    def scenario(job):
        everyone, x, weights = dist.new_group(), torch.ones(1 << 20), torch.full((1 << 20,), 7.0)
        survivors = dist.new_group([1, 2])  # NCCL connects it in its first collective
        dist.all_reduce(x, group=everyone)
        assert x[0].item() == 3
        time.sleep(1)
        if job.rank == 0:
            os._exit(0)
        dist.all_reduce(x, group=everyone)
        time.sleep(2)
        start = time.perf_counter()
        everyone.abort()
        dist.all_reduce(x.fill_(1), group=survivors)
        return x.min().item(), x.max().item(), bool((weights == 7).all()), time.perf_counter() - start

    results = launch(scenario, 3, absent=[0])[1:]
    assert [result[:3] for result in results] == [(2, 2, True)] * 2
    record_property("Seconds to abort and to form a new group", f"{results[0][3]:.2f}")


def test_the_benchmark_prints_its_table():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    command = [sys.executable, scripts.ROOT / "benchmarks/gpu.py", "policy", "--turns=1", f"--device={device}"]
    assert "| policy | 8 |" in scripts.finish(command)


@pytest.mark.devices("sim")
def test_the_benchmark_lists_what_the_time_limit_has_left_out():
    command = [sys.executable, scripts.ROOT / "benchmarks/gpu.py", "policy", "table", "--device=cpu", "--seconds=0.1"]
    assert "Did not run: policy (out of time), table (out of time)" in scripts.finish(command, status=3)

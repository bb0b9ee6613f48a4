"""Jobs that srun or mpirun start, without torchrun. The mpirun is real, and srun is its variables."""

import contextlib
import os
import shutil
import sys

import pytest
import torch

from support import scripts
from support.ranks import Job, alone, net

pytestmark = pytest.mark.devices("cpu")
needs_mpirun = pytest.mark.skipif(not shutil.which("mpirun"), reason="there is no mpirun")
SCRIPT = """
    import torch, instep
    from support.ranks import Job, net

    samples = list(instep.DistributedSampler(range(4), shuffle=False))  # before there is a group
    job = instep.init()
    torch.manual_seed(job.rank)
    model = Job(job.rank, job.size).train(instep.replicate(net()))
    torch.save({"samples": samples, "weights": model.state_dict()}, f"{job.rank}.pt")
"""
ALLOCATION = {"SLURM_NTASKS": "2", "SLURM_JOB_NODELIST": "127.0.0.[1-2]", "SLURM_JOB_ID": str(os.getpid())}


def assert_trained_together(folder, size):
    def reference(_):
        torch.set_default_dtype(torch.float32)
        return Job(None, size).train(net()).state_dict()

    expected = alone(reference)
    for rank in range(size):
        saved = torch.load(folder / f"{rank}.pt")
        assert saved["samples"] == list(range(rank, 4, size))
        torch.testing.assert_close(saved["weights"], expected)


def mpirun(*options):
    # Open MPI's own traffic stays on loopback too.
    on_loopback = ["--mca", "oob_tcp_if_include", "lo", "--mca", "btl", "self"]
    return ["mpirun", "--allow-run-as-root", "--oversubscribe", *on_loopback, "-n", 2, *options, sys.executable]


@needs_mpirun
def test_mpirun_starts_one_job(tmp_path):
    address = ["-x", "MASTER_ADDR=127.0.0.1", "-x", f"MASTER_PORT={scripts.reserve_port()}"]
    scripts.finish([*mpirun(*address), scripts.write(tmp_path, SCRIPT)], cwd=tmp_path)
    assert_trained_together(tmp_path, 2)


@needs_mpirun
@pytest.mark.slow
def test_mpirun_without_an_address_says_what_to_set(tmp_path):
    output = scripts.finish([*mpirun(), scripts.write(tmp_path, SCRIPT)], status=1, cwd=tmp_path)
    assert "-x MASTER_ADDR=" in output and not list(tmp_path.glob("*.pt"))


def test_the_tasks_of_srun_rendezvous_on_the_first_node(tmp_path):
    command = [sys.executable, scripts.write(tmp_path, SCRIPT)]
    step = {**ALLOCATION, "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2"}
    with contextlib.ExitStack() as stack:
        tasks = [stack.enter_context(scripts.started(command, tmp_path, SLURM_PROCID=rank, **step)) for rank in "01"]
        outputs = [scripts.without_name_warnings(task.communicate(timeout=100)[0]) for task in tasks]
        assert outputs == ["", ""] and [task.returncode for task in tasks] == [0, 0]
    assert_trained_together(tmp_path, 2)


@pytest.mark.slow
def test_plain_python_in_a_batch_script_is_one_rank(tmp_path):
    scripts.finish([sys.executable, scripts.write(tmp_path, SCRIPT)], cwd=tmp_path, SLURM_PROCID="0", **ALLOCATION)
    assert_trained_together(tmp_path, 1)

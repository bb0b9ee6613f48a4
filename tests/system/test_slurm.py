"""The manual's batch scripts, and other ways to start ranks, on a real SLURM."""

import shutil
import tempfile
from pathlib import Path

import pytest
import torch

from support import scripts, slurm
from support.page_blocks import blocks
from support.ranks import alone
from support.surviving import Training, assert_close

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400), pytest.mark.devices("cpu")]
SMALLER = ["--nodes=2", "--ntasks-per-node=1", "--gpus-per-node=1", "--cpus-per-task=2"]
TRAIN = """
    import os, time, torch, instep
    from pathlib import Path
    from support.surviving import Training, die

    class Stoppable(Training):
        def after_step(self):
            if "INSTEP_PREPARE" in os.environ and self.is_at(2, rank=0):
                die("rank 0")
            while self.step == 3 and Path("wait").exists():
                if self.job.stop_requested():
                    instep.save("run.pt", **self.state)
                    Path("wait").unlink(missing_ok=True)
                    raise SystemExit
                Path("waiting").touch()
                time.sleep(0.1)

    torch.set_default_dtype(torch.float64)
    run = Stoppable(steps=8, ranks=2)
    torch.save((run.run(), run.job.size), f"result-{os.getpid()}")
"""


@pytest.fixture(scope="module")
def cluster():
    if not slurm.available():
        pytest.skip("needs slurm-wlm, and network namespaces")
    with tempfile.TemporaryDirectory() as folder, slurm.Cluster(Path(folder)) as cluster:  # a socket's path is short
        yield cluster


def script_in(page):
    (script,) = (block for block in blocks(page, "sh") if block.startswith("#!/bin/bash"))
    return script


def assert_ended_like_one_process(folder, processes):
    expected, results = alone(lambda _: Training(steps=8).run()), list(folder.glob("result-*"))
    assert len(results) == processes, (folder / "log").read_text()
    for path in results:
        assert_close(torch.load(path), (expected, 2))


def test_the_manuals_job_saves_on_the_signal_and_is_requeued(cluster, tmp_path):
    scripts.write(tmp_path, TRAIN)
    (tmp_path / "wait").touch()
    job = cluster.submit(tmp_path, script_in("how-to/launching"), *SMALLER)
    scripts.eventually((tmp_path / "waiting").exists, 100)
    cluster.run("scancel", "--batch", "--signal=USR1", job)  # as --signal does before the time is up
    cluster.wait_for(job, tmp_path)
    assert "Restarts=1" in cluster.run("scontrol", "show", "job", job)
    assert torch.load(tmp_path / "run.pt")["schedule"]["last_epoch"] == 3
    assert_ended_like_one_process(tmp_path, 2)


def test_the_manuals_job_that_survives(cluster, tmp_path):
    scripts.write(tmp_path, TRAIN)
    log = cluster.wait_for(
        cluster.submit(tmp_path, script_in("how-to/surviving").replace("-n 8", "-n 1"), *SMALLER), tmp_path
    )
    assert "lost rank 0 of 2" in log and "no rank has survived" not in log, log
    assert_ended_like_one_process(tmp_path, 2)


@pytest.mark.skipif(not shutil.which("mpirun"), reason="there is no mpirun")
def test_a_jobs_second_mpirun(cluster, tmp_path):
    scripts.write(tmp_path, TRAIN)
    mpirun = "mpirun --allow-run-as-root --bind-to none -n 2 python train.py\n"
    cluster.wait_for(cluster.submit(tmp_path, f"#!/bin/bash\nset -e\n{mpirun * 2}", *SMALLER), tmp_path)
    assert_ended_like_one_process(tmp_path, 4)


@pytest.mark.parametrize("step", ["srun python train.py : python train.py", "srun --het-group=1 -n 2 python train.py"])
def test_a_heterogeneous_job(step, cluster, tmp_path):
    scripts.write(tmp_path, TRAIN)
    second = "-n 2" if "-n 2" in step else "-n 1"
    script = f"#!/bin/bash\n#SBATCH -n 1 -w node2\n#SBATCH hetjob\n#SBATCH {second} -w node1\n{step}\n"
    cluster.wait_for(cluster.submit(tmp_path, script), tmp_path)
    assert_ended_like_one_process(tmp_path, 2)

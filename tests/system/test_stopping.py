"""A job that is told to stop, or whose parent is killed, loses no checkpoint and leaves no process."""

import contextlib
import os
import signal
import sys

import psutil
import pytest
import torch

from support import scripts

pytestmark = pytest.mark.devices("cpu")
WITH_WORKERS = """
    import sys, time, torch, instep

    if __name__ == "__main__":
        job = instep.init()
        kind = instep.Batches if sys.argv[1] == "Batches" else torch.utils.data.DataLoader
        job.stop_requested()
        for number, batch in enumerate(kind(range(10**6), 2, num_workers=1, multiprocessing_context=sys.argv[2])):
            print("running", flush=True) if number == 1 else time.sleep(0.01)
            if job.stop_requested() and (stopped := globals().get("stopped", 0) + 1) == 100:
                instep.save("run.pt", number=number, wait=False)
                break
"""


def is_gone(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.parametrize(("loader", "number"), [("Batches", signal.SIGTERM), ("DataLoader", signal.SIGUSR1)])
@pytest.mark.slow
def test_forkserver_workers_outlive_a_signal_to_all(loader, number, tmp_path):
    with scripts.started(
        [sys.executable, scripts.write(tmp_path, WITH_WORKERS), loader, "forkserver"], tmp_path
    ) as job:
        scripts.read_until(job, "running")
        family = psutil.Process(job.pid).children(recursive=True)
        for process in [*(each for each in family if "resource_tracker" not in str(each.cmdline())), job]:
            process.send_signal(number)
        assert job.wait(60) == 0, job.stdout.read()
    assert torch.load(tmp_path / "run.pt")["number"] >= 100


LAUNCHING = """
    import time, instep
    instep.launch(lambda: print("running", flush=True) or time.sleep(100), 2)
"""


@pytest.mark.parametrize("source", [WITH_WORKERS, LAUNCHING], ids=["workers", "ranks"])
@pytest.mark.slow
def test_nothing_outlives_a_parent_that_is_killed(source, tmp_path):
    with scripts.started([sys.executable, scripts.write(tmp_path, source), "Batches", "forkserver"], tmp_path) as job:
        scripts.read_until(job, "running")
        family = psutil.Process(job.pid).children(recursive=True)
        job.kill()
        try:
            scripts.eventually(lambda: all(map(is_gone, family)))
        finally:
            for process in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()


@pytest.mark.slow
def test_a_save_that_fails_behind_the_programs_end_fails_every_rank(tmp_path):
    script = scripts.write(tmp_path, "import instep; instep.save('train.py/run.pt', step=1, wait=False)")
    job = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(scripts.reserve_port())}
    with contextlib.ExitStack() as stack:
        ranks = [stack.enter_context(scripts.started([sys.executable, script], tmp_path, RANK=r, **job)) for r in "01"]
        for rank in ranks:
            assert "rank 0 could not save" in rank.communicate(timeout=60)[0] and rank.returncode == 1


@pytest.mark.timeout(200)
@pytest.mark.slow
def test_the_other_host_goes_on_after_sigterm_to_one(tmp_path):
    source = """
        import time, instep
        job = instep.init()
        step = instep.load("run.pt", missing_ok=True, step=0)["step"]
        while job.size > 1 or not step:
            if job.stop_requested():
                instep.save("run.pt", step=7)
                raise SystemExit
            print("running on", job.size, flush=True)
            time.sleep(0.2)
        print("went on from", step)
    """
    port = scripts.reserve_port()
    rendezvous = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--local-addr=127.0.0.1"]
    command = [*scripts.TORCHRUN, "--nnodes=1:2", "--max-restarts=3", *rendezvous]
    variables = {**os.environ, "PYTHONPATH": scripts.IMPORT_PATH, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}

    def host(options):
        return scripts.started(
            [*command, f"--rdzv-conf={options}", scripts.write(tmp_path, source)], tmp_path, **variables
        )

    with host("is_host=1,last_call_timeout=3") as stays, host("is_host=0,last_call_timeout=3") as leaves:
        scripts.read_until(leaves, "running on 2")
        leaves.terminate()
        assert "went on from 7" in scripts.read_until(stays, "went on")

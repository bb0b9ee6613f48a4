"""`instep run --survive` itself: the manual's script, its exit status, and hosts that leave and come."""

import contextlib
import signal
import sys
import time

import namespaces
import psutil
import pytest
import torch

from support import scripts
from support.manual import PROGRAMS
from support.page_blocks import blocks, patched, replaced
from support.ranks import alone
from support.surviving import Training, assert_close

SURVIVE = [*scripts.INSTEP, "run", "--survive"]
# It trains until the test makes the file "enough", and shows its number of ranks by files.
ENDLESS = """
    import os, time, torch
    from pathlib import Path
    from support.surviving import Training

    class Endless(Training):
        def after_step(self):
            time.sleep(0.02)
            if self.job.rank == 0:
                Path(f"size-{self.job.size}").touch()
                Path("step").write_text(str(self.step))
            if self.job.any(Path("enough").exists()):
                self.steps = self.step
            if self.job.stop_requested():
                self.save()
                raise SystemExit

        def wait_for_joining_ranks(self):
            pass

    torch.set_default_dtype(torch.float64)
    run = Endless(steps=10**6)
    torch.save(run.run(), f"result-{os.getpid()}")
"""


def reach_size(folder, size):
    (folder / f"size-{size}").unlink(missing_ok=True)
    scripts.eventually((folder / f"size-{size}").exists, 100)


def assert_all_end_like_one_process(folder, hosts, ranks):
    (folder / "enough").touch()
    logs = [host.communicate(timeout=60)[0] for host in hosts]
    assert [host.returncode for host in hosts] == [0] * len(hosts), logs
    assert "no rank has survived" not in "".join(logs)
    scripts.assert_no_ignored_errors("".join(logs))
    results = [torch.load(path) for path in folder.glob("result-*")]
    expected = alone(lambda _: Training(steps=results[0]["schedule"]["last_epoch"]).run())
    assert len(results) == ranks
    for result in results:
        assert_close(result, expected)
    return logs


IN_FLOAT64 = "import torch\ntorch.set_default_dtype(torch.float64)\n"
KILL_AT_THE_FIRST_STEP = """
import os, signal
from torch.optim.optimizer import register_optimizer_step_pre_hook
if os.environ["RANK"] == os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    register_optimizer_step_pre_hook(lambda *_: os.kill(os.getpid(), signal.SIGKILL))
"""


@pytest.mark.parametrize("when", ["as the page does", pytest.param("at the first step", marks=pytest.mark.slow)])
def test_the_manuals_job_loses_rank_0(when, tmp_path, monkeypatch):
    (job,), (kill,) = blocks("how-to/surviving", "python"), blocks("how-to/surviving", "diff")
    job = replaced(job, "shuffle=True", "shuffle=True, num_workers=2")
    dying = patched(job, kill) if when == "as the page does" else KILL_AT_THE_FIRST_STEP + job
    log = scripts.finish(
        [*SURVIVE, "-n", 2, "--virtual-local-rank", scripts.write(tmp_path, IN_FLOAT64 + dying)],
        cwd=tmp_path,
        CUDA_VISIBLE_DEVICES="0,1",
    )
    assert "instep: lost rank 0 of 2, and went on with 1 after" in log and log.count("starts again") == 1
    (tmp_path / "alone").mkdir()
    monkeypatch.chdir(tmp_path / "alone")
    alone(lambda _: exec(job, {}))
    assert_close(*(torch.load(folder / "run.pt")["model"] for folder in (tmp_path, tmp_path / "alone")))


KILL = """
import os, signal, time
from torch.optim.optimizer import register_optimizer_step_pre_hook
steps = []
def die_once(*_):
    steps.append(time.sleep(0.05))
    if len(steps) == 7 and os.environ.get("RANK") == os.environ.get("TORCHELASTIC_RESTART_COUNT") == "0":
        os.kill(os.getpid(), signal.SIGKILL)
register_optimizer_step_pre_hook(die_once)
"""


@pytest.mark.slow
@pytest.mark.parametrize("program", ["recipe", "example"])
def test_the_checkpoint_recipe_and_the_pretraining_example_survive(program, tmp_path):
    source = PROGRAMS["how-to/checkpoints#keep-the-last-few-checkpoints-and-save-asynchronously"].code
    arguments, result = [], "checkpoints/epoch-00005.pt"
    if program == "example":
        source = (scripts.ROOT / "examples/pretrain.py").read_text()
        arguments, result = ["--steps", 25], "pretrain.pt"
    script = scripts.write(tmp_path, KILL + IN_FLOAT64 + source)
    log = scripts.finish([*SURVIVE, "-n", 2, script, *arguments], cwd=tmp_path)
    assert "lost rank 0 of 2" in log and "added 1 joining rank" in log and "no rank has survived" not in log, log
    (tmp_path / "alone").mkdir()
    scripts.finish([sys.executable, script, *arguments], cwd=tmp_path / "alone")
    ours, theirs = (torch.load(folder / result)["model"] for folder in (tmp_path, tmp_path / "alone"))
    torch.testing.assert_close(ours, theirs, rtol=1e-6, atol=1e-6)


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_a_host_that_runs_something_else_is_refused(tmp_path):
    rendezvous = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{scripts.reserve_port()}", "--nnodes=1:3", "-n", 1]
    script, other = scripts.write(tmp_path, ENDLESS), scripts.write(tmp_path, ENDLESS + "    pass", "other.py")
    with scripts.started([*SURVIVE, *rendezvous, script, "--data=a"], tmp_path) as host:
        reach_size(tmp_path, 1)
        for what, command in {
            "script": [other, "--data=a"],
            "arguments": [script, "--data=b"],
            "--rdzv-id": ["--rdzv-id=second", script, "--data=a"],
        }.items():
            log = scripts.finish([*SURVIVE, *rendezvous, *command], status=2, cwd=tmp_path)
            assert f"differs from this one in its {what}, so" in log
        assert_all_end_like_one_process(tmp_path, [host], ranks=1)


@pytest.mark.slow
def test_a_job_whose_ranks_have_no_restart_left_fails(tmp_path):
    script = scripts.write(tmp_path, "import sys; print(sys.argv[1:], __name__); raise SystemExit(3)")
    log = scripts.finish([*SURVIVE, "-n", 1, "--max-restarts", 1, "-m", script.stem, "-x"], status=1, cwd=tmp_path)
    assert log.count("['-x'] __main__") == 2 and "ended with status 3, and has no restart left" in log


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_a_host_that_is_cut_off_is_dropped_and_comes_back(tmp_path):
    if not namespaces.available():
        pytest.skip("cannot make network namespaces here")
    options = ["-n", 1, "--nnodes=2", f"--master-addr={namespaces.ADDRESSES[0]}", "--lease=3", "--max-restarts=3"]
    script = scripts.write(tmp_path, ENDLESS)
    with namespaces.Hosts() as network, contextlib.ExitStack() as stack:
        commands = [[*network.inside(host, ()), *SURVIVE, *options, f"--node-rank={host}", script] for host in range(2)]
        hosts = [stack.enter_context(scripts.started(command, tmp_path)) for command in commands]
        reach_size(tmp_path, 2)
        network.cut()
        reach_size(tmp_path, 1)
        time.sleep(2)
        network.mend()
        reach_size(tmp_path, 2)
        first, second = assert_all_end_like_one_process(tmp_path, hosts, ranks=2)
    assert "lost rank 1 of 2" in first and "has not heard from the job's store" in second


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_a_host_is_started_later_and_another_is_killed(tmp_path):
    rendezvous = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{scripts.reserve_port()}", "--nnodes=1:3"]
    with contextlib.ExitStack() as stack:
        hosts = []
        for ranks, size in ((1, 1), (2, 3), (1, 4)):
            command = [*SURVIVE, *rendezvous, "-n", ranks, scripts.write(tmp_path, ENDLESS)]
            hosts.append(stack.enter_context(scripts.started(command, tmp_path)))
            reach_size(tmp_path, size)
        launcher = psutil.Process(hosts.pop(1).pid)
        for process in [launcher, *launcher.children(recursive=True)]:
            process.kill()
        reach_size(tmp_path, 2)
        assert_all_end_like_one_process(tmp_path, hosts, ranks=2)


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_a_killed_supervisor_restarts_its_host_and_a_signal_lets_the_ranks_save(tmp_path):
    with scripts.started([*SURVIVE, "-n", 2, "--max-restarts=2", scripts.write(tmp_path, ENDLESS)], tmp_path) as host:
        reach_size(tmp_path, 2)
        supervisors = psutil.Process(host.pid).children()
        supervisors[0].kill()
        psutil.wait_procs(supervisors, 40)
        saved = torch.load(tmp_path / "run.pt")["schedule"]["last_epoch"]
        reach_size(tmp_path, 2)
        host.send_signal(signal.SIGTERM)
        host.communicate(timeout=25)
    checkpoint = torch.load(tmp_path / "run.pt")
    steps = checkpoint["schedule"]["last_epoch"]
    assert steps > saved
    assert_close(checkpoint["model"], alone(lambda _: Training(steps=steps).run())["model"])


@pytest.mark.slow
def test_sigterm_with_a_frozen_rank_saves_before_torchrun_kills(tmp_path):
    with scripts.started([*SURVIVE, "-n", "2", scripts.write(tmp_path, ENDLESS)], cwd=tmp_path) as job:
        for _ in range(2):  # a whole step has passed, so the ranks listen for signals
            reach_size(tmp_path, 2)
        (rank,) = psutil.Process(job.pid).children()[0].children()
        rank.suspend()
        job.terminate()
        output, _ = job.communicate(timeout=25)
    assert (tmp_path / "run.pt").exists(), output

"""A job that loses and gains hosts, or is pre-empted, ends with the uninterrupted run's weights."""

import contextlib
import random
import signal
import time

import psutil
import pytest
import torch
import torch.distributed as dist

from support import scripts
from support.job import train
from support.ranks import alone

LAUNCHERS = [["env", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1", *scripts.TORCHRUN], [*scripts.INSTEP, "run", "-n", 1]]
# The test lets the job go on by making files, and learns of it by the files that rank 0 makes.
ELASTIC = """
    import os, sys, time, torch, instep
    from pathlib import Path
    from support.job import train

    def wait_for_leave(epoch, index):
        while job.any(not Path(f"leave-{epoch}").exists()):
            if job.rank == 0:
                Path(f"waits-{epoch}-{job.size}").write_text(os.environ["AGENT"])
            time.sleep(0.05)

    torch.set_default_dtype(torch.float64)
    job = instep.init()
    train("run.pt", int(sys.argv[1]), wait_for_leave)
"""


class Cluster(contextlib.ExitStack):
    """The test hosts the rendezvous, as a machine that is never lost would."""

    def __init__(self, folder, epochs):
        super().__init__()
        self.folder, self.epochs, self.agents, self.made = folder, epochs, {}, 0
        self.store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        self.script = scripts.write(folder, ELASTIC)

    def add(self):
        name, self.made = str(self.made), self.made + 1
        launcher = LAUNCHERS[self.made % 2]
        command = [*launcher, "--nnodes=1:3", "--max-restarts=99", "--local-addr=127.0.0.1", "--rdzv-id=job"]
        command += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{self.store.port}"]
        command += ["--rdzv-conf=is_host=false,last_call_timeout=1,keep_alive_interval=1,keep_alive_max_attempt=4"]
        log = self.enter_context((self.folder / f"agent-{name}.log").open("w"))
        started = scripts.started([*command, self.script, self.epochs], self.folder, log, AGENT=name)
        self.agents[name] = self.enter_context(started)

    def kill(self, name):
        agent = psutil.Process(self.agents.pop(name).pid)
        for process in [agent, *agent.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

    def let_train(self, epochs):
        for epoch in range(epochs):
            (self.folder / f"leave-{epoch}").touch()

    def reach(self, epoch):
        """Let all present agents train up to a point, and return the one that has rank 0."""
        self.let_train(epoch)
        sign, agents = self.folder / f"waits-{epoch}-{len(self.agents)}", []
        scripts.eventually(lambda: agents.append(sign.exists() and sign.read_text()) or agents[-1] in self.agents, 100)
        return agents[-1]

    def assert_ends_like_one_process(self):
        self.let_train(self.epochs)
        assert [agent.wait(100) for agent in self.agents.values()] == [0] * len(self.agents)
        expected = alone(lambda job: train(epochs=self.epochs))
        torch.testing.assert_close(dict(torch.load(self.folder / "run.pt")["model"]), expected, rtol=1e-9, atol=1e-9)


@pytest.mark.timeout(240)
@pytest.mark.slow
def test_an_agent_is_killed_and_another_is_added(tmp_path):
    with Cluster(tmp_path, epochs=4) as cluster:
        cluster.add(), cluster.add()
        cluster.kill(cluster.reach(1))
        cluster.reach(2)
        cluster.add()
        cluster.reach(3)
        cluster.assert_ends_like_one_process()


@pytest.mark.slow
@pytest.mark.timeout(1500)
def test_twenty_random_kills(tmp_path):
    draw = random.Random(0)
    with Cluster(tmp_path, epochs=61) as cluster:
        for kill in range(20):
            while len(cluster.agents) < draw.choice([2, 2, 3]):
                cluster.add()
            first = cluster.reach(3 * kill)
            cluster.let_train(3 * kill + 3)
            time.sleep(draw.uniform(0.05, 0.25))  # to land in a part, a step or a save
            cluster.kill(first if kill % 3 == 0 else draw.choice(sorted(cluster.agents)))
        cluster.reach(60)
        cluster.assert_ends_like_one_process()


@pytest.mark.parametrize("number", [signal.SIGTERM, pytest.param(signal.SIGINT, marks=pytest.mark.slow)])
def test_a_signal_to_torchrun_lets_ranks_with_workers_save_and_leave(number, tmp_path):
    source = """
        import time, torch, instep
        from support.job import train

        def stops(epoch, index):
            job.stop_requested()
            job.print("training")
            while not job.stop_requested():
                time.sleep(0.05)
            return epoch == 1  # the workers must outlive the signal

        torch.set_default_dtype(torch.float64)
        job = instep.init()
        train("run.pt", after_step=stops, num_workers=2, prefetch_factor=1)
        job.print("left in order")
    """
    with scripts.started([*scripts.torchrun(), scripts.write(tmp_path, source)], tmp_path) as process:
        scripts.read_until(process, "training")
        process.send_signal(number)
        output, _ = process.communicate(timeout=25)  # torchrun kills after 30
    assert "left in order" in output and torch.load(tmp_path / "run.pt")["batches"]["epoch"] == 1
    resumed, expected = (alone(lambda job: train(path)) for path in (tmp_path / "run.pt", None))
    torch.testing.assert_close(resumed, expected, rtol=1e-9, atol=1e-9)

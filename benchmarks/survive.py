"""What `instep run --survive` costs a step, and how long a job stands still when a rank is killed."""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

RUN = [sys.executable, "-m", "instep", "run", "--standalone", "--local-addr=127.0.0.1", "--max-restarts=99"]


def train(name, folder):
    """Train for ever. Each rank logs each step: its process id, the world size, and when the step began and ended."""
    import torch
    from workloads import WORKLOADS

    import instep

    job, workload = instep.init(seed=0), WORKLOADS[name](torch.randn)
    model = instep.replicate(workload.models[0])
    optimizer = torch.optim.SGD(model.parameters(), 1e-6)
    rows = workload.batch.repeat(200, *[1] * (workload.batch.dim() - 1))
    batches = instep.Batches(rows, 2 * len(workload.batch))
    state = {"model": model, "optimizer": optimizer, "batches": batches}
    instep.load(f"{folder}/run.pt", missing_ok=True, **state)
    with open(f"{folder}/steps", "a", buffering=1) as log:
        while True:
            start = time.time()
            for batch in batches:
                optimizer.zero_grad()
                batch.backward(lambda x: model(x).square().mean())
                optimizer.step()
                print(os.getpid(), job.size, start, start := time.time(), file=log)
            instep.save(f"{folder}/run.pt", **state)


class Job(contextlib.ExitStack):
    """A job that runs `train` under `instep run`, and is killed on exit."""

    def __init__(self, name, ranks, survives):
        super().__init__()
        folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self._log, self._ranks = folder / "steps", ranks
        self._log.touch()
        command = [*RUN, f"-n={ranks}", *["--survive"] * survives, __file__, "--rank-of", name, folder]
        self._launcher = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        self.callback(self.for_each_process, psutil.Process.kill)

    def for_each_process(self, call):
        for process in [self._launcher, *self._launcher.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                call(process)

    def steps_since(self, moment):
        lines = [list(map(float, line.split())) for line in self._log.read_text().split("\n")[:-1]]
        return [line for line in lines if line[2] > moment]

    def wait_for_all_ranks(self):
        """Wait for a step that all ranks make, and return the id of one of their processes."""
        moment = time.time()
        while not (pids := [process for process, size, *_ in self.steps_since(moment) if size == self._ranks]):
            assert time.time() < moment + 120, "the job makes no steps"
            time.sleep(0.25)
        return int(pids[-1])

    def seconds_after_a_kill(self):
        """Kill a rank, and return the time until the end of the first step that it cannot have worked on."""
        victim = psutil.Process(self.wait_for_all_ranks())
        before = {line[0] for line in self.steps_since(0)}
        victim.kill()
        moment = time.time()
        time.sleep(2)
        self.wait_for_all_ranks()
        later = [line for line in self.steps_since(0) if line[3] > moment]
        return min(end for process, size, _, end in later if size < self._ranks or process not in before) - moment

    def seconds_of_a_step(self):
        self.for_each_process(psutil.Process.resume)
        moment = time.time() + 0.05
        while len(steps := self.steps_since(moment)) < 3 * self._ranks:
            time.sleep(0.7)
        self.for_each_process(psutil.Process.suspend)
        return statistics.median(end - start for *_, start, end in steps)


def cost_of_a_step(name, turns):
    """Time a job with and one without --survive in turns. The idle one is frozen, with its supervisors and store."""
    with contextlib.ExitStack() as stack:
        jobs = [stack.enter_context(Job(name, 2, survives)) for survives in (False, True)]
        for job in jobs:
            job.wait_for_all_ranks()
            job.for_each_process(psutil.Process.suspend)
        pairs = [[job.seconds_of_a_step() for job in jobs] for _ in range(turns)]
    plain = statistics.median(without for without, _ in pairs)
    overhead = statistics.median(with_survive / without for without, with_survive in pairs) - 1
    return f"{plain * 1e3:.0f} ms | {overhead:+.1%}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["mlp", "convnet", "transformer", "tiny"])
    parser.add_argument("--turns", type=int, default=15)
    parser.add_argument("--kills", type=int, default=5)
    parser.add_argument("--rank-of", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.rank_of:
        return train(*args.rank_of)
    for survives in (True, False) if args.kills else ():
        with Job("mlp", 3, survives) as job:
            seconds = sorted(job.seconds_after_a_kill() for _ in range(args.kills))
        title = "--survive" if survives else "A restart by torchrun"
        print(f"| {title} | {statistics.median(seconds):.2f} s | {seconds[-1]:.2f} s |", flush=True)
    for name in args.workloads:
        print(f"| {name} | {cost_of_a_step(name, args.turns)} |", flush=True)
    return None


if __name__ == "__main__":
    main()

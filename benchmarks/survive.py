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
    """Each rank writes a line for each step: its process, the number of ranks, and when the step began and ended."""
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
    def __init__(self, name, ranks, survives):
        super().__init__()
        folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self._log, self._ranks = folder / "steps", ranks
        self._log.touch()
        command = [*RUN, f"-n={ranks}", *["--survive"] * survives, __file__, "--rank-of", name, folder]
        self._launcher = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        self.callback(self.tell_all, psutil.Process.kill)

    def tell_all(self, call):
        for process in [self._launcher, *self._launcher.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                call(process)

    def steps_since(self, moment):
        lines = [list(map(float, line.split())) for line in self._log.read_text().split("\n")[:-1]]
        return [line for line in lines if line[2] > moment]

    def wait_until_whole(self):
        """Give a process that has just made a step with all ranks."""
        moment = time.time()
        while not (whole := [process for process, size, *_ in self.steps_since(moment) if size == self._ranks]):
            assert time.time() < moment + 120, "the job makes no steps"
            time.sleep(0.25)
        return int(whole[-1])

    def seconds_after_a_kill(self):
        """Give the time until the end of a step that the victim cannot have had a share in."""
        victim = psutil.Process(self.wait_until_whole())
        before = {line[0] for line in self.steps_since(0)}
        victim.kill()
        moment = time.time()
        time.sleep(2)
        self.wait_until_whole()
        later = [line for line in self.steps_since(0) if line[3] > moment]
        return min(end for process, size, _, end in later if size < self._ranks or process not in before) - moment

    def seconds_of_a_step(self):
        self.tell_all(psutil.Process.resume)
        moment = time.time() + 0.05
        while len(steps := self.steps_since(moment)) < 3 * self._ranks:
            time.sleep(0.7)
        self.tell_all(psutil.Process.suspend)
        return statistics.median(end - start for *_, start, end in steps)


def cost_of_a_step(name, turns):
    """The two jobs take turns. The other is frozen meanwhile, with its supervisors and its store."""
    with contextlib.ExitStack() as stack:
        jobs = [stack.enter_context(Job(name, 2, survives)) for survives in (False, True)]
        for job in jobs:
            job.wait_until_whole()
            job.tell_all(psutil.Process.suspend)
        pairs = [[job.seconds_of_a_step() for job in jobs] for _ in range(turns)]
    plain = statistics.median(without for without, _ in pairs)
    return f"{plain * 1e3:.0f} ms | {statistics.median(with_it / without for without, with_it in pairs) - 1:+.1%}"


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

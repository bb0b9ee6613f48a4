"""Times a step of stock DDP with and without `instep check` watching it, and a whole check of a small script."""

import json
import os
import statistics
import subprocess
import sys
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from workloads import WORKLOADS, Workload, stack

NAMES = ("mlp", "convnet", "tiny")
STEPS, REPEATS = 15, 5
PLAIN = ("torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2")
CHECKED = ("instep", "check", "--cpu")


def train(workload, steps):
    """Return the median time of a step."""
    models = [DistributedDataParallel(model) for model in workload.models]
    optimizers, times = [[torch.optim.SGD(model.parameters(), lr=1e-4)] for model in models], []
    for _ in range(steps):
        start = time.perf_counter()
        workload.step(models, optimizers)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def run_rank(target):
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    if target == "small":
        train(Workload("small", [stack(3, 64)], torch.randn(32, 64)), 1000)
        return
    workloads = (WORKLOADS[name](torch.randn) for name in NAMES)
    times = {workload.title: train(workload, STEPS) for workload in workloads}
    if dist.get_rank() == 0:
        print(json.dumps(times))
    dist.destroy_process_group()


def launch(launcher, target):
    start, environment = time.perf_counter(), {**os.environ, "OMP_NUM_THREADS": "1"}
    output = subprocess.check_output([sys.executable, "-m", *launcher, __file__, target], env=environment, text=True)
    return time.perf_counter() - start, output


def main():
    runs = {PLAIN: [], CHECKED: []}
    for launcher in [PLAIN, CHECKED] * REPEATS:
        runs[launcher] += [json.loads(line) for line in launch(launcher, "steps")[1].splitlines() if line[:1] == "{"]
    print("| ms per step | stock DDP | under the checker | ratio |\n| --- | --- | --- | --- |")
    for title in runs[PLAIN][0]:
        plain, checked = (statistics.median(run[title] for run in runs[launcher]) for launcher in runs)
        print(f"| {title} | {plain * 1e3:.0f} | {checked * 1e3:.0f} | {checked / plain:.1f} |")
    whole = statistics.median(launch(CHECKED, "small")[0] for _ in range(REPEATS))
    print(f"\nA whole check of a small script: {whole:.1f} s")


if __name__ == "__main__":
    run_rank(sys.argv[1]) if "RANK" in os.environ else main()

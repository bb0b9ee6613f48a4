"""How often `instep.stats` names a rank that is slowed by a tenth of a step, and nobody in an even run.

Run it under torchrun. The work is a wait of varying length, so that the ranks may outnumber the cores.
"""

import argparse
import random
import statistics
import time

import torch
from torch import nn

import instep

PHASES = {"forward": 0.002, "backward": 0.004, "optimizer": 0.001}  # seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--steps", type=int, default=30)
    args, job = parser.parse_args(), instep.init(seed=0)
    model = instep.replicate(nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64)).to(job.device))
    job.seed_each_rank()
    optimizer, noise, delays = torch.optim.SGD(model.parameters(), 1e-4), random.Random(job.rank), {}

    def work(phase):
        time.sleep(PHASES[phase] * noise.lognormvariate(0, 0.1) + delays.get(phase, 0))

    def train():
        """Return the verdict, and the time of a step."""
        instep.stats()
        times = []
        for _ in range(args.steps):
            start = time.perf_counter()
            optimizer.zero_grad()
            work("forward")
            output = model(torch.randn(8, 64, device=job.device))
            output.register_hook(lambda _: work("backward"))
            output.square().mean().backward()
            optimizer.step()
            times.append(time.perf_counter() - start)
        return instep.stats(), statistics.median(times)

    optimizer.register_step_post_hook(lambda *_: work("optimizer"))
    silent = named = in_its_phase = 0
    for trial in range(args.trials):
        delays.clear()
        found, step = train()
        silent += found.straggler is None
        rank, phase = trial % job.size, list(PHASES)[trial // job.size % len(PHASES)]
        delays[phase] = 0.1 * step * (rank == job.rank)
        found, _ = train()
        named += found.straggler == rank
        in_its_phase += (found.straggler, found.late_in) == (rank, phase)
    job.print(found)
    job.print(f"Of {args.trials}: {named} named, {in_its_phase} in the right phase; {silent} even runs blamed nobody.")


if __name__ == "__main__":
    main()

"""Times what a steady step costs the host, on the simulated accelerator, beside stock DDP. Run it under torchrun.

A time is the processor time of the main thread and autograd's. The engines take turns at blocks of steps, so
that work which only some steps do is counted too.
"""

import argparse
import os
import statistics
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as Stock

import instep

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import sim

ENGINES = {
    "No sync": lambda model, **_: model,
    "Stock": Stock,
    "Stock with bucket views": lambda model, **cap: Stock(model, gradient_as_bucket_view=True, **cap),
    "instep": instep.replicate,
}


def stepper(wrap, tensors, device, clocks):
    """Make a function that takes one step of a model whose gradients fill four buckets."""
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(tensors // 2))).to(device)
    call = wrap(model, bucket_cap_mb=sum(each.nbytes for each in model.parameters()) / 4 / 2**20)
    optimizer, x = torch.optim.SGD(model.parameters(), 0.0), torch.randn(2, 8).to(device)

    def timed_step():
        torch.accelerator.synchronize()
        start = sum(map(time.clock_gettime, clocks))
        optimizer.zero_grad()
        call(x).sum().backward()
        optimizer.step()
        return 1e3 * (sum(map(time.clock_gettime, clocks)) - start)

    return timed_step


def clocks_of_the_host(device):
    clocks, x = [time.CLOCK_THREAD_CPUTIME_ID], torch.ones((), device=device, requires_grad=True)
    x.register_hook(lambda _: clocks.append(time.pthread_getcpuclockid(threading.get_ident())))
    (x * x).backward()
    return clocks


def row_for(tensors, device, turns):
    clocks = clocks_of_the_host(device)
    steps = [stepper(wrap, tensors, device, clocks) for wrap in ENGINES.values()]
    # A block's first step fills the processor's caches, as the step before does in training.
    times = [[statistics.fmean([step() for _ in range(7)][1:]) for step in steps] for _ in range(2 + turns)][2:]
    floor = statistics.median(turn[0] for turn in times)
    stock, views, ours = (statistics.median(turn[engine] - turn[0] for turn in times) for engine in (1, 2, 3))
    return f"| {tensors} | {floor:.2f} | +{stock:.2f} | +{views:.2f} | +{ours:.2f} | {ours / min(stock, views):.2f} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=21)
    parser.add_argument("--tensors", type=int, nargs="+", default=[20, 400])
    args = parser.parse_args()
    os.environ["INSTEP_TRANSPORT"] = "group"  # shared memory spins while it waits, which would count as work
    device = sim.load()
    dist.init_process_group(sim.BACKEND)
    lines = ["| Tensors | " + " | ".join(f"{name}, ms" for name in ENGINES) + " | instep ÷ the better stock |"]
    lines += ["| --- " * 6 + "|", *(row_for(tensors, device, args.turns) for tensors in args.tensors)]
    if dist.get_rank() == 0:
        print(*lines, sep="\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

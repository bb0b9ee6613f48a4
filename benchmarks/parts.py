"""What `bitwise` and the purity check cost, what `balance` gains, and the README's loop beside stock DDP's.

Run it under torchrun. The ways of one table take turns at single steps, since the machine's speed wanders.
"""

import argparse
import contextlib
import itertools
import operator
import statistics
import time

import psutil
import torch
import torch.distributed as dist
from engines import TUNED
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from workloads import WORKLOADS

import instep
from instep._parts.purity.schedule import is_check_due


class Rows(torch.utils.data.Dataset):
    def __init__(self, batch):
        self.batch = batch

    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        return self.batch[index % len(self.batch)]


def at_half_speed(model):
    """Each forward and backward pass is followed by a pause as long as itself, as on a throttled device."""
    began = []

    def pause(_=None):
        time.sleep(time.perf_counter() - began.pop())

    def before_forward(_, inputs):
        began.append(time.perf_counter())
        inputs[0].requires_grad_().register_hook(pause)

    model.register_forward_pre_hook(before_forward)


class Ways:
    """Makes functions that each do one step of a model of their own."""

    def __init__(self, job, name, parts, is_slow=False):
        self.job, self.name, self.parts, self.is_slow = job, name, parts, is_slow

    def _fresh(self):
        workload = WORKLOADS[self.name](torch.randn)
        (model,), rows = workload.models, workload.batch
        if self.is_slow and self.job.rank == 1:
            at_half_speed(model)
        elif self.is_slow:
            model.register_forward_pre_hook(lambda _, inputs: inputs[0].requires_grad_())
        return model, torch.optim.SGD(model.parameters(), 1e-4), rows

    def instep(self, after_backward=None, compiles=False, **options):
        model, optimizer, rows = self._fresh()
        options = {"parts": self.parts, "shuffle": True} | options
        batches = iter(instep.Batches(Rows(rows), len(rows) * self.parts, **options))
        instep.replicate(model)
        model.compile() if compiles else None
        if after_backward:
            next(model.parameters()).register_post_accumulate_grad_hook(after_backward)

        def step():
            optimizer.zero_grad()
            next(batches).backward(lambda x: model(x).square().mean())
            optimizer.step()

        return step

    def stock(self, **options):
        model, optimizer, rows = self._fresh()
        wrapper, own = DistributedDataParallel(model, **options), self.parts // self.job.size
        loader = iter(DataLoader(Rows(rows), len(rows), sampler=DistributedSampler(Rows(rows))))

        def step():
            optimizer.zero_grad()
            for number, x in enumerate(itertools.islice(loader, own), 1):
                with wrapper.no_sync() if number < own else contextlib.nullcontext():
                    (wrapper(x).square().mean() / own).backward()
            optimizer.step()

        return step


def measure(job, steps, turns, warm_up=5):
    """Return each way's median time, its ratio to the first way's, and the bytes that this host sent."""
    times, sent = {name: [] for name in steps}, dict.fromkeys(steps, 0)
    for turn in range(-warm_up, turns):
        for name in list(steps)[:: 1 if turn % 2 else -1]:
            job.barrier()
            start, before = time.perf_counter(), psutil.net_io_counters().bytes_sent if turn == 0 else 0
            steps[name]()
            job.barrier()
            if turn == 0:
                sent[name] = psutil.net_io_counters().bytes_sent - before
            elif turn > 0:
                times[name].append(time.perf_counter() - start)
    first = next(iter(times.values()))
    for name, own in times.items():
        ratio = statistics.median(map(operator.truediv, own, first))
        job.print(f"| {name} | {statistics.median(own) * 1e3:.1f} ms | {ratio:.3f} | {sent[name] / 2**20:.1f} MB |")


def extra_copies(job, parts):
    copies, alive = [], []

    def count(parameter):
        copies.append(StorageWeakRef(parameter.grad.untyped_storage()))
        alive.append(sum(not each.expired() for each in copies))

    Ways(job, "small-mlp", parts).instep(count, bitwise=True)()
    return max(instep.gather_objects(alive)) - 1


def purity_table(job, long_run=10_000):
    """Sort the steps by whether the check was due, since it chooses them itself."""
    due = [is_check_due(lambda: None) for _ in range(long_run)]
    job.print(f"\n| | Step, ms | Checked step, ms | Cost over {long_run:,} steps |\n" + "| --- " * 4 + "|")
    for name, compiles in [("mlp", False), ("transformer", False), ("transformer", True), ("tiny", False)]:
        step, times = Ways(job, name, parts=job.size).instep(compiles=compiles), {True: [], False: []}
        for is_checked in due[:36]:
            start = time.perf_counter()
            step()
            times[is_checked].append(time.perf_counter() - start)
        plain, checked = statistics.median(times[False]), statistics.median(times[True][3:])
        cost = sum(due) * (checked / plain - 1) / long_run
        job.print(f"| {name}{', compiled' * compiles} | {plain * 1e3:.1f} | {checked * 1e3:.1f} | {cost:.2%} |")


def evaluations(job, name, batches=20):
    """Make the ways to get the predictions for so many batches onto every rank."""
    workload = WORKLOADS[name](torch.randn)
    model, rows = workload.models[0].eval(), Rows(workload.batch)
    ours = iter(instep.Batches(rows, len(workload.batch) * job.size))
    loader = iter(DataLoader(rows, len(workload.batch), sampler=DistributedSampler(rows, shuffle=False)))

    def predict(x):
        return model(x).argmax(1)

    def gathered(own):
        dist.all_gather(pieces := [torch.empty_like(own) for _ in range(job.size)], own)
        return torch.cat(pieces)

    ways = {
        "batch.map": lambda: [batch.map(predict) for batch in itertools.islice(ours, batches)],
        "all_gather for each": lambda: [gathered(predict(x)) for x in itertools.islice(loader, batches)],
        "One all_gather": lambda: gathered(torch.cat(list(map(predict, itertools.islice(loader, batches))))),
    }
    return {title: torch.no_grad()(way) for title, way in ways.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="+", choices=["bitwise", "balance", "loop", "purity", "map"])
    parser.add_argument("--turns", type=int, default=41)
    args, job = parser.parse_args(), instep.init(seed=0)

    def table(title, steps, **options):
        job.print(f"\n| {title} | Step | Over the first | Sent |\n" + "| --- " * 4 + "|")
        measure(job, steps, **{"turns": args.turns} | options)

    for name in ("mlp", "transformer") if "bitwise" in args.tables else ():
        ways = Ways(job, name, parts=4)
        table(f"{name}, 4 parts", {"Any order": ways.instep(), "bitwise": ways.instep(bitwise=True)})
    for parts in (8, 80) if "bitwise" in args.tables else ():
        job.print(f"With {parts} parts, a rank holds at most {extra_copies(job, parts)} more copies of the gradients.")
    if "balance" in args.tables:
        ways = Ways(job, "mlp", parts=12, is_slow=True)
        steps = {"balance": ways.instep(balance=True), "Even": ways.instep(), "Stock tuned": ways.stock(**TUNED)}
        table("mlp, 12 parts, rank 1 at half speed", steps, warm_up=20, turns=30)
        ways = Ways(job, "mlp", parts=12)
        table("mlp, 12 parts, equal ranks", {"Even": ways.instep(), "balance": ways.instep(balance=True)}, turns=200)
    for name, each in (
        itertools.product(("mlp", "convnet", "transformer", "tiny"), (1, 2)) if "loop" in args.tables else ()
    ):
        ways = Ways(job, name, parts=each * job.size)
        steps = {"instep": ways.instep(), "Stock": ways.stock(), "Stock tuned": ways.stock(**TUNED)}
        table(f"{name}, {ways.parts} parts", steps, warm_up=19)  # past the passes that are mostly checked
    for name in ("small-mlp", "mlp") if "map" in args.tables else ():
        table(f"{name}, 20 batches to evaluate", evaluations(job, name), warm_up=2, turns=11)
    if "purity" in args.tables:
        purity_table(job)


if __name__ == "__main__":
    main()

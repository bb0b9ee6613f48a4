"""What the loops of `instep.Batches` cost beside the MLP's step. Run it under torchrun.

The loops are timed by themselves, between real steps, since their cost is less than a step's noise.
"""

import itertools
import statistics
import time

import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset
from workloads import WORKLOADS

import instep

STEPS, SAMPLES_FOR_A_RANK = 60, 64


def measure(model, batches):
    """The median seconds of a step outside the model and the optimizer, and inside them."""
    optimizer, outside, inside = torch.optim.SGD(model.parameters(), 1e-4), [], []
    start = time.perf_counter()

    def timed(work, *arguments):
        before = time.perf_counter()
        work(*arguments)
        inside[-1] += time.perf_counter() - before

    for batch in batches:
        inside.append(0)
        timed(optimizer.zero_grad)
        for (x,), weight in batch:
            timed(lambda x, weight: (weight * model(x).square().mean()).backward(), x, weight)
        timed(optimizer.step)
        outside.append(time.perf_counter() - start - inside[-1])
        start = time.perf_counter()
    return statistics.median(outside), statistics.median(inside)


class Rows(IterableDataset):
    """Each row takes some work, as tokenising does."""

    def __iter__(self):
        return (torch.tensor([hash(str(token)) % 50_000 for token in range(512)]) for _ in itertools.count())


def batches_a_second(loader):
    batches = iter(loader)
    list(itertools.islice(batches, 5))
    start = time.perf_counter()
    for batch in itertools.islice(batches, 60):
        list(batch)
    return 60 / (time.perf_counter() - start)


def stream_over_loader(job, rows, workers):
    """Give the ratio of their speeds, as the median of turns. Each rank takes two pieces of one size for a step."""
    ratios = []
    for _ in range(7):
        size, parts = rows * job.size, 2 * job.size
        ours = batches_a_second(instep.Batches(lambda *_: Rows(), size, parts=parts, num_workers=workers))
        pieces = iter(DataLoader(Rows(), rows // 2, num_workers=workers))
        plain = batches_a_second(zip(pieces, pieces, strict=False))
        del pieces
        ratios.append(ours / plain)
    return statistics.median(ratios)


def main():
    job = instep.init(seed=0)
    size = SAMPLES_FOR_A_RANK * job.size
    dataset = TensorDataset(torch.randn(STEPS * size, 1024))
    model = instep.replicate(WORKLOADS["mlp"](torch.randn).models[0])
    loader = DataLoader(dataset, SAMPLES_FOR_A_RANK, sampler=instep.DistributedSampler(dataset))
    ways = {"DataLoader": ([part] for part in zip(loader, itertools.repeat(1.0)))}
    ways |= {f"Batches, {parts} parts": instep.Batches(dataset, size, parts=parts, shuffle=True) for parts in (2, 8)}
    job.print("| | Loading and loops, ms | Model and optimizer, ms | Beyond the DataLoader |\n" + "| --- " * 4 + "|")
    times = {name: measure(model, batches) for name, batches in ways.items()}
    for name, (outside, inside) in times.items():
        share = (outside - times["DataLoader"][0]) / (outside + inside)
        job.print(f"| {name} | {outside * 1e3:.2f} | {inside * 1e3:.0f} | {share:.1%} |")
    job.print("\n| Rows for each rank | No worker | 1 worker | 2 workers |\n" + "| --- " * 4 + "|")
    for rows in (SAMPLES_FOR_A_RANK, 4 * SAMPLES_FOR_A_RANK):
        ratios = [f"{stream_over_loader(job, rows, workers):.2f}" for workers in (0, 1, 2)]
        job.print(f"| {rows} | {' | '.join(ratios)} |")


if __name__ == "__main__":
    main()

"""What `instep.Batches` costs beside the MLP's step. Run it under torchrun."""

import itertools
import operator
import statistics
import time

import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset
from workloads import WORKLOADS

import instep

TURNS, SAMPLES_FOR_A_RANK = 300, 64


def step_times(model, ways):
    """Return each way's seconds for each step, with loading. The ways alternate, since the machine's speed wanders."""
    optimizer, times = torch.optim.SGD(model.parameters(), 1e-4), {name: [] for name in ways}
    for _ in range(TURNS):
        for name, (batches, differentiate) in ways.items():
            start = time.perf_counter()
            optimizer.zero_grad()
            differentiate(next(batches))
            optimizer.step()
            times[name].append(time.perf_counter() - start)
    return times


class Rows(IterableDataset):
    """Each row takes some work, as tokenising does."""

    def __iter__(self):
        return (torch.tensor([hash(str(token)) % 50_000 for token in range(512)]) for _ in itertools.count())


def batches_a_second(loader, use):
    batches = iter(loader)
    list(itertools.islice(batches, 5))
    start = time.perf_counter()
    for batch in itertools.islice(batches, 60):
        use(batch)
    return 60 / (time.perf_counter() - start)


def stream_over_loader(job, rows, workers):
    """Return the median ratio of a stream's speed to a loader's. Each rank takes two equal microbatches a step."""
    ratios = []
    for _ in range(7):
        size, parts = rows * job.size, 2 * job.size
        ours = batches_a_second(
            instep.Batches(lambda *_: Rows(), size, parts=parts, num_workers=workers),
            lambda batch: batch.map(lambda _: None),
        )
        pieces = iter(DataLoader(Rows(), rows // 2, num_workers=workers))
        plain = batches_a_second(zip(pieces, pieces, strict=False), list)
        del pieces
        ratios.append(ours / plain)
    return statistics.median(ratios)


def main():
    job = instep.init(seed=0)
    size = SAMPLES_FOR_A_RANK * job.size
    dataset = TensorDataset(torch.randn(TURNS * size, 1024))
    model = instep.replicate(WORKLOADS["mlp"](torch.randn).models[0])

    def loss_of(x):
        return model(x).square().mean()

    def cut(parts):
        return iter(instep.Batches(dataset, size, parts=parts * job.size, shuffle=True))

    loader = DataLoader(dataset, SAMPLES_FOR_A_RANK, sampler=instep.DistributedSampler(dataset))
    ways = {
        "A DataLoader": (iter(loader), lambda data: loss_of(*data).backward()),
        "`batch.backward`": (cut(1), lambda batch: batch.backward(loss_of)),
        "`batch.backward`, 4 parts for each rank": (cut(4), lambda batch: batch.backward(loss_of)),
    }
    times = step_times(model, ways)
    job.print("| | Step, ms | Beyond the DataLoader |\n" + "| --- " * 3 + "|")
    for name, own in times.items():
        ratio = statistics.median(map(operator.truediv, own, times["A DataLoader"]))
        job.print(f"| {name} | {statistics.median(own) * 1e3:.1f} | {ratio - 1:+.1%} |")
    job.print("\n| Rows for each rank | No worker | 1 worker | 2 workers |\n" + "| --- " * 4 + "|")
    for rows in (SAMPLES_FOR_A_RANK, 4 * SAMPLES_FOR_A_RANK):
        ratios = [f"{stream_over_loader(job, rows, workers):.2f}" for workers in (0, 1, 2)]
        job.print(f"| {rows} | {' | '.join(ratios)} |")


if __name__ == "__main__":
    main()

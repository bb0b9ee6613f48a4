"""What `instep.Batches` costs beside a step, and how fast it reads beside a DataLoader. Run it under torchrun."""

import argparse
import itertools
import operator
import random
import statistics
import time

import datasets
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset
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


def tokenised(length=512):
    """Do some work for each token, as a tokenizer does."""
    return [hash(str(token)) % 50_000 for token in range(length)]


class Rows(IterableDataset):
    def __iter__(self):
        return (torch.tensor(tokenised()) for _ in itertools.count())


class IndexedRows(Dataset):
    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        return torch.tensor(tokenised())


class Packer(IterableDataset):
    """Cuts documents into rows. Its state has a buffer of about 10,000 tokens, and an RNG."""

    def __init__(self):
        self.tokens, self.random = [], random.Random(0)

    def __iter__(self):
        while True:
            while len(self.tokens) < 10_000:
                self.tokens += tokenised(self.random.randrange(2_000))
            row, self.tokens[:512] = self.tokens[:512], []
            yield torch.tensor(row)

    def state_dict(self):
        return {"tokens": self.tokens, "random": self.random.getstate()}

    def load_state_dict(self, state):
        self.tokens = state["tokens"]
        self.random.setstate(state["random"])


class Images(IterableDataset):
    def __iter__(self):
        pixels = torch.zeros(3, 224, 224, dtype=torch.uint8)
        return (((pixels.flip(2) / 255 - 0.5) / 0.25, label) for label in itertools.count())


def hugging_face_rows(index, count):
    files = datasets.Dataset.from_dict({"length": [512] * 40_000}).to_iterable_dataset(num_shards=2 * count)
    return files.shard(count, index).map(lambda row: {"ids": torch.tensor(tokenised(row["length"]))})


SOURCES = {  # each with its samples for a rank
    "Stream, 64 rows of 512 tokens": (lambda *_: Rows(), 64),
    "Stream, 256 rows": (lambda *_: Rows(), 256),
    "Stream with 10,000 tokens in its state, 64 rows": (lambda *_: Packer(), 64),
    "Hugging Face stream, 64 rows": (hugging_face_rows, 64),
    "Stream, 16 images of 3 x 224 x 224": (lambda *_: Images(), 16),
    "Map-style dataset, 64 rows": (IndexedRows(), 64),
}


def batches_a_second(loader, use, count):
    batches = iter(loader)
    for batch in itertools.islice(batches, 5):
        use(batch)
    start = time.perf_counter()
    for batch in itertools.islice(batches, count):
        use(batch)
    return count / (time.perf_counter() - start)


def speed_over_loader(job, source, samples, workers, turns):
    """Return the median speed of `Batches` over a loader's. Each rank takes two equal microbatches a step."""
    size, parts, count, ratios = samples * job.size, 2 * job.size, 40 if samples <= 64 else 15, []
    for _ in range(turns):
        batches = instep.Batches(source, size, parts=parts, num_workers=workers)
        ours = batches_a_second(batches, lambda batch: batch.map(lambda *_: None), count)
        del batches  # which ends its workers
        dataset = source(job.rank, job.size) if callable(source) else source
        pieces = iter(DataLoader(dataset, samples // 2, num_workers=workers))
        plain = batches_a_second(zip(pieces, pieces, strict=False), list, count)
        del pieces
        ratios.append(ours / plain)
    return statistics.median(ratios)


def time_reading(job, turns):
    job.print("| A batch on each rank | No worker | 1 worker | 2 workers |\n" + "| --- " * 4 + "|")
    for name, (source, samples) in SOURCES.items():
        ratios = [f"{speed_over_loader(job, source, samples, workers, turns):.2f}" for workers in (0, 1, 2)]
        job.print(f"| {name} | {' | '.join(ratios)} |")


def time_steps(job):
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
    job.print()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["steps", "reading"])
    parser.add_argument("--turns", type=int, default=7, help="for each figure of reading")
    args, job = parser.parse_args(), instep.init(seed=0)
    if args.only != "reading":
        time_steps(job)
    if args.only != "steps":
        time_reading(job, args.turns)


if __name__ == "__main__":
    main()

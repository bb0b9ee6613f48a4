"""The job whose checkpoints lie in tests/samples. Run on 2 ranks, it writes a checkpoint and what came after it."""

import collections
import itertools
import json
import random
import sys
from pathlib import Path

import numpy as np
import torch

import instep


class Counted:
    """A shard with a state."""

    def __init__(self, index, count):
        self.next, self.count = index, count

    def __iter__(self):
        while self.next < 40:
            self.next += self.count
            yield self.next - self.count

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


def shuffled(index, count):
    return iter(random.sample(range(index, 40, count), 10))


class Whole(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(torch.randperm(40).tolist())


def all_batches():
    lists = torch.utils.data.BatchSampler(torch.utils.data.RandomSampler(range(40)), 2, drop_last=False)
    return {
        "counted": instep.Batches(Counted, 8, parts=4),
        "shuffled": instep.Batches(shuffled, 8, parts=4),
        "whole": instep.Batches(Whole(), 8, parts=4),
        "sampler": instep.Batches(range(40), 8, parts=4, sampler=torch.utils.data.RandomSampler(range(40))),
        "lists": instep.Batches(range(40), parts=4, batch_sampler=lists),
        "ramp": instep.Batches(range(40), 8, parts=4, shuffle=True),
    }


def drawn(batches, count=None):
    """List each part's samples, with a random number."""
    parts = [batch.map(lambda x: [(x.tolist(), random.random())]) for batch in itertools.islice(batches, count)]
    return json.loads(json.dumps(parts))


def the_rest(everything):
    return {name: [drawn(batches), drawn(batches)] for name, batches in everything.items()}


if __name__ == "__main__":
    job, everything, path = instep.init(seed=5), all_batches(), Path(sys.argv[1])
    for each in everything.values():
        drawn(each), drawn(each, 2)
    everything["ramp"].batch_size = 12
    values = {"array": np.arange(3), "recent": collections.deque([1.5], maxlen=2)}
    instep.save(path, **everything, **values, own=random.Random(job.rank))
    after = the_rest(everything)
    if job.rank == 0:
        path.with_suffix(".json").write_text(json.dumps(after) + "\n")

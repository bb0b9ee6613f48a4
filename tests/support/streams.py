"""Made-up rows and a stream of them, for the tests of `Batches`."""

import itertools
import random

import numpy as np
import torch

ROWS = torch.randn(60, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


class Resumable:
    """One shard of `ROWS`, with noise. Its state is its position."""

    def __init__(self, index, count):
        self.rows, self.position, self.may_start = ROWS[index::count], 0, True

    def __iter__(self):
        assert self.position or self.may_start, "it was read again from its start"
        while self.position < len(self.rows):
            self.position += 1
            yield self.rows[self.position - 1] + random.random()

    def state_dict(self):
        return {"position": np.array(self.position)}

    def load_state_dict(self, state):
        self.position = int(state["position"])


def ids(batches, count=None):
    """List the samples of the first `count` batches, or of the whole epoch."""
    return [each for batch in itertools.islice(batches, count) for each in batch.map(lambda x: x.tolist())]

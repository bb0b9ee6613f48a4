"""Which samples make up each batch and part, and which rank takes them. Nothing here has a state."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from instep._torch.generators import derive


def share(count: int, takers: int, index: int) -> range:
    """Return one of so many runs that differ in length by one at most. The longer ones come first."""
    length, longer = divmod(count, takers)
    start = index * length + min(index, longer)
    return range(start, start + length + (index < longer))


class Part(NamedTuple):
    key: tuple[int, ...]  # the seed, the epoch, the batch and its own number: all that its random numbers depend on
    samples: list[int]


class Portion(NamedTuple):
    """What one rank has of one batch."""

    index: int  # type: ignore[assignment]
    size: int  # of the whole batch
    parts: list[Part]  # a rank that has none of its own gets one to repeat
    own: int
    turns: int  # the most parts that any rank has
    leaves_ranks_out: bool


class Order(NamedTuple):
    """All that a place in an epoch depends on."""

    dataset_size: int
    batch_size: int
    shuffle: bool
    drop_last: bool
    seed: int

    @property
    def batches(self) -> int:
        whole, left = divmod(self.dataset_size, self.batch_size)
        return whole + (left > 0 and not self.drop_last)

    def samples(self, epoch: int) -> np.ndarray:
        if not self.shuffle:
            return np.arange(self.dataset_size)
        # Numpy promises that this generator never changes, so a checkpoint's place keeps its meaning.
        return np.random.RandomState(divmod(derive("order", self.seed, epoch), 2**32)).permutation(self.dataset_size)

    def portions(
        self, samples: np.ndarray, epoch: int, first: int, parts: int, rank: int, ranks: int
    ) -> Iterator[Portion]:
        for index in range(first, self.batches):
            batch = samples[index * self.batch_size : (index + 1) * self.batch_size]
            count = min(parts, len(batch))
            own = share(count, ranks, rank)
            spans = {number: share(len(batch), count, number) for number in own or [rank % count]}
            taken = [
                Part((self.seed, epoch, index, n), batch[span.start : span.stop].tolist()) for n, span in spans.items()
            ]
            yield Portion(index, len(batch), taken, len(own), len(share(count, ranks, 0)), count < ranks)

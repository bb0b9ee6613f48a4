"""Computes which samples make up each batch and part, and which rank runs them. Nothing here has any state."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from instep._data import digests
from instep._parts.part import Assignment, Part, RankBatch, even_assignment, even_split
from instep._torch.rng import derive_seed


class BatchSizes(NamedTuple):
    """The sizes of an epoch's batches, which the script may change in mid-epoch."""

    changes: tuple[tuple[int, int], ...]  # (batch, size): from that batch on, so many samples

    def of(self, batch: int) -> int:
        return next(size for first, size in reversed(self.changes) if first <= batch)

    def samples_before(self, batch: int) -> int:
        ends = [*(first for first, _ in self.changes[1:]), batch]
        return sum(
            size * max(0, min(end, batch) - first) for (first, size), end in zip(self.changes, ends, strict=True)
        )

    def batches_for(self, samples: int, drop_last: bool) -> int:
        """Count the batches of an epoch with so many samples."""
        first, size = next(each for each in reversed(self.changes) if self.samples_before(each[0]) <= samples)
        whole, left = divmod(samples - self.samples_before(first), size)
        return first + whole + (left > 0 and not drop_last)

    def changed(self, batch: int, size: int) -> BatchSizes:
        """Return the sizes with a new one from this batch on."""
        return BatchSizes((*(change for change in self.changes if change[0] < batch), (batch, size)))


class EpochLayout(NamedTuple):
    """All that decides how an epoch is split into batches and parts, and which of them this rank runs.

    The methods that take `first` yield this rank's portion of each batch, from that batch on.
    """

    seed: int
    epoch: int
    sizes: BatchSizes
    drop_last: bool
    parts: int
    rank: int
    world_size: int
    generation: int = 0  # changes whenever the ranks do, under --survive
    assignment: Assignment = ()  # under `balance`, for a batch that has all its parts

    def assignment_for(self, parts: int) -> Assignment:
        return self.assignment if self.assignment and parts == self.parts else even_assignment(parts, self.world_size)

    def own_part_numbers(self, parts: int) -> range:
        """Return the numbers of this rank's parts, in a batch that has so many."""
        return range(*self.assignment_for(parts)[self.rank : self.rank + 2])

    def part(self, batch: int, number: int, samples: Sequence[Any]) -> Part:
        return Part((self.seed, self.epoch, batch, number), samples)

    def rank_batch(self, index: int, parts: Sequence[Sequence[Any]]) -> RankBatch:
        """Return this rank's portion of a batch that has been split into these parts."""
        own = self.own_part_numbers(len(parts))
        taken = [self.part(index, number, _as_list(parts[number])) for number in own]
        sizes, leaves_ranks_out = list(map(len, parts)), len(parts) < self.world_size
        start = sum(sizes[: own.start])
        return RankBatch(index, sum(sizes), taken, start, leaves_ranks_out, self.assignment_for(len(parts)))

    def split_batch(self, index: int, batch: Any) -> RankBatch:
        """Split a batch's samples evenly into parts, and return this rank's portion."""
        size = len(batch)
        count = min(self.parts, size)
        own = self.own_part_numbers(count)  # only these are cut out, so the cost does not grow with the ranks
        spans = {number: even_split(size, count, number) for number in own}
        taken = [self.part(index, number, _as_list(batch[span.start : span.stop])) for number, span in spans.items()]
        start = even_split(size, count, own.start).start
        return RankBatch(index, size, taken, start, count < self.world_size, self.assignment_for(count))

    def split_dataset(self, length: int, shuffle: bool, first: int) -> Iterator[RankBatch]:
        samples: Any = range(length)
        if shuffle:
            # Numpy promises that this RNG never changes, so a checkpoint's position keeps its meaning.
            samples = np.random.RandomState(divmod(derive_seed("order", self.seed, self.epoch), 2**32)).permutation(
                length
            )
        for index in range(first, self.sizes.batches_for(length, self.drop_last)):
            start = self.sizes.samples_before(index)
            yield self.split_batch(index, samples[start : start + self.sizes.of(index)])

    def split_sampler(self, samples: Iterable[Any], first: int) -> Iterator[RankBatch]:
        rest = itertools.islice(samples, self.sizes.samples_before(first), None)
        for index in itertools.count(first):
            batch = list(itertools.islice(rest, self.sizes.of(index)))
            if not batch or (self.drop_last and len(batch) < self.sizes.of(index)):
                return
            yield self.split_batch(index, batch)._replace(digest=digests.of_samples(batch))

    def split_batch_sampler(self, lists: Iterable[Sequence[Any]], first: int) -> Iterator[RankBatch]:
        rest = itertools.islice(filter(len, lists), first * self.parts, None)
        for index in itertools.count(first):
            parts = list(itertools.islice(rest, self.parts))
            if not parts or (self.drop_last and len(parts) < self.parts):
                return
            yield self.rank_batch(index, parts)._replace(digest=digests.of_samples(parts))


def _as_list(samples: Any) -> list[Any]:
    return list(samples.tolist() if hasattr(samples, "tolist") else samples)

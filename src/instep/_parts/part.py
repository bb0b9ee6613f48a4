"""The plain values that describe a batch's parts, and their assignment to the ranks."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

# Each rank runs consecutive parts. This has the number of each rank's first part, and then the count of all parts.
Assignment = tuple[int, ...]


class Part(NamedTuple):
    """One microbatch."""

    key: tuple[int, ...]  # the seed, the epoch, the batch and its own number: all that its random numbers depend on
    samples: Sequence[Any]  # their indices in the dataset, or for a stream in the part


class RankBatch(NamedTuple):
    """What one rank has of one batch."""

    index: int  # type: ignore[assignment]
    size: int  # of the whole batch
    parts: list[Part]
    start: int  # the samples of the ranks before this one
    leaves_ranks_out: bool  # some ranks have no part
    assignment: Assignment
    digest: int = 0  # of all the batch's samples, where each rank has worked them out for itself


class Collated(NamedTuple):
    """A part's data, and whether the user's function takes its items as separate arguments."""

    data: Any
    is_arguments: bool
    is_random: bool = False  # its loading drew random numbers. Only `parts="auto"` finds this out

    @property
    def arguments(self) -> Sequence[Any]:
        return tuple(self.data) if self.is_arguments else (self.data,)


class LoadedPart(NamedTuple):
    """A part with its data, as the loader has made it."""

    part: Part
    start: int  # its first row in the whole batch
    collated: Collated


PartInputs = tuple[LoadedPart, ...]  # one for each of the batches that are zipped
# Makes a part the one that `batch.rows` and the like describe, and gives its data, on the device.
LoadPart = Callable[[PartInputs], AbstractContextManager[Collated]]


class LocalPart(NamedTuple):
    """One of this rank's parts, ready to be run."""

    inputs: PartInputs
    identity: Hashable  # equal in two passes over a batch only if the second is sure to run it on the same rank
    seed_key: tuple[int, ...]
    weight: float  # its samples, or its tokens under `count=`
    fraction: float  # of the whole batch's weight
    is_last: bool

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(len(each.part.samples) for each in self.inputs)


def even_split(count: int, pieces: int, index: int) -> range:
    """Cut `range(count)` into pieces that differ in length by one at most, the longer first, and return one."""
    length, longer = divmod(count, pieces)
    start = index * length + min(index, longer)
    return range(start, start + length + (index < longer))


def assignment_of(parts_by_rank: Iterable[int]) -> Assignment:
    return tuple(itertools.accumulate(parts_by_rank, initial=0))


def parts_by_rank(assignment: Assignment) -> list[int]:
    return [end - start for start, end in itertools.pairwise(assignment)]


@functools.lru_cache(16)
def even_assignment(parts: int, ranks: int) -> Assignment:
    return assignment_of(len(even_split(parts, ranks, rank)) for rank in range(ranks))

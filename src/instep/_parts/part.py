"""The plain values that describe a batch's parts, and their assignment to the ranks."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Sequence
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

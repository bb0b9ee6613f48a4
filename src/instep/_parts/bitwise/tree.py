"""The order of the sum: the first half of the parts, plus the second half, and so on down."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Generic, TypeVar

Value = TypeVar("Value")
Span = tuple[int, int]  # the number of a subtree's first part, and of the one after its last


@functools.lru_cache(16)
def _forks(parts: int) -> frozenset[tuple[int, int, int]]:
    """Give the start, the middle and the end of each subtree with more than one part."""
    forks, spans = set(), [(0, parts)]
    for start, end in spans:
        if end - start > 1:
            forks.add((start, middle := (start + end + 1) // 2, end))
            spans += [(start, middle), (middle, end)]
    return frozenset(forks)


class Subtrees(Generic[Value]):
    """Takes sums from left to right, and adds two as soon as they are halves of one. None is no term at all."""

    def __init__(self, parts: int, start: int, add: Callable[[Value, Value], Value]) -> None:
        self._forks, self._add = _forks(parts), add
        self.edges = [start]
        self.values: list[Value | None] = []

    def take(self, end: int, value: Value | None) -> None:
        while len(self.edges) > 1 and (*self.edges[-2:], end) in self._forks:
            self.edges.pop()
            if (left := self.values.pop()) is not None:
                value = left if value is None else self._add(left, value)
        self.edges.append(end)
        self.values.append(value)

    def take_part(self, number: int, value: Value | None) -> None:
        self.skip_to(number)
        self.take(number + 1, value)

    def skip_to(self, number: int) -> None:
        for absent in range(self.edges[-1], number):
            self.take(absent + 1, None)


@functools.lru_cache(16)
def subtrees_by_rank(assignment: tuple[int, ...]) -> list[list[Span]]:
    """`deal` has the number of each rank's first part, and then the number of parts."""
    by_rank = []
    for start, end in itertools.pairwise(assignment):
        own = Subtrees[int](assignment[-1], start, max)
        own.skip_to(end)
        by_rank.append(list(itertools.pairwise(own.edges)))
    return by_rank

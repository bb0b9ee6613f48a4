"""The fixed order of a bitwise sum, a binary tree: the first half of the parts plus the second half, and so on down.

A rank runs consecutive parts, so it can add up the whole subtrees among them. `across_ranks` adds up those sums.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Generic, TypeVar

from instep._parts.part import Assignment

Value = TypeVar("Value")
Span = tuple[int, int]  # the number of a subtree's first part, and of the one after its last


@functools.lru_cache(16)
def _inner_nodes(parts: int) -> frozenset[tuple[int, int, int]]:
    """Return the start, the middle and the end of each subtree with more than one part."""
    nodes, spans = set(), [(0, parts)]
    for start, end in spans:
        if end - start > 1:
            nodes.add((start, middle := (start + end + 1) // 2, end))
            spans += [(start, middle), (middle, end)]
    return frozenset(nodes)


class TreeSum(Generic[Value]):
    """A stack of the sums of consecutive subtrees. Two are added as soon as they are the halves of one subtree.

    `values[i]` is the sum of the parts from `edges[i]` up to `edges[i + 1]`, or None if none of them had a value.
    """

    def __init__(self, parts: int, start: int, add: Callable[[Value, Value], Value]) -> None:
        self._inner_nodes, self._add = _inner_nodes(parts), add
        self.edges = [start]
        self.values: list[Value | None] = []

    def push(self, end: int, value: Value | None) -> None:
        """Add the sum of the next subtree, which stops before part `end`."""
        while len(self.edges) > 1 and (*self.edges[-2:], end) in self._inner_nodes:
            self.edges.pop()
            if (left := self.values.pop()) is not None:
                value = left if value is None else self._add(left, value)
        self.edges.append(end)
        self.values.append(value)

    def push_part(self, number: int, value: Value | None) -> None:
        self.skip_to(number)
        self.push(number + 1, value)

    def skip_to(self, number: int) -> None:
        """Count all parts before this one that are still missing as having no value."""
        for absent in range(self.edges[-1], number):
            self.push(absent + 1, None)


@functools.lru_cache(16)
def subtrees_by_rank(assignment: Assignment) -> list[list[Span]]:
    """List, for each rank, the largest subtrees that consist of its own parts."""
    by_rank = []
    for start, end in itertools.pairwise(assignment):
        own = TreeSum[int](assignment[-1], start, max)
        own.skip_to(end)
        by_rank.append(list(itertools.pairwise(own.edges)))
    return by_rank

"""Predicts which gradients the next backward will bring, and in which buckets they can leave early.

Everything here is a pure function of what all ranks have agreed on, so all hold the same plan and
never launch collectives of different sizes. A wrong guess costs time, never correctness.
"""

from __future__ import annotations

import functools
import operator
from collections import OrderedDict, deque
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from instep._engine import masks

_REMEMBERED = 64


class Slot(NamedTuple):
    kind: Hashable  # slots share a bucket only with their own kind
    nbytes: int
    cap: int
    first_cap: int  # a small first bucket puts the link to work early
    alone: bool = False  # big enough for a bucket of its own


class Predictor:
    """Keyed on the last round, so that alternating models are foreseen, and random paths are not."""

    def __init__(self) -> None:
        self._recent: deque[int] = deque(maxlen=4)
        self._after: OrderedDict[int, deque[int]] = OrderedDict()

    def learn(self, reached: int) -> None:
        if self._recent:
            self._after.setdefault(self._recent[-1], deque(maxlen=2)).append(reached)
            self._after.move_to_end(self._recent[-1])
            if len(self._after) > _REMEMBERED:
                self._after.popitem(last=False)
        self._recent.append(reached)

    def predict(self) -> int:
        if not self._recent:
            return 0
        return functools.reduce(operator.and_, self._after.get(self._recent[-1], self._recent))


def merge_order(known: Sequence[int], seen: Sequence[int]) -> list[int]:
    """An order of readiness that follows `seen`. What only `known` has stays ahead of what it came before."""
    # A slot that fired twice is ready after the second time.
    ahead_of: dict[int, list[int]] = {index: [] for index in reversed(seen)}
    waiting: list[int] = []
    for index in known:
        if index in ahead_of:
            ahead_of[index], waiting = waiting, []
        else:
            waiting.append(index)
    return [each for index in reversed(ahead_of) for each in (*ahead_of[index], index)] + waiting


def last_layer(order: Sequence[int]) -> Sequence[int]:
    """A weight and its bias, after which backward has nothing left for a bucket to hide behind."""
    return order[-2:]


def cut_buckets(order: Sequence[int], predicted: int, slots: Sequence[Slot]) -> list[tuple[int, ...]]:
    """The predicted slots as buckets, in the order in which they fill.

    A big slot of the last layer is left out. At the close it is averaged in place, with no second copy in memory.
    """
    wanted = set(masks.positions(predicted))
    order = [index for index in order if index in wanted]
    filling: dict[Hashable, list[int]] = {}
    sizes: dict[Hashable, int] = {}
    buckets: list[list[int]] = []
    for index in order:
        kind, nbytes, cap, first_cap, alone = slots[index]
        if alone:
            buckets += [] if index in last_layer(order) else [[index]]
            continue
        if kind not in filling:
            filling[kind], sizes[kind] = [], 0
            buckets.append(filling[kind])
        filling[kind].append(index)
        sizes[kind] += nbytes
        if sizes[kind] >= (first_cap if filling[kind] is buckets[0] else cap):
            del filling[kind]
    turn = {index: place for place, index in enumerate(order)}
    return sorted(map(tuple, buckets), key=lambda bucket: turn[bucket[-1]])

"""Adds up numbers for a log over the parts of a batch, so that each part counts once."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from instep._base.errors import ArgumentError, ArgumentTypeError, name_some
from instep._runtime import Group, gather_values

Totals = dict[str, list[float]]  # by name: the sum, and the mean by the parts' shares of the batch


class Sums:
    def __init__(self) -> None:
        self._totals: Totals = {}  # of all ranks
        self._needs_exchange = False  # a loop has ended since the last one
        self._own: list[tuple[str, Tensor | float, float]] = []
        self._of_ended_loops = 0  # how many of them

    def begin_loop(self) -> None:
        """Forget what a loop has added that never ended, since its parts come again."""
        del self._own[self._of_ended_loops :]

    def add(self, values: Mapping[str, Any], share: float) -> None:
        for name, value in values.items():
            if not (isinstance(value, int | float) or (hasattr(value, "item") and math.prod(value.shape) == 1)):
                raise ArgumentTypeError(f"{name} is not one number.\nPass batch.add a number, such as the mean loss.")
            self._own.append((name, value.detach().clone() if isinstance(value, Tensor) else value, share))

    def end_loop(self) -> None:
        self._of_ended_loops, self._needs_exchange = len(self._own), True

    def totals_of(self, name: str, group: Callable[[], Group], batch: int) -> list[float]:
        if self._needs_exchange:
            self.take(list(gather_values(group(), self.own(), f"the sums of batch {batch}").values()))
        if name not in self._totals:
            known = name_some(sorted(self._totals)) or "nothing"
            raise ArgumentError(f"this batch has sums of {known}, and none of {name!r}.\nPass it to batch.add first.")
        return self._totals[name]

    def own(self) -> list[tuple[str, float, float]]:
        """Give what this rank has added since the last exchange. This waits for the device."""
        return [(name, float(value), share) for name, value, share in self._own]

    def take(self, of_all_ranks: list[Any]) -> None:
        for name, value, share in (each for own in of_all_ranks for each in own):
            total, mean = self._totals.get(name, [0.0, 0.0])
            # A part without tokens has no share, and its mean may be NaN.
            self._totals[name] = [total + value, mean + (share * value if share else 0.0)]
        self._own, self._of_ended_loops, self._needs_exchange = [], 0, False

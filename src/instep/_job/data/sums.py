"""Adds up numbers for a log over the parts of a batch, so that each part counts once."""

from __future__ import annotations

from typing import Any

from torch import Tensor

Totals = dict[str, list[float]]  # by name: the sum, and the mean by the parts' shares of the batch


class Sums:
    def __init__(self) -> None:
        self.totals: Totals = {}  # of all ranks
        self.needs_exchange = False  # a loop has ended since the last one
        self._own: list[tuple[str, Tensor | float, float]] = []
        self._of_ended_loops = 0  # how many of them

    def begin_loop(self) -> None:
        """Forget what a loop has added that never ended, since its parts come again."""
        del self._own[self._of_ended_loops :]

    def add(self, name: str, value: Tensor | float, share: float) -> None:
        self._own.append((name, value, share))

    def end_loop(self) -> None:
        self._of_ended_loops, self.needs_exchange = len(self._own), True

    def own(self) -> Totals:
        """Give what this rank has added since the last exchange. This waits for the device."""
        own: Totals = {}
        for name, value, share in self._own:
            # A part without tokens has no share, and its mean may be NaN.
            _add(own, name, float(value), share * float(value) if share else 0.0)
        return own

    def take(self, of_all_ranks: list[Any]) -> None:
        for totals in of_all_ranks:
            for name, (total, mean) in totals.items():
                _add(self.totals, name, total, mean)
        self._own, self._of_ended_loops, self.needs_exchange = [], 0, False


def _add(totals: Totals, name: str, total: float, mean: float) -> None:
    before = totals.get(name, [0.0, 0.0])
    totals[name] = [before[0] + total, before[1] + mean]

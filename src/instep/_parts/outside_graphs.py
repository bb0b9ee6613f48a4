"""Finds the parts whose backward pass reaches a graph that later parts need too, so that it must be retained.

Such a graph was made once outside the parts: a hypernetwork's weights, say, or a search controller's choice.
"""

from __future__ import annotations

from torch import Tensor

from instep._torch.autograd import next_sequence_nr, reaches_nodes_before
from instep._torch.layers import has_cached_parametrizations

_PASSES_WATCHED = 16  # after the script has made a graph outside the parts


class OutsideGraphs:
    """Searches a loss's graph for older nodes. That is slow, so it is done only if the script has lately made any."""

    def __init__(self) -> None:
        self._start = self._last_seen = -1
        self._passes_left = 0

    def begin_pass(self) -> None:
        self._start = next_sequence_nr()
        self._passes_left = self._passes_left - 1 if self._start == self._last_seen else _PASSES_WATCHED
        self._last_seen = self._start

    def end_part(self) -> None:
        self._last_seen = next_sequence_nr()

    def are_reached_by(self, loss: Tensor) -> bool:
        # `parametrize.cached()` round the whole call keeps what the first part has computed.
        return has_cached_parametrizations() or (self._passes_left > 0 and reaches_nodes_before(loss, self._start))


outside_graphs = OutsideGraphs()

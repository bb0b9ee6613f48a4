"""Warns of what `init`'s one seed does to a script with a loader of its own: all ranks get the same rows, or noise."""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from instep._torch import rng
from instep._utils.errors import warn

_ROUNDS_LOOKED_AT, _ROUNDS_OF_EVIDENCE = 6, 4
_MOST_BACKWARDS = 200  # for a script whose backward passes are all local
_WARNINGS = {
    "rows": "all ranks have the same loss at each step, so they train on the same rows, and do the work of one. "
    "Use instep.Batches, or give the loader an instep.DistributedSampler.",
    "noise": "all ranks draw the same random numbers at each step, such as dropout masks or timesteps, since "
    "instep.init seeds them alike. Use instep.Batches, or call job.seed_each_rank() after building the model.",
}


class SameSeedCheck:
    """A topic of the ranks' remarks. After a run's first rounds it costs nothing."""

    def __init__(self) -> None:
        self._rounds_left = self._backwards_left = 0
        self._posted: dict[str, Any] | None = None
        self._last: dict[str, Any] = {}
        self._evidence = dict.fromkeys(_WARNINGS, 0)

    def start(self) -> None:
        self._rounds_left, self._backwards_left = _ROUNDS_LOOKED_AT, _MOST_BACKWARDS

    def note_backward(self, roots: Iterable[object]) -> None:
        if self._rounds_left <= 0:
            return
        self._backwards_left -= 1
        if self._backwards_left < 0:
            self._rounds_left = 0
        loss = sum(float(root.detach().real.sum()) for root in roots if isinstance(root, Tensor))
        states = [state for name, state in rng.state().items() if name not in ("numpy", "python")]
        self._posted = {"rows": loss if math.isfinite(loss) else None, "noise": zlib.crc32(repr(states).encode())}

    def note_shared_loss(self) -> None:
        """A loss that is made of all ranks' rows is equal on purpose."""
        self._evidence["rows"] = -_ROUNDS_LOOKED_AT

    def has_news(self) -> bool:
        return self._posted is not None

    def report(self) -> Any:
        return self._posted

    def hear(self, reports: Mapping[int, Any]) -> None:
        if (own := self._posted) is None:
            return
        self._posted, self._rounds_left = None, self._rounds_left - 1
        for kind, text in _WARNINGS.items():
            is_equal = len(reports) > 1 and all(report and report[kind] == own[kind] for report in reports.values())
            # A value that stands still, such as an unused generator's, shows nothing.
            if is_equal and own[kind] != self._last.get(kind, own[kind]):
                self._evidence[kind] += 1
                if self._evidence[kind] == _ROUNDS_OF_EVIDENCE:
                    warn(text)
        self._last = own

"""Warns if all ranks train on the same rows, or draw the same noise.

`instep.init` gives all ranks one seed. That is right with `Batches`, but a script with a loader of its own then does
the same work on every rank. It shows as a loss, or an RNG state, that changes at each step and is equal on all ranks.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from instep._torch import rng
from instep._utils.errors import warn

_SYNCS_CHECKED, _SYNCS_TO_WARN = 6, 4
_MAX_BACKWARDS = 200  # ends the check in a script whose backward passes are all local
_WARNINGS = {
    "rows": "all ranks have the same loss at each step, so they train on the same rows, and do the work of one. "
    "Use instep.Batches, or give the loader an instep.DistributedSampler.",
    "noise": "all ranks draw the same random numbers at each step, such as dropout masks or timesteps, since "
    "instep.init seeds them alike. Use instep.Batches, or call job.seed_each_rank() after building the model.",
}


class SameSeedCheck:
    """Compares the ranks' losses and RNG states at a run's first gradient syncs. After those it costs nothing."""

    def __init__(self) -> None:
        self._syncs_left = self._backwards_left = 0
        self._report: dict[str, Any] | None = None  # of the latest backward pass, with a value for each warning
        self._previous_report: dict[str, Any] = {}
        self._equal_syncs = dict.fromkeys(_WARNINGS, 0)

    def start(self) -> None:
        self._syncs_left, self._backwards_left = _SYNCS_CHECKED, _MAX_BACKWARDS

    def record_backward(self, roots: Iterable[object]) -> None:
        """Record the loss of a backward pass that starts from these `roots`, and the state of torch's RNGs."""
        if self._syncs_left <= 0:
            return
        self._backwards_left -= 1
        if self._backwards_left < 0:
            self._syncs_left = 0
        loss = sum(float(root.detach().real.sum()) for root in roots if isinstance(root, Tensor))
        states = [state for name, state in rng.get_state().items() if name not in ("numpy", "python")]
        self._report = {"rows": loss if math.isfinite(loss) else None, "noise": zlib.crc32(repr(states).encode())}

    def mark_loss_as_shared(self) -> None:
        """Turn off the warning about rows. A loss that is computed from all ranks' rows is equal on purpose."""
        self._equal_syncs["rows"] = -_SYNCS_CHECKED

    def has_report(self) -> bool:
        return self._report is not None

    def report(self) -> Any:
        return self._report

    def compare(self, reports: Mapping[int, Any]) -> None:
        """Count the values that are equal in all ranks' reports, and warn of one that has been so often enough."""
        if (own := self._report) is None:
            return
        self._report = None
        self._syncs_left -= 1
        for kind, text in _WARNINGS.items():
            is_equal = len(reports) > 1 and all(report and report[kind] == own[kind] for report in reports.values())
            # A value that never changes, such as the state of an unused RNG, shows nothing.
            if is_equal and own[kind] != self._previous_report.get(kind, own[kind]):
                self._equal_syncs[kind] += 1
                if self._equal_syncs[kind] == _SYNCS_TO_WARN:
                    warn(text)
        self._previous_report = own

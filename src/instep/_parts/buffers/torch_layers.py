"""Combines the parts' updates to the buffers of torch's observers, fake quantisers and spectral norms."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from instep._engine.buffers.kinds import MIN_MAX_RULES
from instep._engine.buffers.rules import MERGE_OPS
from instep._parts.buffers.saved_buffer import SavedBuffer
from instep._torch.layers import LayerKind

Values = Mapping[str, Tensor]  # of one layer's buffers, by their keys


class LayerUpdates:
    """The values that this rank's parts have left in the buffers of one such layer."""

    def __init__(self, layer: Any, kind: LayerKind, saved: Mapping[str, SavedBuffer]) -> None:
        self._layer, self._kind, self._saved = layer, kind, saved
        self.updates: list[Values] = []

    def end_part(self, weight: float) -> None:
        self.updates.append({key: buffer.take_and_restore() for key, buffer in self._saved.items()})

    def apply(self, parts: Sequence[Values]) -> None:
        """Set the buffers from the values of all ranks' parts, which come in order."""
        start = {key: buffer.current().detach() for key, buffer in self._saved.items()}
        # A per-channel layer gets its shape at its first call, so a part that left the old shape did not call it.
        resized = [part for part in parts if any(part[key].shape != start[key].shape for key in start)]
        for key, value in self._combine(start, resized or parts).items():
            self._saved[key].set(value.to(start[key].device))

    def _combine(self, start: Values, parts: Sequence[Values]) -> Values:
        if self._kind is LayerKind.MIN_MAX:
            return _min_max(start, parts)
        if self._kind is LayerKind.MOVING_MIN_MAX:
            return _moving_averages(start, parts, self._layer.averaging_constant or 1)
        if self._kind is LayerKind.HISTOGRAM:
            return _histogram(start, parts)
        return _last_changed(start, parts)


def _last_changed(start: Values, parts: Sequence[Values]) -> Values:
    """Return the values of the last part that has changed any."""
    result = parts[0]
    for part in parts[1:]:
        if all(part[key].shape == start[key].shape for key in start):
            is_changed = torch.stack([(part[key] != start[key]).any() for key in start]).any()
            part = {key: part[key].where(is_changed, result[key]) for key in start}
        result = part
    return result


def _min_max(start: Values, parts: Sequence[Values]) -> Values:
    rules = {key: rule for key, rule in MIN_MAX_RULES.items() if key in start}
    return {key: functools.reduce(MERGE_OPS[rule], [part[key] for part in parts]) for key, rule in rules.items()}


def _moving_averages(start: Values, parts: Sequence[Values], rate: float) -> Values:
    """Work out what each part observed, and replay that in order. An observer that has seen nothing holds infinity."""
    result = {}
    for key, before in start.items():
        if before.shape != parts[0][key].shape:
            before = torch.full_like(parts[0][key], torch.inf)
        average = before
        for after in (part[key] for part in parts):
            observed = after.where(before.isinf(), before + (after - before) / rate)
            updated = observed.where(average.isinf(), average + rate * (observed - average))
            average = average.where(after == before, updated)
        result[key] = average
    return result


def _histogram(start: Values, parts: Sequence[Values]) -> Values:
    """Add up the parts' new counts, each rebinned to the widest range. This observer waits for the device anyway."""
    ends = _min_max(start, parts)
    low, high = float(ends["min_val"]), float(ends["max_val"])
    if low > high:  # nothing has been observed
        return start

    def rebinned(values: Values) -> Any:
        counts = values["histogram"].double().cpu().numpy()
        if low == high or not counts.any():
            return counts
        edges = np.linspace(float(values["min_val"]), float(values["max_val"]), len(counts) + 1)
        below = np.interp(np.linspace(low, high, len(counts) + 1), edges, [0, *counts.cumsum()])
        return np.diff([0, *below[1:]])

    total = sum(map(rebinned, parts)) - (len(parts) - 1) * rebinned(start)
    return {**ends, "histogram": torch.from_numpy(total.clip(0)).to(start["histogram"])}

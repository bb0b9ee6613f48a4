"""Combines the parts' changes to the buffers of torch's observers, fake quantisers and spectral norms."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from instep._protocol.agreed import BufferRule
from instep._torch.layers import is_a, power_iteration_buffers

Values = Mapping[str, Tensor]
Combine = Callable[[Any, Values, Sequence[Values]], Values]  # takes the layer, the batch's values and each part's


def way_of(module: nn.Module) -> tuple[list[str], Combine]:
    """Give the buffers that the forward pass changes, if this is such a layer, and how the changes combine."""
    if is_a(module, "HistogramObserver"):
        return ["min_val", "max_val", "histogram"], _histogram
    if is_a(module, "MinMaxObserver") or is_a(module, "PerChannelMinMaxObserver"):
        return ["min_val", "max_val"], _moving_averages if hasattr(module, "averaging_constant") else _extremes
    if is_a(module, "FakeQuantize"):
        return ["scale", "zero_point"], latest
    return power_iteration_buffers(module), latest


def rule_for(combine: Combine, key: str) -> BufferRule | None:
    """Give the rule that does the same for the ranks, where there are no parts. Otherwise rank 0's is an estimate."""
    return None if combine is not _extremes else "min" if key == "min_val" else "max"


def latest(_: Any, found: Values, parts: Sequence[Values]) -> Values:
    """Take the values of the last part that has changed any."""
    result = parts[0]
    for part in parts[1:]:
        if all(part[key].shape == found[key].shape for key in found):
            is_changed = torch.stack([(part[key] != found[key]).any() for key in found]).any()
            part = {key: part[key].where(is_changed, result[key]) for key in found}
        result = part
    return result


def _extremes(_: Any, found: Values, parts: Sequence[Values]) -> Values:
    merges = {"min_val": torch.minimum, "max_val": torch.maximum}
    return {key: functools.reduce(merges[key], [part[key] for part in parts]) for key in found if key in merges}


def _moving_averages(layer: Any, found: Values, parts: Sequence[Values]) -> Values:
    """Work out what each part saw, and replay them in turn. An observer that has seen nothing holds infinity."""
    rate, result = layer.averaging_constant or 1, {}
    for key, start in found.items():
        if start.shape != parts[0][key].shape:
            start = torch.full_like(parts[0][key], torch.inf)
        value = start
        for left in (part[key] for part in parts):
            seen = left.where(start.isinf(), start + (left - start) / rate)
            value = value.where(left == start, seen.where(value.isinf(), value + rate * (seen - value)))
        result[key] = value
    return result


def _histogram(layer: Any, found: Values, parts: Sequence[Values]) -> Values:
    """Add up the parts' new counts, each spread over the widest range. This observer waits for the device anyway."""
    ends = _extremes(layer, found, parts)
    low, high, counts = float(ends["min_val"]), float(ends["max_val"]), found["histogram"]
    if low > high:
        return found

    def spread(values: Values) -> Any:
        own = values["histogram"].double().cpu().numpy()
        if low == high or not own.any():
            return own
        edges = np.linspace(float(values["min_val"]), float(values["max_val"]), len(own) + 1)
        below = np.interp(np.linspace(low, high, len(own) + 1), edges, [0, *own.cumsum()])
        return np.diff([0, *below[1:]])

    total = sum(map(spread, parts)) - (len(parts) - 1) * spread(found)
    return {**ends, "histogram": torch.from_numpy(total.clip(0)).to(counts)}

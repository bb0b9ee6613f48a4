"""What a rank says of a model's weights at the last look."""

from __future__ import annotations

import math
from typing import Any

import torch

from instep._engine.drift.rolling import RollingChecksums
from instep._engine.model.replica import Replica
from instep._tensors import checksum
from instep._tensors.kinds import has_values
from instep._tensors.tolerance import is_rounded, tolerances


def last_word(replica: Replica, samples: RollingChecksums) -> dict[str, Any] | None:
    """Each weight has a checksum, its sum, and the most by which rounding moves that. No tensor need travel."""
    if replica.released or not samples.is_watching or replica.trains_locally:
        return None
    replica.has_written_weights()
    untouched = (replica.owned - replica.weight_writes.written).select(replica.names)
    parameters = replica.named_parameters()
    named = {
        n: p.detach() for n in untouched if (p := parameters.get(n)) is not None and is_rounded(p) and has_values(p)
    }
    sums = checksum.of_groups(([weight] for weight in named.values()), same_nans=True)
    weights = {
        name: [value, float(weight.sum(dtype=torch.float64)), tolerance * math.sqrt(weight.numel())]
        for (name, weight), value, tolerance in zip(named.items(), sums, tolerances([*named.values()]), strict=True)
    }
    return {"weights": weights, "samples": samples.uncompared(), "witness": samples.witness}

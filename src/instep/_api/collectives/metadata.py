"""What the ranks tell each other about their tensors before `gather` or `global_sum` sends any values."""

from __future__ import annotations

import json
import zlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from instep._engine.group import ReplicaGroup

_NO_PART = 0  # the digest that arrives for a rank which has none of the batch's parts, and so never makes the call


def spec_digest(spec: Sequence[Any]) -> int:
    """Hash a tensor's spec (its shape, dtype and device type). The specs themselves are sent only if these differ."""
    return zlib.crc32(json.dumps(spec).encode())


def specs_differ(digests: list[int]) -> bool:
    return len(set(digests) - {_NO_PART}) > 1


def has_graph(tensor: Tensor) -> bool:
    return torch.is_grad_enabled() and tensor.requires_grad


def dummy_input(group: ReplicaGroup, have_graphs: list[int]) -> Tensor | None:
    """Return an extra input that requires grad, if only some ranks' tensors do, so that all ranks run backward."""
    return group.dummy_leaf if any(have_graphs) and not all(have_graphs) else None

"""Goes through nests of dicts, lists and tuples."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch


def mapped(change: Callable[[Any], Any], nest: Any) -> Any:
    """Give a copy of the nest, with `change` applied to each leaf."""
    return paired(lambda leaf, _: change(leaf), nest, None)


def moved(nest: Any, device: torch.device | None) -> Any:
    """Give the nest on that device, without waiting for it. Anything that has a `to` moves itself."""

    def move(leaf: Any) -> Any:
        if hasattr(leaf, "to"):
            return leaf.to(device, non_blocking=device is not None and device.type != "cpu")
        if hasattr(leaf, "_make"):
            return leaf._make(mapped(move, list(leaf)))
        return mapped(move, dict(leaf)) if isinstance(leaf, Mapping) else leaf

    return nest if device is None else mapped(move, nest)


def paired(change: Callable[[Any, Any], Any], nest: Any, other: Any) -> Any:
    """Do as `mapped`, but also pass what `other` has in the leaf's place, or None."""
    if isinstance(nest, dict):
        # A copy keeps the `_metadata` of a `state_dict`, which pytree would drop.
        result = dict(nest) if isinstance(nest, defaultdict) else copy.copy(nest)
        for key, value in nest.items():
            result[key] = paired(change, value, other.get(key) if isinstance(other, dict) else None)
        return result
    if type(nest) in (list, tuple):
        others = other if isinstance(other, list | tuple) and len(other) == len(nest) else [None] * len(nest)
        return type(nest)(paired(change, *pair) for pair in zip(nest, others, strict=True))
    return change(nest, other)

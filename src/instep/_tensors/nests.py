"""Goes through nests of dicts, lists and tuples."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable
from typing import Any


def mapped(change: Callable[[Any], Any], nest: Any) -> Any:
    """Give a copy of the nest, with `change` applied to each leaf."""
    return paired(lambda leaf, _: change(leaf), nest, None)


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

"""Flattens pytrees: nested tuples, lists, dicts and types that libraries register. Torch's call is still private."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.utils import _pytree

tree_flatten: Callable[[Any], tuple[list[Any], Any]] = _pytree.tree_flatten
tree_unflatten: Callable[[Any, Any], Any] = _pytree.tree_unflatten

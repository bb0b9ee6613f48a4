"""Chooses the passes that are checked: the first of each function, and later ones ever more seldom."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

from instep._engine.runtime import runtime

_IN_A_ROW = 3  # with one part on each rank, it takes several passes to see one read what another has left
# By the function's code, since a lambda in a loop is a new object each time. A new model starts the count again.
_passes: weakref.WeakKeyDictionary[Any, tuple[int, int]] = weakref.WeakKeyDictionary()


def is_due(function: Callable[..., Any]) -> bool:
    """Count a pass of this function, and say whether to check it: passes 0-6, 8-10, 16-18, 32-34 and so on."""
    code, models = _code_of(function), sum(group.agreed.models_ever for group in runtime.groups)
    known_models, count = _passes.get(code, (models, 0))
    count *= models <= known_models
    _passes[code] = models, count + 1
    return count - (1 << count.bit_length() >> 1) < _IN_A_ROW


def _code_of(function: Any) -> Any:
    function = inspect.unwrap(function)
    if isinstance(function, functools.partial):
        return _code_of(function.func)
    return getattr(function, "__code__", type(function))

"""Chooses the passes over a batch that are checked: a function's first few, and later ones less and less often."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

from instep._engine.runtime import runtime

_IN_A_ROW = 3  # with one part on each rank, a leak from one part to the next shows only over several passes
# For each function: the number of models at its last pass, and its passes so far. The key is the function's code, since
# a lambda in a loop is a new object each time.
_passes: weakref.WeakKeyDictionary[Any, tuple[int, int]] = weakref.WeakKeyDictionary()


def is_check_due(function: Callable[..., Any]) -> bool:
    """Count a pass of this function, and return whether to check it: passes 0-6, 8-10, 16-18, 32-34 and so on."""
    code, models = _code_of(function), sum(group.agreed.models_ever for group in runtime.groups)
    known_models, count = _passes.get(code, (models, 0))
    if models > known_models:  # a new model starts the count again
        count = 0
    _passes[code] = models, count + 1
    last_power_of_two = (1 << count.bit_length()) // 2
    return count - last_power_of_two < _IN_A_ROW


def _code_of(function: Any) -> Any:
    function = inspect.unwrap(function)
    if isinstance(function, functools.partial):
        return _code_of(function.func)
    return getattr(function, "__code__", type(function))

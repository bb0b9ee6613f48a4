"""Keeps the results of pure functions, since a steady step asks the same questions as the step before it."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])


def cache_by_equality(function: Function) -> Function:
    """Keep the last few results of a function whose arguments describe whole models.

    A hash would visit every parameter's spec. A comparison skips each item that is the very same object.
    Use it where a timing shows its worth: on 500 tensors it saves `decide` 32 µs a step, and `learn` 15.
    """
    recent: deque[tuple[tuple[Any, ...], Any]] = deque(maxlen=8)

    @functools.wraps(function)
    def recall(*arguments: Any) -> Any:
        for known, result in recent.copy():  # another thread may be adding to it
            if known == arguments:
                return result
        result = function(*arguments)
        recent.appendleft((arguments, result))
        return result

    return cast(Function, recall)

"""Monkey-patches other libraries' functions."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

# The type of `after_import`, which takes a module's name, and a function to call with the module once it is imported.
AfterImport = Callable[[str, Callable[[Any], None]], None]


def monkey_patch(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replace `owner.name` by the decorated function, which gets the original as its first argument."""

    def replace(function: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def replacement(*args: Any, **kwargs: Any) -> Any:
            return function(original, *args, **kwargs)

        setattr(owner, name, replacement)

    return replace

"""Finds classes by name, and objects by class, among those that this process already has. Nothing is imported."""

from __future__ import annotations

import gc
import inspect
import sys
from collections.abc import Callable
from typing import Any, TypeVar

Base = TypeVar("Base")


def qualified_name(cls: type) -> str:
    """Return `module:Outer.Inner`. Checkpoints store classes in this form."""
    return f"{cls.__module__}:{cls.__qualname__}"


def find_class(name: str, base: type[Base], accepts: Callable[[Any], bool] = lambda _: True) -> type[Base] | None:
    """Return the subclass of `base` that another rank or a checkpoint has named, or None.

    The class that the module holds under that name comes first, since it may have moved and be imported there now.
    Failing that, as for a class defined in a function, the last one that was defined with that name is taken.
    """
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for attribute in path.split("."):
        found = inspect.getattr_static(found, attribute, None)  # a module's `__getattr__` could import something
    if isinstance(found, type) and issubclass(found, base) and accepts(found):
        return found
    classes = [base]
    for cls in classes:
        classes += type.__subclasses__(cls)
    return next((cls for cls in reversed(classes) if qualified_name(cls) == name and accepts(cls)), None)


def all_instances(cls: type[Base]) -> list[Base]:
    """Return every live object of a class. This is slow, since it walks the whole heap."""
    return [each for each in gc.get_objects() if issubclass(type(each), cls)]

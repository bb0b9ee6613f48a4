"""Finds classes and objects that this process has. Nothing is imported or unpickled."""

from __future__ import annotations

import gc
from typing import TypeVar

Base = TypeVar("Base")


def name_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def subclass_named(base: type[Base], name: str) -> type[Base] | None:
    """Find the class that another rank has named. Of several with that name, give the one that was defined last."""
    kinds = [base]
    for kind in kinds:
        kinds += type.__subclasses__(kind)
    return next((kind for kind in reversed(kinds) if name_of(kind) == name), None)


def all_instances(kind: type[Base]) -> list[Base]:
    """Find all objects of a class that instep has not been told of. This takes a walk through the whole heap."""
    return [thing for thing in gc.get_objects() if issubclass(type(thing), kind)]

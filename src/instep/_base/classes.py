"""Finds the class that another rank has named, among those that this rank has. Nothing is imported or unpickled."""

from __future__ import annotations

from typing import TypeVar

Base = TypeVar("Base")


def name_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def subclass_named(base: type[Base], name: str) -> type[Base] | None:
    """Of several with that name, give the one that was defined last."""
    kinds = [base]
    for kind in kinds:
        kinds += type.__subclasses__(kind)
    return next((kind for kind in reversed(kinds) if name_of(kind) == name), None)

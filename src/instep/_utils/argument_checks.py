"""Checks of arguments that several functions share."""

from __future__ import annotations

import numbers

from instep._utils.errors import ArgumentError, ArgumentTypeError


def whole_number(name: str, value: object, least: int) -> int:
    fix = f"Pass a whole number, {least} or more."
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise ArgumentTypeError(f"{name} is a {type(value).__name__}.\n{fix}")
    if int(value) < least:
        raise ArgumentError(f"{name} is {value}.\n{fix}")
    return int(value)


def kind_of(thing: object) -> str:
    return f"the class {thing.__name__}" if isinstance(thing, type) else f"a {type(thing).__name__}"

"""Checks of arguments that several functions share."""

from __future__ import annotations

import numbers

from instep._utils.errors import ArgumentError, ArgumentTypeError


def check_whole_number(name: str, value: object, least: int) -> int:
    """Return the argument called `name` as an int, or raise if it is not an integer of `least` or more."""
    fix = f"Pass a whole number, {least} or more."
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise ArgumentTypeError(f"{name} is a {type(value).__name__}.\n{fix}")
    if int(value) < least:
        raise ArgumentError(f"{name} is {value}.\n{fix}")
    return int(value)


def describe_type(thing: object) -> str:
    """Describe a wrong argument for a message, as `a list` or `the class Linear`."""
    return f"the class {thing.__name__}" if isinstance(thing, type) else f"a {type(thing).__name__}"

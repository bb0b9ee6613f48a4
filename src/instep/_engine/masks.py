"""Sets of parameters as the bits of an int, so that work on all of them runs in C."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import compress, repeat
from operator import is_not
from typing import TypeVar

Item = TypeVar("Item")
_TO_DIGITS = bytes.maketrans(b"\0\1", b"01")
_TO_FLAGS = bytes.maketrans(b"01", b"\0\1")


def full(count: int) -> int:
    return (1 << count) - 1


def from_flags(flags: Iterable[bool]) -> int:
    return int(bytes(flags)[::-1].translate(_TO_DIGITS) or b"0", 2)


def from_positions(positions: Iterable[int]) -> int:
    return sum(1 << position for position in set(positions))


def present(items: Iterable[object]) -> int:
    """The items that are not None."""
    return from_flags(map(is_not, items, repeat(None)))


def select(items: Sequence[Item], mask: int) -> list[Item]:
    if mask == full(len(items)):
        return list(items)
    return list(compress(items, f"{mask:b}".encode()[::-1].translate(_TO_FLAGS)))


def select_present(items: Sequence[Item | None], mask: int) -> list[Item]:
    """`select`, where the caller knows that none of the chosen is None."""
    return select(items, mask)  # type: ignore[arg-type]


def positions(mask: int) -> list[int]:
    return select(range(mask.bit_length()), mask)


def spread(flags: Iterable[bool], mask: int) -> int:
    """The part of `mask` that is flagged, given one flag for each of its bits."""
    chosen = bytes(flags)
    if 0 not in chosen:
        return mask
    return from_positions(compress(positions(mask), chosen)) if 1 in chosen else 0


def rename(mask: int, old: Sequence[str], new: Sequence[str]) -> int:
    """The same names, in another list."""
    kept = set(select(old, mask))
    return from_flags(name in kept for name in new)

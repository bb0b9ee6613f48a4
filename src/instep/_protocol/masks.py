"""Sets of parameters as the bits of an int, so that work on all of them runs in C."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import compress, repeat
from operator import is_not
from typing import TypeVar

Item = TypeVar("Item")
Same = TypeVar("Same", bound="Mask")
_TO_DIGITS = bytes.maketrans(b"\0\1", b"01")
_TO_FLAGS = bytes.maketrans(b"01", b"\0\1")
_and, _or = int.__and__, int.__or__


class Mask(int):
    """`&`, `|` and `-` work as on sets, and only between masks of one type."""

    __slots__ = ()

    @classmethod
    def full(cls: type[Same], count: int) -> Same:
        return cls((1 << count) - 1)

    @classmethod
    def of(cls: type[Same], flags: Iterable[int]) -> Same:
        return cls(bytes(flags)[::-1].translate(_TO_DIGITS) or b"0", 2)

    @classmethod
    def at(cls: type[Same], positions: Iterable[int]) -> Same:
        return cls(sum(1 << position for position in set(positions)))

    @classmethod
    def present(cls: type[Same], items: Iterable[object]) -> Same:
        """Return the mask of the items that are not None."""
        flags = bytes(map(is_not, items, repeat(None)))
        return cls((1 << len(flags)) - 1) if 0 not in flags else cls.of(flags) if 1 in flags else cls()

    # A steady step makes about a hundred of these calls, so each is written out, and mostly returns an operand.

    def __and__(self: Same, other: Same) -> Same:  # type: ignore[override]
        if type(other) is not type(self):
            raise _mixed(self, other)
        return self if (bits := _and(self, other)) == self else other if bits == other else type(self)(bits)

    def __or__(self: Same, other: Same) -> Same:  # type: ignore[override]
        if type(other) is not type(self):
            raise _mixed(self, other)
        return self if (bits := _or(self, other)) == self else other if bits == other else type(self)(bits)

    def __sub__(self: Same, other: Same) -> Same:  # type: ignore[override]
        if type(other) is not type(self):
            raise _mixed(self, other)
        return type(self)(_and(self, ~other)) if _and(self, other) else self

    def __contains__(self, position: int) -> bool:
        return bool(self >> position & 1)

    def select(self, items: Sequence[Item]) -> list[Item]:
        if self == (1 << len(items)) - 1:
            return list(items)
        return list(compress(items, f"{self:b}".encode()[::-1].translate(_TO_FLAGS)))

    def positions(self) -> list[int]:
        return self.select(range(self.bit_length()))

    def where(self: Same, flags: Iterable[bool]) -> Same:
        """Return the members that are flagged, given one flag for each."""
        chosen = bytes(flags)
        if 0 not in chosen:
            return self
        return self.at(compress(self.positions(), chosen) if 1 in chosen else ())


def _mixed(mask: Mask, other: object) -> TypeError:
    return TypeError(f"a {type(mask).__name__} does not combine with a {type(other).__name__}")


class ModelMask(Mask):
    """A set of one model's parameters, which are sorted by name."""

    __slots__ = ()


class GroupMask(Mask):
    """A set of the parameters of all models on a process group, which are numbered one model after the other."""

    __slots__ = ()


NOTHING = ModelMask()

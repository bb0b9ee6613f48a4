"""A number that should be equal on all ranks, encoded so that a bitwise OR shows whether it is."""

from __future__ import annotations

import zlib

_VALUE_BITS = 64
_ONES = (1 << _VALUE_BITS) - 1
WIDTH = 2 * _VALUE_BITS


class MustMatch(int):
    """A 64-bit value next to its complement. After an OR, a bit is set in both halves only if two ranks differ.

    A rank that has no value sends `MustMatch()`, which agrees with any.
    """

    __slots__ = ()

    @classmethod
    def of(cls, value: int) -> MustMatch:
        return cls(value & _ONES | (value & _ONES ^ _ONES) << _VALUE_BITS)

    @property
    def differs(self) -> bool:
        return bool(self & self >> _VALUE_BITS)

    @property
    def value(self) -> int:
        return 0 if self.differs else self & _ONES


class MustMatchDigest(MustMatch):
    """Marks a field that has a new value at every step, and of which the ranks only ask whether it `differs`.

    Decoding clears it when they agree. So every steady step has the same reduced header, and reuses one decision.
    """

    __slots__ = ()


def digest(text: str, earlier: int = 0) -> int:
    return zlib.crc32(text.encode(), earlier)

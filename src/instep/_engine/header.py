"""The one small message of an exchange, as plain data.

All ranks' headers are combined with a bitwise OR, so its size does not depend on their number. A
value that must be equal travels with its complement: ranks differ where both have a bit set.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from instep._engine import masks


class Kind(enum.IntEnum):
    BACKWARD = 1
    STEP = 2  # gradients that no backward round averaged
    REPLICATE = 3
    SYNC = 4
    VERIFY = 5
    ROWS = 6  # a gather of one small tensor from each rank
    PASS = 7  # nothing, for ranks that shadow the others


class Point(NamedTuple):
    """Where a rank is in training."""

    kind: int
    steps: int
    subject: int  # which model or layer, as a hash


class Vote(NamedTuple):
    """What a rank says of one model. In a tally, each field is the OR over all ranks."""

    reached: bool = False
    changed: bool = False
    needed: bool = False
    trains_locally: bool = False
    buffers_changed: bool = False
    buffers_busy: bool = False
    fired: int = 0
    pending: int = 0
    absent: int = 0
    irregular: int = 0
    rewritten: int = 0  # written again after its bucket was launched


_FLAGS = 6
_MASKS = len(Vote._fields) - _FLAGS
_KIND_BITS, _STEP_BITS, _SUBJECT_BITS, _CHECKSUM_BITS = 4, 28, 32, 64
_POINT_BITS = _KIND_BITS + _STEP_BITS + _SUBJECT_BITS


@dataclass
class Header:
    point: Point | None  # None: this rank goes along with the others; in a tally, all do or they differ
    checksum: int | None = None
    failed: bool = False
    idle: bool = False
    launched: int = 0  # buckets; in a tally, the most of any rank
    votes: list[Vote] = field(default_factory=list)
    points_differ: bool = False
    checksums_differ: bool = False


class Layout(NamedTuple):
    """The sizes of a header's parts, which all ranks know before they exchange it."""

    parameter_counts: Sequence[int]
    buckets: int

    @property
    def width(self) -> int:
        votes = _FLAGS * len(self.parameter_counts) + _MASKS * sum(self.parameter_counts)
        return 2 * (_POINT_BITS + _CHECKSUM_BITS) + 2 + self.buckets + votes


def with_complement(value: int | None, width: int) -> int:
    every = masks.full(width)
    return 0 if value is None else value & every | (~value & every) << width


def disagree(bits: int, width: int) -> bool:
    return bool(bits & bits >> width & masks.full(width))


def encode(header: Header, layout: Layout) -> int:
    bits = 0
    for vote, count in zip(reversed(header.votes), reversed(layout.parameter_counts), strict=False):
        for mask in vote[: _FLAGS - 1 : -1]:
            bits = bits << count | mask
        bits = bits << _FLAGS | masks.from_flags(vote[:_FLAGS])  # type: ignore[arg-type]
    bits = (bits << layout.buckets | masks.full(header.launched)) << 2 | header.idle << 1 | header.failed
    bits = bits << 2 * _CHECKSUM_BITS | with_complement(header.checksum, _CHECKSUM_BITS)
    point = None
    if header.point is not None:
        kind, steps, subject = header.point
        point = (subject << _STEP_BITS | steps & masks.full(_STEP_BITS)) << _KIND_BITS | kind
    return bits << 2 * _POINT_BITS | with_complement(point, _POINT_BITS)


def decode(bits: int, layout: Layout) -> Header:
    def take(width: int) -> int:
        nonlocal bits
        value, bits = bits & (1 << width) - 1, bits >> width
        return value

    points_differ, point = disagree(bits, _POINT_BITS), Point(take(_KIND_BITS), take(_STEP_BITS), take(_SUBJECT_BITS))
    take(_POINT_BITS)
    header = Header(point if point.kind and not points_differ else None, points_differ=points_differ)
    header.checksums_differ = disagree(take(2 * _CHECKSUM_BITS), _CHECKSUM_BITS)
    header.failed, header.idle, header.launched = bool(take(1)), bool(take(1)), take(layout.buckets).bit_length()
    for count in layout.parameter_counts:
        flags = take(_FLAGS)
        fields = [bool(flags >> index & 1) for index in range(_FLAGS)] + [take(count) for _ in range(_MASKS)]
        header.votes.append(Vote._make(fields))
    return header

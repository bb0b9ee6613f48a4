"""The one small message of an exchange.

All ranks' headers are combined with a bitwise OR, so the size does not depend on their number. The
result is called the tally, and has the same type: each of its fields is the OR of that field.
"""

from __future__ import annotations

import enum
import functools
import itertools
import operator
import zlib
from typing import Any, NamedTuple

from instep._protocol.agreed import Agreed
from instep._protocol.masks import NOTHING, ModelMask

_CLAIM_BITS = 64
_ONES = (1 << _CLAIM_BITS) - 1


class Claim(int):
    """A number that should be equal on all ranks that state it. `Claim()` states nothing.

    It travels with its complement, so ranks differ where both halves have a bit set.
    """

    __slots__ = ()

    @classmethod
    def of(cls, value: int) -> Claim:
        return cls(value & _ONES | (~value & _ONES) << _CLAIM_BITS)

    @property
    def disputed(self) -> bool:
        return bool(self & self >> _CLAIM_BITS)

    @property
    def value(self) -> int:
        return 0 if self.disputed else self & _ONES


def digest(text: str, earlier: int = 0) -> int:
    return zlib.crc32(text.encode(), earlier)


class Kind(enum.IntEnum):
    NONE = 0
    BACKWARD = 1
    STEP = 2
    IN_STEP = 3  # after a closure or a hook, or before an inner optimizer
    REPLICATE = 4
    SYNC = 5
    VERIFY = 6
    ROWS = 7  # a gather of one small tensor from each rank
    PASS = 8  # nothing, for ranks that shadow the others
    JOB = 9  # a barrier, an agreed flag, a checkpoint
    END_OF_PARTS = 10  # of a batch that has fewer parts than there are ranks


def point(kind: Kind, subject: str = "") -> Claim:
    """Where a rank is in training. The subject says on which model or layer."""
    return Claim.of(digest(subject) << 4 | kind)


class Vote(NamedTuple):
    """What a rank says of one model. The masks of a model that has `changed` would not fit, and stay empty."""

    reached: bool = False  # this rank has gradients of it to average
    changed: bool = False
    needed: bool = False
    may_drift: bool = False
    buffers_changed: bool = False
    buffers_busy: bool = False
    wrote_in_backward: bool = False  # to weights
    sample_late: bool = False  # the device has not finished the checksum that is due
    checksum: Claim = Claim()  # of a slice of the weights
    trail: Claim = Claim()  # a digest of the calls that have clipped or unscaled gradients
    edits: Claim = Claim()  # a digest of which gradients were edited after a bucket had taken them in place, or 0
    absent: ModelMask = NOTHING  # parameters that are collected or released
    present: ModelMask = NOTHING  # those that have a gradient
    irregular: ModelMask = NOTHING
    fired: ModelMask = NOTHING  # written by this backward
    rewritten: ModelMask = NOTHING  # written again after their bucket was launched
    withheld: ModelMask = NOTHING  # there, but left out of a bucket that works in place
    pending: ModelMask = NOTHING  # written by a backward that no round followed
    unsure: ModelMask = NOTHING  # not known to be the mean
    clipped: ModelMask = NOTHING
    asked: ModelMask = NOTHING  # about to be clipped or measured
    measured: ModelMask = NOTHING  # those of them that make up a norm from `get_total_norm`
    held: ModelMask = NOTHING  # by the optimizer that is about to step
    unheld: ModelMask = NOTHING
    written: ModelMask = NOTHING  # weights, outside a step


class Header(NamedTuple):
    """One rank alone may clip or measure gradients, so that is no `point`. A rank with neither goes along."""

    point: Claim = Claim()
    clips: bool = False
    measures: Claim = Claim()  # at which line
    given_norm: Claim = Claim()  # one to clip by, of which it is not known where it came from
    scaled: Claim = Claim()  # whether the optimizer will divide the gradients by a loss scale
    row_bytes: Claim = Claim()
    batch: Claim = Claim()  # the one that a backward pass belongs to
    shard: Claim = Claim()  # a digest of the sharded optimizer that is about to step, or 0 for a plain one
    reshards: bool = False  # this rank's state may not be where the agreed owners say
    flag: bool = False  # the user's own
    looks_on: bool = False  # this rank only wants to see what the others have come for
    failed: bool = False
    idle: bool = False
    hasty: bool = False  # nothing seemed amiss, so this rank has not scanned its models
    restarted: bool = False
    has_remarks: bool = False  # rare matters that take an exchange of their own
    launched: int = 0  # buckets; in a tally, the most of any rank
    votes: tuple[Vote, ...] = ()

    @property
    def kind(self) -> Kind:
        return Kind(self.point.value & 15)


@functools.lru_cache(16)
def _layout(counts: tuple[int, ...], buckets: int) -> tuple[list[Any], list[int], list[int]]:
    """For each field of a flattened header: its empty value, its first bit, and all its bits."""
    empty, sizes = [*Header()[:-2], 0], {bool: 1, Claim: 2 * _CLAIM_BITS}
    widths = [sizes.get(type(field), buckets) for field in empty]
    for count in counts:
        empty += Vote()
        widths += [sizes.get(type(field), count) for field in Vote()]
    return empty, [0, *itertools.accumulate(widths)], [(1 << width) - 1 for width in widths]


def _layout_of(agreed: Agreed) -> tuple[list[Any], list[int], list[int]]:
    return _layout(tuple(len(model.specs) for model in agreed.models), len(agreed.plan.buckets))


def encode(header: Header, agreed: Agreed) -> tuple[int, int]:
    """The bits, and how many there are on every rank."""
    _, starts, _ = _layout_of(agreed)
    values = itertools.chain(header[:-2], [(1 << header.launched) - 1], *header.votes)
    return sum(map(operator.lshift, values, starts)), starts[-1]


def decode(bits: int, agreed: Agreed) -> Header:
    empty, starts, ones = _layout_of(agreed)
    numbers = map(operator.and_, map(bits.__rshift__, starts), ones)
    values = [type(field)(number) if number else field for field, number in zip(empty, numbers, strict=True)]
    count, size = len(Header._fields) - 2, len(Vote._fields)
    votes = (Vote._make(values[start : start + size]) for start in range(count + 1, len(values), size))
    return Header._make([*values[:count], values[count].bit_length(), tuple(votes)])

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
        return cls(value & _ONES | (value & _ONES ^ _ONES) << _CLAIM_BITS)

    @property
    def disputed(self) -> bool:
        return bool(self & self >> _CLAIM_BITS)

    @property
    def value(self) -> int:
        return 0 if self.disputed else self & _ONES


class Fingerprint(Claim):
    """A claim that is new at every step, and of which the ranks only ask whether it is disputed.

    A tally leaves it out when they agree. So the tally of a steady step equals that of the step before.
    """

    __slots__ = ()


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
    END_OF_PARTS = 10  # for a rank that finds the others elsewhere, and under --survive
    BATCH = 11  # the sizes or counts of a batch's parts


class Ending(enum.IntFlag):
    """What a rank says when it has run its parts of a batch."""

    HERE = 1
    TRAINED = 2
    REACHED_OTHER_GROUPS = 4  # models of another process group have gradients to average
    WORKED_LOCALLY = 8  # under no_sync
    HAS_DENOMINATORS = 16  # of its parts' losses, which the ranks then compare


def point(kind: Kind, subject: str = "") -> Claim:
    """Encode where a rank is in training. The subject says on which model or layer."""
    return Claim.of(digest(subject) << 4 | kind)


AFTER_PARTS = point(Kind.BACKWARD, "after the parts")  # of a rank that ends a batch with gradients to add up
QUESTION = point(Kind.ROWS, "to the ranks without a part")


class Vote(NamedTuple):
    """What a rank says of one model. The masks of a model that has `changed` would not fit, and stay empty."""

    reached: bool = False  # this rank has gradients of it to average
    changed: bool = False
    needed: bool = False
    may_drift: bool = False
    buffers_changed: bool = False
    buffers_busy: bool = False
    uses_wrapper: bool = False  # the drop-in's forward pass
    used_in_parts: bool = False  # this rank's parts of a batch have trained it, or written its buffers
    norms_ran: bool = False  # in those parts
    has_notes: bool = False  # of what those parts did to other buffers
    wrote_in_backward: bool = False  # to weights
    sample_late: bool = False  # the device has not finished the checksum that is due
    checksum: Claim = Fingerprint()  # of a slice of the weights
    trail: Claim = Claim()  # a digest of the calls that have clipped or unscaled gradients
    absent: ModelMask = NOTHING  # parameters that are collected or released
    present: ModelMask = NOTHING  # those that have a gradient
    irregular: ModelMask = NOTHING
    fired: ModelMask = NOTHING  # written by this backward
    rewritten: ModelMask = NOTHING  # written again after their bucket was launched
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
    batch: Claim = Fingerprint()  # the one that a backward pass or an ending belongs to
    ending: Ending = Ending(0)
    loss: Claim = Claim()  # the dtype and the kind of device of a batch's loss
    draws: Claim = Fingerprint()  # from the global generators, between the last pass over a batch and this one
    shard: Claim = Claim()  # a digest of the sharded optimizer that is about to step, or 0 for a plain one
    reshards: bool = False  # this rank's state may not be where the agreed owners say
    flag: bool = False  # the user's own
    optional: Claim = Claim()  # a meeting that takes place only if all ranks have come for it
    has_strays: bool = False  # new checksums of parameters that are in no replicated model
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


class _Layout:
    """Where each field lies in the bits, for models with `counts` parameters and a plan with so many `buckets`."""

    def __init__(self, counts: tuple[int, ...], buckets: int) -> None:
        sizes = {bool: 1, Ending: len(Ending), Claim: 2 * _CLAIM_BITS, Fingerprint: 2 * _CLAIM_BITS}
        self.empty_fields: list[Any] = [*Header()[:-2], 0]
        self.widths = [sizes.get(type(field), buckets) for field in self.empty_fields]
        for count in counts:
            self.empty_fields += Vote()
            self.widths += [sizes.get(type(field), count) for field in Vote()]
        *self.starts, self.width = 0, *itertools.accumulate(self.widths)
        placed = zip(self.empty_fields, self.starts, strict=True)
        self.fingerprint_starts = [start for field, start in placed if type(field) is Fingerprint]


_layout = functools.lru_cache(16)(_Layout)


def _layout_of(agreed: Agreed) -> _Layout:
    counts = map(len, map(operator.attrgetter("specs"), agreed.models))
    return _layout(tuple(counts), len(agreed.plan.buckets))


def encode(header: Header, agreed: Agreed) -> tuple[int, int]:
    """Return the bits, and how many there are on every rank."""
    layout = _layout_of(agreed)
    values = itertools.chain(header[:-2], [(1 << header.launched) - 1], *header.votes)
    return sum(map(operator.lshift, values, layout.starts)), layout.width


def decode(bits: int, agreed: Agreed) -> Header:
    """Return the tally. Equal tallies are usually the same object, which makes them quick to compare."""
    layout = _layout_of(agreed)
    bits &= (1 << layout.width) - 1
    for start in layout.fingerprint_starts:
        claim = bits >> start & (1 << 2 * _CLAIM_BITS) - 1
        if not claim & claim >> _CLAIM_BITS:
            bits ^= claim << start
    return _unpack(bits, layout)


@functools.lru_cache(16)
def _unpack(bits: int, layout: _Layout) -> Header:
    values = []
    for empty, start, width in zip(layout.empty_fields, layout.starts, layout.widths, strict=True):
        number = bits >> start & (1 << width) - 1
        values.append(type(empty)(number) if number else empty)
    count, size = len(Header._fields) - 2, len(Vote._fields)
    votes = (Vote._make(values[start : start + size]) for start in range(count + 1, len(values), size))
    return Header._make([*values[:count], values[count].bit_length(), tuple(votes)])

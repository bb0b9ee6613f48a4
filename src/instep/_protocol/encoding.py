"""Packs a header into one integer, and unpacks the OR of all ranks' integers."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterator
from typing import Any

from instep._protocol import must_match
from instep._protocol.agreed import AgreedState
from instep._protocol.header import Header, ModelHeader
from instep._protocol.must_match import MustMatch, MustMatchDigest

# Both headers begin with plain fields, and go on with a tuple of fields for each feature.
_BUCKETS = Header._fields.index("buckets_launched")  # the last plain one
_MODEL_FEATURES = ModelHeader._fields.index("clipping")


def _flatten(header: Header) -> list[Any]:
    # The buckets are a row of ones, so that the OR of several counts is the largest.
    fields = [*header[:_BUCKETS], (1 << header.buckets_launched) - 1]
    fields += itertools.chain(*header[_BUCKETS + 1 : -1])  # type: ignore[arg-type]
    for model in header.models:
        fields += itertools.chain(model[:_MODEL_FEATURES], *model[_MODEL_FEATURES:])  # type: ignore[arg-type]
    return fields


def _unflatten(like: Any, fields: Iterator[Any]) -> Any:
    if not isinstance(like, tuple):
        return next(fields)
    return tuple.__new__(type(like), [_unflatten(each, fields) for each in like])


class _Layout:
    """Where each field lies in the bits, for models with so many parameters and a plan with so many buckets."""

    def __init__(self, parameter_counts: tuple[int, ...], buckets: int) -> None:
        self.empty = Header(models=(ModelHeader(),) * len(parameter_counts))
        self.defaults, own = _flatten(self.empty), len(_flatten(Header()))
        of_a_model = len(_flatten(Header(models=(ModelHeader(),)))) - own
        mask_widths = [buckets] * own + [count for count in parameter_counts for _ in range(of_a_model)]
        fixed = {bool: 1, MustMatch: must_match.WIDTH, MustMatchDigest: must_match.WIDTH}
        self.widths = [fixed.get(type(field), width) for field, width in zip(self.defaults, mask_widths, strict=True)]
        *self.starts, self.width = 0, *itertools.accumulate(self.widths)
        placed = zip(self.defaults, self.starts, strict=True)
        self.digest_starts = [start for field, start in placed if type(field) is MustMatchDigest]


_layout = functools.lru_cache(16)(_Layout)


def _layout_of(agreed: AgreedState) -> _Layout:
    counts = map(len, map(operator.attrgetter("specs"), agreed.models))
    return _layout(tuple(counts), len(agreed.plan.buckets))


def encode(header: Header, agreed: AgreedState) -> tuple[int, int]:
    """Return the bits, and their number, which is the same on every rank."""
    layout = _layout_of(agreed)
    return sum(map(operator.lshift, _flatten(header), layout.starts)), layout.width


def decode(bits: int, agreed: AgreedState) -> Header:
    """Return the reduced header. Equal ones are usually the same object, which makes them quick to compare."""
    layout = _layout_of(agreed)
    bits &= (1 << layout.width) - 1
    for start in layout.digest_starts:
        field = bits >> start & (1 << must_match.WIDTH) - 1
        if not field & field >> must_match.WIDTH // 2:
            bits ^= field << start
    return _unpack(bits, layout)


@functools.lru_cache(16)
def _unpack(bits: int, layout: _Layout) -> Header:
    fields = []
    for default, start, width in zip(layout.defaults, layout.starts, layout.widths, strict=True):
        number = bits >> start & (1 << width) - 1
        fields.append(type(default)(number) if number else default)
    fields[_BUCKETS] = fields[_BUCKETS].bit_length()
    reduced: Header = _unflatten(layout.empty, iter(fields))
    return reduced

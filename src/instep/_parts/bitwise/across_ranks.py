"""Adds up the ranks' subtree sums, in the order of the tree."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from instep._parts.bitwise.tree import TreeSum, subtrees_by_rank
from instep._parts.part import Assignment
from instep._tensors import packing
from instep._torch.tensors import flatten_dense
from instep._transport.data import DataPlane, OrderedSum

_PACKED_BELOW_BYTES, _PACK_BYTES = 256 << 10, 4 << 20
Row = Sequence[Tensor | None]  # one subtree's sum for each target, or None where it has no term


def add_up(data: DataPlane, assignment: Assignment, rows: Sequence[Row], targets: Sequence[Tensor]) -> None:
    """Write the sums of all ranks' rows to the targets. Collective.

    There is a row for each of this rank's subtrees. The targets have one dtype and device, and may appear in a row.
    """
    spans = subtrees_by_rank(assignment)
    ends = [end for own in spans for _, end in own]

    def add(terms: Sequence[Tensor]) -> Tensor:
        tree = TreeSum[Tensor](assignment[-1], 0, Tensor.add_)
        for end, term in zip(ends, terms, strict=True):
            tree.push(end, term)
        assert tree.values[0] is not None
        return tree.values[0]

    data.add_in_order(_vectors(rows, targets), list(map(len, spans)), add)


@functools.lru_cache(16)
def _packs(sizes: tuple[int, ...]) -> list[list[int]]:
    """Group the indices of tensors with these sizes in bytes. Small ones are sent together, and large ones alone."""
    small = ((index, size) for index, size in enumerate(sizes) if 0 < size < _PACKED_BELOW_BYTES)
    large = [[index] for index, size in enumerate(sizes) if size >= _PACKED_BELOW_BYTES]
    return [*packing.chunk_by_size(small, _PACK_BYTES), *large]


def _vectors(rows: Sequence[Row], targets: Sequence[Tensor]) -> Iterator[OrderedSum]:
    itemsize = targets[0].itemsize
    for indices in _packs(tuple(size * itemsize for size in map(Tensor.numel, targets))):
        pick = packing.sequence_getter(indices)
        own = pick(targets)
        flats = [_flattened(pick(row), own) for row in rows]
        if len(own) == 1 and own[0].is_contiguous():
            yield OrderedSum(flats, packing.as_real(own[0].view(-1)), lambda: None)
        else:
            total = own[0].new_empty(sum(map(Tensor.numel, own)))
            yield OrderedSum(flats, packing.as_real(total), functools.partial(_unpack, own, total))


def _flattened(row: Row, like: Sequence[Tensor]) -> Tensor:
    """Flatten a row into one tensor. An absent term is minus zero, the only number whose addition changes no bit."""
    if packing.all_present(row):
        return packing.as_real(flatten_dense(row))
    flat = like[0].new_empty(sum(map(Tensor.numel, like)))
    packing.as_real(flat).fill_(-0.0)
    packing.copy_present(packing.split_into_views(flat, [each.shape for each in like]), row)
    return packing.as_real(flat)


def _unpack(targets: Sequence[Tensor], total: Tensor) -> None:
    packing.copy_present(targets, packing.split_into_views(total, list(map(torch.Tensor.size, targets))))

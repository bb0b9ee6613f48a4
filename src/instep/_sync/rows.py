"""Collectives that the user's own code calls for, on one tensor from each rank. The ranks meet first."""

from __future__ import annotations

import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from instep._protocol.header import Claim, Header, Kind, point
from instep._sync.group import Group, Meeting
from instep._tensors import packing
from instep._torch.graphs import refuse_capture

_SMALL_BYTES = 128 << 10  # of all ranks' rows together


def gather_rows(group: Group, row: Tensor, doing: str) -> Tensor:
    """Stack every rank's `row`. Over Gloo a small one rides on the header, and so takes one collective."""
    may_ride = row.is_cpu and group.overlaps("cpu") and _is_small(group, row)
    _prepare(group, row, doing)
    with group.operation():
        row = row.detach()
        _, rows, transport = _meet(group, row, doing, offer=packing.to_bytes(row) if may_ride else b"")
        return packing.stacked(rows, like=row) if rows else transport.data.all_gather(row)


def gather_numbers(group: Group, numbers: Sequence[float], doing: str) -> list[tuple[float, ...]]:
    """Gather a few numbers from every rank. Once this is repeated, they ride on the header."""
    layout = struct.Struct(f"<{len(numbers)}d")
    own = layout.pack(*numbers)
    header = Header(point(Kind.ROWS, doing), row_bytes=Claim.of(len(own)))
    group.parts.note_collective()
    with group.operation():
        rows = group.meet(lambda: header, doing, row=own).rows or group.control.gather_bytes(own)
    return list(layout.iter_unpack(rows))


def sum_rows(group: Group, row: Tensor, doing: str) -> Tensor:
    """Add up every rank's `row`. The sum of integers is exact."""
    if _is_small(group, row) or not row.is_floating_point():
        return gather_rows(group, row, doing).sum(0)
    _prepare(group, row, doing)
    with group.operation():
        data = _meet(group, row, doing).transport.data
        mean = row.clone(memory_format=torch.contiguous_format)
        data.averager([mean.shape], mean.dtype, mean.device)([mean])
        return mean.mul_(group.control.size)


def _is_small(group: Group, row: Tensor) -> bool:
    return row.nbytes * group.control.size <= _SMALL_BYTES


def _prepare(group: Group, row: Tensor, doing: str) -> None:
    group.parts.note_collective()
    if group.link is not None:
        refuse_capture(doing, [row.device])


def _meet(group: Group, row: Tensor, doing: str, offer: bytes = b"") -> Meeting:
    here = point(Kind.ROWS, f"{doing} {list(row.shape)} {row.dtype} {row.device.type}")
    return group.meet(lambda: Header(here, row_bytes=Claim.of(len(offer))), doing, row=offer)

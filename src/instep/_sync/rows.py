"""Collectives that the user's own code calls for. The ranks meet first.

Inside a part, the ranks that have no part are first asked the same question, and answer it with nothing.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from instep._protocol.header import QUESTION, Claim, Header, Kind, point
from instep._sync.group import Group, Meeting
from instep._sync.transfer.nests import gather_nests
from instep._sync.transfer.sums import added_up, is_gathered, is_small
from instep._tensors import packing
from instep._tensors.kinds import dtype_name, dtype_named
from instep._torch.graphs import refuse_capture


def gather_rows(group: Group, row: Tensor, doing: str) -> Tensor:
    """Stack every rank's `row`. A rank with no part brings zeros."""
    _ask_for_row(group, "rows", doing, row)
    return _gather_rows(group, row, doing)


def sum_rows(group: Group, row: Tensor, doing: str) -> Tensor:
    """Add up every rank's `row`. The sum of integers is exact."""
    _ask_for_row(group, "sum", doing, row)
    return _sum_rows(group, row, doing)


def gather_values(group: Group, value: Any, doing: str) -> dict[int, Any]:
    """Give every rank's nest of tensors and plain values, by the rank's name. A rank with no part is left out."""
    _ask(group, ["values", doing])
    return {
        name: sent[0] for name, sent in zip(group.control.names, _gather(group, [value], doing), strict=True) if sent
    }


def any_flag(group: Group, flag: bool, doing: str) -> bool:
    _ask(group, ["flag", doing])
    return _any(group, flag, doing)


def gather_numbers(group: Group, numbers: Sequence[float], doing: str) -> list[tuple[float, ...]]:
    """Gather a few numbers about a batch from every rank. Once this is repeated, they ride on the header."""
    layout = struct.Struct(f"<{len(numbers)}d")
    own = layout.pack(*numbers)
    header = Header(point(Kind.BATCH, doing), row_bytes=Claim.of(len(own)))
    with group.operation():
        rows = group.meet(lambda: header, doing, row=own).rows or group.control.gather_bytes(own)
    return list(layout.iter_unpack(rows))


def answer(group: Group) -> None:
    """As a rank with no part, take part in the collective that the others have come for."""
    match next(filter(None, _hear_question(group, None))):
        case ["values", doing]:
            _gather(group, [], doing)
        case ["flag", doing]:
            _any(group, False, doing)
        case [verb, doing, shape, dtype, device]:
            zeros = torch.zeros(shape, dtype=dtype_named(dtype), device=group.device_of(device))
            (_gather_rows if verb == "rows" else _sum_rows)(group, zeros, doing)


def _ask_for_row(group: Group, verb: str, doing: str, row: Tensor) -> None:
    if group.link is not None:
        refuse_capture(doing, [row.device])
    _ask(group, [verb, doing, row.shape, dtype_name(row.dtype), row.device.type])


def _ask(group: Group, question: list[Any]) -> None:
    group.parts.note_collective(question[1])
    group.parts.admit(group, question[1])
    if group.parts.has_ranks_without_a_part(group):
        _hear_question(group, question)


def _hear_question(group: Group, own: list[Any] | None) -> list[Any]:
    with group.operation():
        group.meet(lambda: Header(QUESTION), own[1] if own else "no part")
        return group.control.gather(own)


def _gather_rows(group: Group, row: Tensor, doing: str) -> Tensor:
    """Over Gloo a small one rides on the header, and so takes one collective."""
    may_ride = row.is_cpu and group.overlaps("cpu") and is_small(row, group.control.size)
    with group.operation():
        row = row.detach()
        _, rows, transport = _meet(group, row, doing, offer=packing.to_bytes(row) if may_ride else b"")
        return packing.stacked(rows, like=row) if rows else transport.data.all_gather(row)


def _sum_rows(group: Group, row: Tensor, doing: str) -> Tensor:
    if is_gathered(row, group.control.size):
        return _gather_rows(group, row, doing).sum(0)
    with group.operation():
        return added_up(_meet(group, row, doing).transport, row)


def _gather(group: Group, value: Any, doing: str) -> list[Any]:
    with group.operation():
        return gather_nests(group.meet_at(Kind.ROWS, doing, doing).transport, value, doing, group.device_of)


def _any(group: Group, flag: bool, doing: str) -> bool:
    with group.operation():
        return group.meet_at(Kind.JOB, doing, doing, flag).decision.tally.flag


def _meet(group: Group, row: Tensor, doing: str, offer: bytes = b"") -> Meeting:
    here = point(Kind.ROWS, f"{doing} {list(row.shape)} {row.dtype} {row.device.type}")
    return group.meet(lambda: Header(here, row_bytes=Claim.of(len(offer))), doing, row=offer)

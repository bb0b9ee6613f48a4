"""Collectives that the user's own code calls for. The ranks meet first.

Inside a part, the ranks that have no part are first asked the same question, and answer it with nothing.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from instep._engine.collectives.gather_trees import gather_nests
from instep._engine.collectives.sums import added_up, is_gathered, is_small
from instep._engine.group import Exchange, ReplicaGroup
from instep._engine.runtime import runtime
from instep._protocol.header import Header
from instep._protocol.must_match import MustMatch
from instep._protocol.parts import COLLECTIVE_IN_A_PART
from instep._protocol.sync_points import SyncReason, sync_point
from instep._tensors import outlines, packing
from instep._tensors.kinds import dtype_name, dtype_named
from instep._torch.graphs import refuse_capture


def gather_rows(group: ReplicaGroup, row: Tensor, doing: str) -> Tensor:
    """Stack every rank's `row`. A rank with no part brings zeros."""
    _ask_for_row(group, "rows", doing, row)
    return _gather_rows(group, row, doing)


def sum_rows(group: ReplicaGroup, row: Tensor, doing: str) -> Tensor:
    """Add up every rank's `row`. The sum of integers is exact."""
    _ask_for_row(group, "sum", doing, row)
    return _sum_rows(group, row, doing)


def gather_values(group: ReplicaGroup, value: Any, doing: str) -> dict[int, Any]:
    """Give every rank's nest of tensors and plain values, by the rank's name. A rank with no part is left out."""
    _ask(group, ["values", doing])
    return {
        name: sent[0]
        for name, sent in zip(group.control.global_ranks, _gather(group, [value], doing), strict=True)
        if sent
    }


def gather_lists(group: ReplicaGroup, items: Sequence[Any], doing: str) -> list[Any]:
    """Join all ranks' lists, with any tensors in them on the CPU."""
    tensors: list[Tensor] = []
    form = outlines.outline(list(items), tensors, doing)
    own = outlines.filled(form, [tensor.detach().cpu() for tensor in tensors])
    return [item for theirs in gather_values(group, own, doing).values() for item in theirs]


def any_flag(group: ReplicaGroup, flag: bool, doing: str) -> bool:
    _ask(group, ["flag", doing])
    return _any(group, flag, doing)


def gather_numbers(group: ReplicaGroup, numbers: Sequence[float], doing: str) -> list[tuple[float, ...]]:
    """Gather a few numbers about a batch from every rank. Once this is repeated, they ride on the header."""
    layout = struct.Struct(f"<{len(numbers)}d")
    own = layout.pack(*numbers)
    header = Header(sync_point(SyncReason.BATCH, doing), payload_bytes=MustMatch.of(len(own)))
    with group.collective_scope():
        rows = group.exchange_headers(lambda: header, doing, payload=own).payloads or group.control.gather_bytes(own)
    return list(layout.iter_unpack(rows))


def answer(group: ReplicaGroup) -> None:
    """As a rank with no part, take part in the collective that the others have come for."""
    match next(filter(None, _hear_question(group, None))):
        case ["values", doing]:
            _gather(group, [], doing)
        case ["flag", doing]:
            _any(group, False, doing)
        case [verb, doing, shape, dtype, device]:
            zeros = torch.zeros(shape, dtype=dtype_named(dtype), device=group.device_of(device))
            (_gather_rows if verb == "rows" else _sum_rows)(group, zeros, doing)


def _ask_for_row(group: ReplicaGroup, verb: str, doing: str, row: Tensor) -> None:
    if group.link is not None:
        refuse_capture(doing, [row.device])
    _ask(group, [verb, doing, row.shape, dtype_name(row.dtype), row.device.type])


def _ask(group: ReplicaGroup, question: list[Any]) -> None:
    runtime.fault_tolerance.before_collective(question[1])
    group.check_collective(question[1])
    if (loop := group.state.loop) is not None and loop.leaves_ranks_out and loop.control is group.control:
        _hear_question(group, question)


def _hear_question(group: ReplicaGroup, own: list[Any] | None) -> list[Any]:
    with group.collective_scope():
        group.exchange_headers(lambda: Header(COLLECTIVE_IN_A_PART), own[1] if own else "no part")
        return group.control.gather(own)


def _gather_rows(group: ReplicaGroup, row: Tensor, doing: str) -> Tensor:
    """Over Gloo a small one rides on the header, and so takes one collective."""
    may_ride = row.is_cpu and group.overlaps("cpu") and is_small(row, group.control.size)
    with group.collective_scope():
        row = row.detach()
        _, rows, transport = _meet(group, row, doing, offer=packing.to_bytes(row) if may_ride else b"")
        return packing.stacked(rows, like=row) if rows else transport.data.all_gather(row)


def _sum_rows(group: ReplicaGroup, row: Tensor, doing: str) -> Tensor:
    if is_gathered(row, group.control.size):
        return _gather_rows(group, row, doing).sum(0)
    with group.collective_scope():
        return added_up(_meet(group, row, doing).transport, row)


def _gather(group: ReplicaGroup, value: Any, doing: str) -> list[Any]:
    with group.collective_scope():
        return gather_nests(group.barrier(SyncReason.COLLECTIVE, doing, doing).transport, value, doing, group.device_of)


def _any(group: ReplicaGroup, flag: bool, doing: str) -> bool:
    with group.collective_scope():
        return group.barrier(SyncReason.JOB, doing, doing, flag).decision.reduced.flag


def _meet(group: ReplicaGroup, row: Tensor, doing: str, offer: bytes = b"") -> Exchange:
    here = sync_point(SyncReason.COLLECTIVE, f"{doing} {list(row.shape)} {row.dtype} {row.device.type}")
    return group.exchange_headers(lambda: Header(here, payload_bytes=MustMatch.of(len(offer))), doing, payload=offer)

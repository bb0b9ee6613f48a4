"""Collectives on the script's own values. Each exchanges headers first, so ranks that disagree raise and do not hang.

Inside a part, the call is first announced to the ranks that have no part. Those join in with zeros, or with nothing.
`doing` names the caller, both in the header and in errors.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from instep._engine.collectives.gather_trees import gather_pytrees
from instep._engine.collectives.sums import is_small, sum_over_ranks, sums_by_gathering
from instep._engine.group import Exchange, ReplicaGroup
from instep._engine.runtime import runtime
from instep._protocol.header import Header
from instep._protocol.must_match import MustMatch
from instep._protocol.parts import COLLECTIVE_IN_A_PART
from instep._protocol.sync_points import SyncReason, sync_point
from instep._tensors import packing
from instep._tensors.kinds import dtype_from_name, dtype_name
from instep._tensors.serialization import JsonSerializer
from instep._torch.cuda_graphs import refuse_capture


def gather_stacked(group: ReplicaGroup, row: Tensor, doing: str) -> Tensor:
    """Stack every rank's tensor along a new first dimension. A rank with no part contributes zeros."""
    _announce_tensor(group, "gather", doing, row)
    return _all_gather(group, row, doing)


def sum_tensors(group: ReplicaGroup, row: Tensor, doing: str) -> Tensor:
    """Add up every rank's tensor. The sum of integers is exact."""
    _announce_tensor(group, "sum", doing, row)
    return _all_reduce(group, row, doing)


def gather_pytrees_by_rank(group: ReplicaGroup, value: Any, doing: str) -> dict[int, Any]:
    """Return every rank's pytree, by its global rank. A rank with no part is left out."""
    _announce(group, ["trees", doing])
    gathered = zip(group.control.global_ranks, _gather_trees(group, [value], doing), strict=True)
    return {rank: sent[0] for rank, sent in gathered if sent}


def gather_lists(group: ReplicaGroup, items: Sequence[Any], doing: str) -> list[Any]:
    """Concatenate all ranks' lists. Any tensors in them come back on the CPU."""
    tensors: list[Tensor] = []
    encoded = JsonSerializer(tensors).encode(list(items), doing)
    on_cpu = JsonSerializer([tensor.detach().cpu() for tensor in tensors]).decode(*encoded)
    return [item for theirs in gather_pytrees_by_rank(group, on_cpu, doing).values() for item in theirs]


def any_flag(group: ReplicaGroup, flag: bool, doing: str) -> bool:
    """Say whether the flag is true on any rank."""
    _announce(group, ["flag", doing])
    return _any(group, flag, doing)


def gather_numbers(group: ReplicaGroup, numbers: Sequence[float], doing: str) -> list[tuple[float, ...]]:
    """Gather a few numbers about a batch from every rank. Once this repeats, they are the header's payload."""
    layout = struct.Struct(f"<{len(numbers)}d")
    own = layout.pack(*numbers)
    header = Header(sync_point(SyncReason.BATCH, doing), payload_bytes=MustMatch.of(len(own)))
    with group.collective_scope():
        rows = group.exchange_headers(lambda: header, doing, payload=own).payloads or group.control.gather_bytes(own)
    return list(layout.iter_unpack(rows))


def join_announced_collective(group: ReplicaGroup) -> None:
    """On a rank with no part, join the collective that the other ranks' parts have announced."""
    match next(filter(None, _exchange_announcements(group, None))):
        case ["trees", doing]:
            _gather_trees(group, [], doing)
        case ["flag", doing]:
            _any(group, False, doing)
        case [operation, doing, shape, dtype, device_type]:
            zeros = torch.zeros(shape, dtype=dtype_from_name(dtype), device=group.device_of(device_type))
            (_all_gather if operation == "gather" else _all_reduce)(group, zeros, doing)


def _announce_tensor(group: ReplicaGroup, operation: str, doing: str, tensor: Tensor) -> None:
    if group.link is not None:
        refuse_capture(doing, [tensor.device])
    _announce(group, [operation, doing, tensor.shape, dtype_name(tensor.dtype), tensor.device.type])


def _announce(group: ReplicaGroup, call: list[Any]) -> None:
    """Check that a collective is allowed here, and describe it to any ranks that have no part."""
    doing = call[1]
    runtime.fault_tolerance.before_collective(doing)
    group.check_collective(doing)
    if (loop := group.state.loop) is not None and loop.leaves_ranks_out and loop.control is group.control:
        _exchange_announcements(group, call)


def _exchange_announcements(group: ReplicaGroup, call: list[Any] | None) -> list[Any]:
    with group.collective_scope():
        group.exchange_headers(lambda: Header(COLLECTIVE_IN_A_PART), call[1] if call else "no part")
        return group.control.gather(call)


def _all_gather(group: ReplicaGroup, tensor: Tensor, doing: str) -> Tensor:
    # Over Gloo a small tensor is the header's payload, which saves a collective.
    may_be_payload = tensor.is_cpu and group.overlaps("cpu") and is_small(tensor, group.control.world_size)
    with group.collective_scope():
        tensor = tensor.detach()
        payload = packing.to_bytes(tensor) if may_be_payload else b""
        _, payloads, transport = _exchange_headers(group, tensor, doing, payload)
        return packing.stack_from_bytes(payloads, like=tensor) if payloads else transport.data.all_gather(tensor)


def _all_reduce(group: ReplicaGroup, tensor: Tensor, doing: str) -> Tensor:
    if sums_by_gathering(tensor, group.control.world_size):
        return _all_gather(group, tensor, doing).sum(0)
    with group.collective_scope():
        return sum_over_ranks(_exchange_headers(group, tensor, doing).transport, tensor)


def _gather_trees(group: ReplicaGroup, tree: Any, doing: str) -> list[Any]:
    with group.collective_scope():
        return gather_pytrees(
            group.barrier(SyncReason.COLLECTIVE, doing, doing).transport, tree, doing, group.device_of
        )


def _any(group: ReplicaGroup, flag: bool, doing: str) -> bool:
    with group.collective_scope():
        return group.barrier(SyncReason.JOB, doing, doing, flag).decision.reduced.flag


def _exchange_headers(group: ReplicaGroup, tensor: Tensor, doing: str, payload: bytes = b"") -> Exchange:
    """Exchange headers that match only if all ranks' tensors have one shape, dtype and type of device."""
    here = sync_point(SyncReason.COLLECTIVE, f"{doing} {list(tensor.shape)} {tensor.dtype} {tensor.device.type}")
    header = Header(here, payload_bytes=MustMatch.of(len(payload)))
    return group.exchange_headers(lambda: header, doing, payload=payload)

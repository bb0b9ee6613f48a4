"""All-gathers pytrees that may differ between the ranks in structure and shape. No host waits for a device."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from instep._tensors import packing
from instep._tensors.kinds import dtype_from_name, dtype_name
from instep._tensors.serialization import JsonSerializer
from instep._transport.connect import Transport

DeviceOf = Callable[[str], torch.device]  # returns this rank's device of a type
Description = tuple[str, list[Any]]
_ALIGNMENT = 16  # bytes, so that a slice of the gathered bytes can be viewed as any dtype
# An all-gather pads each rank's bytes to the longest. Above this total, each rank broadcasts its own, in less memory.
_MOST_PADDED_BYTES = 32 * 2**20


def gather_pytrees(transport: Transport, tree: Any, sender: str, device_of: DeviceOf) -> list[Any]:
    """Return every rank's tree. `sender` names the caller in an error."""
    tensors: list[Tensor] = []
    encoded = JsonSerializer(tensors).encode(tree, sender)
    descriptions = transport.control.gather(describe(encoded, tensors))
    gathered = gather_encoded(transport, descriptions, tensors, device_of)
    return [JsonSerializer(their_tensors).decode(*theirs) for theirs, their_tensors in gathered]


def describe(encoded: Any, tensors: Sequence[Tensor]) -> Description:
    """Return all that the other ranks must know of a JSON value and its tensors, before those can be sent."""
    # As text, since `gather` returns one object for all ranks whose values are equal, and the script may modify these.
    return json.dumps(encoded), [[each.shape, dtype_name(each.dtype), each.device.type] for each in tensors]


def gather_encoded(
    transport: Transport,
    descriptions: Sequence[Description],
    tensors: Sequence[Tensor],
    device_of: DeviceOf,
    may_share: bool = False,
) -> list[tuple[Any, list[Tensor]]]:
    """Return every rank's JSON value, with copies of its tensors. If it `may_share`, this rank's need not be copies."""
    texts, specs_by_rank = zip(*descriptions, strict=True)
    received: list[dict[int, Tensor]] = [{} for _ in texts]
    for device_type in sorted({device_type for specs in specs_by_rank for *_, device_type in specs}):
        slices_by_rank = [_byte_slices(specs, device_type) for specs in specs_by_rank]
        own_slices = slices_by_rank[transport.control.rank]
        device = tensors[min(own_slices)].device if own_slices else device_of(device_type)
        width = max(_aligned(each.stop) for slices in slices_by_rank for each in slices.values())
        if width * len(texts) > _MOST_PADDED_BYTES:
            for rank, (specs, slices) in enumerate(zip(specs_by_rank, slices_by_rank, strict=True)):
                if rank == transport.control.rank:
                    theirs = {index: _contiguous(tensors[index], may_share) for index in slices}
                else:
                    theirs = {index: _empty(specs[index], device) for index in slices}
                transport.data.broadcast([tensor for tensor in theirs.values() if tensor.numel()], rank)
                received[rank] |= theirs
            continue
        own_bytes = torch.zeros(width or _ALIGNMENT, dtype=torch.uint8, device=device)
        for index, span in own_slices.items():
            if tensors[index].numel():
                own_bytes[span] = packing.as_bytes(tensors[index].detach())
        for rank, their_bytes in enumerate(transport.data.all_gather(own_bytes)):
            for index, span in slices_by_rank[rank].items():
                shape, dtype, _ = specs_by_rank[rank][index]
                received[rank][index] = their_bytes[span].view(dtype_from_name(dtype)).view(shape).clone()
    return [(json.loads(text), [found[i] for i in sorted(found)]) for text, found in zip(texts, received, strict=True)]


def _contiguous(tensor: Tensor, may_share: bool) -> Tensor:
    return tensor.detach().contiguous() if may_share else tensor.detach().clone(memory_format=torch.contiguous_format)


def _empty(spec: Any, device: torch.device) -> Tensor:
    shape, dtype, _ = spec
    return torch.empty(shape, dtype=dtype_from_name(dtype), device=device)


def _byte_slices(specs: list[Any], device_type: str) -> dict[int, slice]:
    """Lay out one rank's tensors on this type of device end to end, and return their slices by their indices."""
    slices, start = {}, 0
    for index, (shape, dtype, own_type) in enumerate(specs):
        if own_type == device_type:
            slices[index] = slice(start, start + math.prod(shape) * dtype_from_name(dtype).itemsize)
            start = _aligned(slices[index].stop)
    return slices


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT

"""Gives every rank all ranks' nests of tensors and plain values, whatever their shapes. No host waits for a device."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from instep._tensors import outlines, packing
from instep._tensors.kinds import dtype_name, dtype_named
from instep._transport.connect import Transport

DeviceOf = Callable[[str], torch.device]  # this rank's own, of a type
_ALIGNMENT = 16  # bytes, so that any dtype can view its place in a row


def gather_nests(transport: Transport, nest: Any, sender: str, device_of: DeviceOf) -> list[Any]:
    tensors: list[Tensor] = []
    form = outlines.outline(nest, tensors, sender)
    return [outlines.filled(*each) for each in gather_outlined(transport, form, tensors, device_of)]


def gather_outlined(
    transport: Transport, form: Any, tensors: Sequence[Tensor], device_of: DeviceOf
) -> list[tuple[Any, list[Tensor]]]:
    """Give each rank's outline, with copies of its tensors. Those on one type of device travel in one collective."""
    reports = transport.control.gather([form, [[t.shape, dtype_name(t.dtype), t.device.type] for t in tensors]])
    arrived: list[dict[int, Tensor]] = [{} for _ in reports]
    for kind in sorted({kind for _, specs in reports for *_, kind in specs}):
        places = [_places(specs, kind) for _, specs in reports]
        own = places[transport.control.rank]
        device = tensors[min(own)].device if own else device_of(kind)
        width = max(_aligned(place.stop) for each in places for place in each.values())
        row = torch.zeros(width or _ALIGNMENT, dtype=torch.uint8, device=device)
        for index, place in own.items():
            if tensors[index].numel():
                row[place] = packing.as_bytes(tensors[index].detach())
        rows = transport.data.all_gather(row)
        for theirs, (_, specs), data, found in zip(places, reports, rows, arrived, strict=True):
            for index, place in theirs.items():
                found[index] = data[place].view(dtype_named(specs[index][1])).view(specs[index][0]).clone()
    return [(form, [found[i] for i in sorted(found)]) for (form, _), found in zip(reports, arrived, strict=True)]


def _places(specs: list[Any], kind: str) -> dict[int, slice]:
    places, start = {}, 0
    for index, (shape, dtype, own_kind) in enumerate(specs):
        if own_kind == kind:
            places[index] = slice(start, start + math.prod(shape) * dtype_named(dtype).itemsize)
            start = _aligned(places[index].stop)
    return places


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT

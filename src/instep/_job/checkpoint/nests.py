"""Copies nests of dicts, lists and tuples, and sends them to all ranks."""

from __future__ import annotations

import copy
import io
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from instep._runtime import Group
from instep._tensors import packing


def mapped(change: Callable[[Any], Any], nest: Any) -> Any:
    """With `change` applied to each leaf. A `state_dict` keeps its `_metadata`, which pytree would drop."""
    if isinstance(nest, dict):
        result = dict(nest) if isinstance(nest, defaultdict) else copy.copy(nest)
        for key, value in nest.items():
            result[key] = mapped(change, value)
        return result
    return type(nest)(mapped(change, value) for value in nest) if type(nest) in (list, tuple) else change(nest)


def from_rank(source: int, group: Group, nest: Any) -> Any:
    """Anything that `weights_only` allows. Dense tensors travel apart from the rest, so no rank holds them twice."""
    control, data = group.transport.control, group.transport.data
    tensors: list[Tensor] = []

    def is_dense(value: Any) -> bool:
        return type(value) is Tensor and value.layout == torch.strided and not value.is_quantized

    def take_out(value: Any) -> Any:
        if not is_dense(value):
            return value
        tensors.append(torch.zeros_like(value, device="cpu") if value.is_meta else value.detach())
        return torch.empty_like(value, device="meta").requires_grad_(value.requires_grad)

    def put_in(value: Any) -> Any:
        if not is_dense(value):
            return value
        tensors.append(torch.empty_like(value, device="cpu"))
        return tensors[-1].detach().requires_grad_(value.requires_grad)

    outline = io.BytesIO()
    if control.rank == source:
        torch.save(mapped(take_out, nest), outline)
    length = control.announce(outline.tell(), source)
    sent = torch.frombuffer(bytearray(outline.getvalue().ljust(length)), dtype=torch.uint8)
    data.broadcast([sent], source)
    if control.rank != source:
        nest = mapped(put_in, torch.load(io.BytesIO(packing.to_bytes(sent)), weights_only=True))
    data.broadcast(tensors, source)
    return nest

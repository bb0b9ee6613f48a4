"""Gives all ranks one rank's nest of plain values and tensors, without pickle."""

from __future__ import annotations

from collections import Counter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from instep._tensors.kinds import dtype_name, dtype_named
from instep._torch.tensors import plain_parts, sparse_parts
from instep._transport.connect import Transport


def share(transport: Transport, nest: Any, source: int, devices: list[torch.device]) -> Any:
    """Other objects are left out. A tensor goes to the same one of `devices` as on the source, or else to the CPU."""
    is_source, tensors = transport.control.rank == source, []

    def outline(value: Any) -> Any:
        if isinstance(value, Tensor):
            tensors.extend(parts := plain_parts(value))
            device = devices.index(value.device) if value.device in devices else None
            return {"tensor": [value.shape, [[part.shape, dtype_name(part.dtype)] for part in parts], device]}
        if isinstance(value, dict):
            items = [[outline(k), outline(v)] for k, v in value.items() if _is_plain(k) and _is_plain(v)]
            return {"counter" if isinstance(value, Counter) else "dict": items}
        if isinstance(value, list | tuple):
            return {"tuple" if isinstance(value, tuple) else "list": list(map(outline, value))}
        return value.item() if isinstance(value, np.generic) else value

    def build(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        ((kind, content),) = value.items()
        if kind in ("dict", "counter"):
            return (dict if kind == "dict" else Counter)({build(key): build(item) for key, item in content})
        if kind != "tensor":
            return (tuple if kind == "tuple" else list)(map(build, content))
        shape, parts, index = content
        device = "cpu" if index is None else devices[index]
        made = [torch.zeros(size, dtype=dtype_named(dtype), device=device) for size, dtype in parts]
        tensor = torch.sparse_coo_tensor(made[0], made[1], shape, check_invariants=False) if made[1:] else made[0]
        tensors.extend(sparse_parts(tensor) if tensor.is_sparse else made)
        return tensor

    outlined = transport.control.announce(outline(nest) if is_source else None, source)
    result = nest if is_source else build(outlined)
    transport.data.broadcast(tensors, source)
    return result


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    if isinstance(value, Tensor):
        return type(value) is Tensor and value.layout in (torch.strided, torch.sparse_coo)
    return isinstance(value, bool | int | float | str | dict | np.bool_ | np.integer | np.floating | None)

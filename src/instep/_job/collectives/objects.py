"""Gathers what is no tensor of one shape, such as generated text. It travels as JSON, and never as a pickle."""

from __future__ import annotations

import base64
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from instep._api import group_of
from instep._base.errors import ArgumentTypeError
from instep._runtime import Kind, runtime
from instep._tensors import packing
from instep._tensors.kinds import dtype_name, dtype_named
from instep._torch.autograd import untraced

_COLLECTIONS = {"list": list, "tuple": tuple, "set": set}


@untraced
def gather_objects(items: Sequence[Any], *, process_group: dist.ProcessGroup | None = None) -> list[Any]:
    """Join all ranks' lists, in the order of the ranks. Collective.

    An item is a number, a string, a tensor of any shape, or a list, tuple or dict of them. Tensors come to the CPU.
    """
    if not isinstance(items, list | tuple):
        raise ArgumentTypeError(f"instep.gather_objects got a {type(items).__name__}.\nPass a list, such as [value].")
    own, group = [] if runtime.parts.is_stand_in else list(map(_to_json, items)), group_of(process_group)
    runtime.parts.note_collective()
    with group.operation():
        group.meet_at(Kind.JOB, "instep.gather_objects", "objects")
        return [_from_json(item) for of_rank in group.control.gather(own) for item in of_rank]


def _to_json(value: Any) -> Any:
    if isinstance(value, np.generic):
        return _to_json(value.item())
    if isinstance(value, bool | int | float | str | None):
        return value
    if isinstance(value, bytes):
        return ["bytes", base64.b64encode(value).decode()]
    if isinstance(value, np.ndarray):
        return ["array", _to_json(torch.from_numpy(value.copy()))]
    if isinstance(value, Tensor):
        data = packing.to_bytes(value.detach().cpu()) if value.numel() else b""
        return ["tensor", [list(value.shape), dtype_name(value.dtype), _to_json(data)]]
    if isinstance(value, dict):
        return ["dict", [[_to_json(key), _to_json(item)] for key, item in value.items()]]
    for name, kind in _COLLECTIONS.items():
        if isinstance(value, kind):
            return [name, list(map(_to_json, value))]
    raise ArgumentTypeError(
        f"instep.gather_objects cannot send a {type(value).__name__}.\n"
        "Pass numbers, strings, tensors, and lists, tuples or dicts of them."
    )


def _from_json(value: Any) -> Any:
    match value:
        case ["bytes", text]:
            return base64.b64decode(text)
        case ["array", tensor]:
            return _from_json(tensor).numpy()
        case ["tensor", [shape, dtype, text]]:
            if not (data := bytearray(_from_json(text))):
                return torch.empty(shape, dtype=dtype_named(dtype), device="cpu")
            return torch.frombuffer(data, dtype=dtype_named(dtype)).view(shape)
        case ["dict", pairs]:
            return {_from_json(key): _from_json(item) for key, item in pairs}
        case [name, items]:
            return _COLLECTIONS[name](map(_from_json, items))
    return value

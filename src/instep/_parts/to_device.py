"""Moves a part's data to a device. It handles the kinds of data that a DataLoader can pin, and dataclasses.

Tensors are pinned here, and not by the DataLoader. Its pinning raises for tensors that are expanded or on the device,
pins the gaps in a strided view too, and runs on a thread whose calls would break the capture of a CUDA graph.
"""

from __future__ import annotations

import copy
import functools
import inspect
from collections import UserDict
from typing import Any

import torch
from torch import Tensor

from instep._tensors import pytree

# A non-blocking copy to the CPU may be read too early. One to MPS reads its source later, even if that has been freed.
_NEED_BLOCKING_COPIES = ("cpu", "mps")
_MAX_PINNED_BYTES = 1 << 30  # of one tensor, since torch keeps pinned memory until the process ends


def move_to_device(data: Any, device: torch.device | None, pin: bool = True) -> Any:
    """Return the data on that device, in containers of the same classes. The copies do not block, where that is safe.

    With `pin`, tensors go to an accelerator through pinned memory, since a copy from pageable memory may block anyway.
    """
    if device is None or isinstance(data, str | bytes | int | float | range):
        return data
    if isinstance(data, Tensor) or callable(getattr(data, "to", None)):
        if device.type in _NEED_BLOCKING_COPIES or not (isinstance(data, Tensor) or _takes_non_blocking(data.to)):
            result = data.to(device)
        else:
            data = _pinned(data) if pin and _is_accelerator(device) else data
            result = data.to(device, non_blocking=True)
        return data if result is None else result
    if pytree.is_container(data):
        return pytree.map_children(functools.partial(move_to_device, device=device, pin=pin), data)
    if hasattr(data, "pin_memory") and hasattr(data, "__dict__"):  # a custom batch class, as in the DataLoader's docs
        result = copy.copy(data)
        vars(result).update(move_to_device(vars(data), device, pin))
        return result
    return data


def _takes_non_blocking(to: Any) -> bool:
    parameters = inspect.signature(to).parameters.values() if inspect.ismethod(to) else ()
    return any(each.name == "non_blocking" or each.kind == each.VAR_KEYWORD for each in parameters)


def _is_accelerator(device: torch.device) -> bool:
    accelerator = torch.accelerator.current_accelerator()
    return accelerator is not None and accelerator.type == device.type


def _pinned(data: Any) -> Any:
    """Return a pinned copy of a plain dense CPU tensor, or of a `UserDict` of them. Return anything else as it is."""
    if isinstance(data, UserDict):  # as what Hugging Face's tokenizers and collators return
        result = copy.copy(data)
        result.data = {key: _pinned(value) for key, value in data.data.items()}
        return result
    if type(data) is not Tensor or not data.is_cpu or data.layout != torch.strided:
        return data
    if data.is_nested or data.is_quantized or data.requires_grad or data.nbytes > _MAX_PINNED_BYTES or data.is_pinned():
        return data
    try:
        # Unlike `pin_memory()`, this takes room for the elements alone, with the strides that `to` would give them.
        pinned = torch.empty_like(data, pin_memory=True)
    except RuntimeError:  # the accelerator has no pinned memory, or the host has none left
        return data
    return pinned.copy_(data)

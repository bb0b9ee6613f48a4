"""Moves a part's data to a device. It handles the kinds of data that a DataLoader can pin, and dataclasses."""

from __future__ import annotations

import copy
import functools
import inspect
from typing import Any

import torch
from torch import Tensor

from instep._tensors import pytree


def move_to_device(data: Any, device: torch.device | None) -> Any:
    """Return the data on that device, in containers of the same classes. The copies do not block."""
    if device is None or isinstance(data, str | bytes | int | float | range):
        return data
    if isinstance(data, Tensor) or callable(getattr(data, "to", None)):
        blocks = device.type == "cpu" or not (isinstance(data, Tensor) or _takes_non_blocking(data.to))
        result = data.to(device) if blocks else data.to(device, non_blocking=True)
        return data if result is None else result
    if pytree.is_container(data):
        return pytree.map_children(functools.partial(move_to_device, device=device), data)
    if hasattr(data, "pin_memory") and hasattr(data, "__dict__"):  # a custom batch class, as in the DataLoader's docs
        result = copy.copy(data)
        vars(result).update(move_to_device(vars(data), device))
        return result
    return data


def _takes_non_blocking(to: Any) -> bool:
    parameters = inspect.signature(to).parameters.values() if inspect.ismethod(to) else ()
    return any(each.name == "non_blocking" or each.kind == each.VAR_KEYWORD for each in parameters)

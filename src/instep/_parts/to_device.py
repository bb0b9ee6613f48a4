"""Moves a part's data to a device. It knows the kinds of data that a DataLoader can pin, and dataclasses."""

from __future__ import annotations

import contextlib
import copy
import inspect
from collections.abc import Mapping, MutableMapping, MutableSequence, Sequence
from typing import Any

import torch
from torch import Tensor

from instep._tensors import outlines


def moved(data: Any, device: torch.device | None) -> Any:
    """Give the data on that device, in the same classes, without waiting for it."""
    if device is None or isinstance(data, str | bytes | int | float | range):
        return data
    if isinstance(data, Tensor) or callable(getattr(data, "to", None)):
        may_wait = device.type == "cpu" or not (isinstance(data, Tensor) or _takes_non_blocking(data.to))
        result = data.to(device) if may_wait else data.to(device, non_blocking=True)
        return data if result is None else result
    if isinstance(data, Mapping):
        return _like_mapping(data, {key: moved(value, device) for key, value in data.items()})
    if isinstance(data, Sequence):
        return _like_sequence(data, [moved(item, device) for item in data])
    if outlines.is_record(data):
        return outlines.record_of(type(data), moved(outlines.fields_of(data), device))
    if hasattr(data, "pin_memory") and hasattr(data, "__dict__"):  # a class for a batch, as in the DataLoader's docs
        result = copy.copy(data)
        vars(result).update(moved(vars(data), device))
        return result
    return data


def _takes_non_blocking(to: Any) -> bool:
    parameters = inspect.signature(to).parameters.values() if inspect.ismethod(to) else ()
    return any(each.name == "non_blocking" or each.kind == each.VAR_KEYWORD for each in parameters)


def _like_mapping(original: Any, items: dict[Any, Any]) -> Any:
    if isinstance(original, MutableMapping):
        result = copy.copy(original)
        if not isinstance(original, dict):  # it may keep its items in an attribute, which the copy shares
            vars(result).update({name: copy.copy(each) for name, each in vars(result).items() if type(each) is dict})
        for key, item in items.items():
            result[key] = item
        return result
    with contextlib.suppress(TypeError):
        return type(original)(items)
    return items


def _like_sequence(original: Any, items: list[Any]) -> Any:
    if hasattr(original, "_make"):
        return original._make(items)
    if isinstance(original, MutableSequence):
        result = copy.copy(original)
        for place, item in enumerate(items):
            result[place] = item
        return result
    with contextlib.suppress(TypeError):
        return type(original)(items)
    return items

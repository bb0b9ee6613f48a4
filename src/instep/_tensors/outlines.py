"""Splits a value into its tensors and an outline of the rest, which fits in JSON. So nothing travels as a pickle."""

from __future__ import annotations

import base64
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from instep._base.classes import name_of, subclass_named
from instep._base.errors import ArgumentTypeError


def outline(value: Any, tensors: list[Tensor], sender: str) -> Any:
    """Give the outline, and add the value's tensors to the list."""

    def of(item: Any) -> Any:
        if isinstance(item, np.generic):
            return of(item.item())
        if isinstance(item, bool | int | float | str | None):
            return item
        if isinstance(item, bytes):
            return ["bytes", base64.b64encode(item).decode()]
        if isinstance(item, np.ndarray):
            is_numeric = item.dtype.kind in "biufc"
            return ["array", of(torch.from_numpy(item.copy()) if is_numeric else item.tolist())]
        if isinstance(item, Tensor) and item.layout == torch.strided and not (item.is_nested or item.is_quantized):
            tensors.append(item)
            return ["tensor", len(tensors) - 1]
        if isinstance(item, Mapping):
            return ["dict", _kind_of(item, dict), [[of(key), of(each)] for key, each in item.items()]]
        if isinstance(item, tuple):
            return ["tuple", _kind_of(item, tuple), list(map(of, item))]
        if isinstance(item, list | set):
            return ["list" if isinstance(item, list) else "set", list(map(of, item))]
        raise ArgumentTypeError(
            f"{sender} cannot send a {'tensor that is not dense' if isinstance(item, Tensor) else type(item).__name__}."
            "\nPass numbers, strings, dense tensors, arrays, and lists, tuples or dicts of them."
        )

    return of(value)


def _kind_of(container: object, base: type) -> str:
    return "" if type(container) is base else name_of(type(container))


def filled(form: Any, tensors: Sequence[Tensor]) -> Any:
    """Give the value that has this outline and these tensors."""

    def of(item: Any) -> Any:
        match item:
            case ["bytes", text]:
                return base64.b64decode(text)
            case ["array", content]:
                return values.numpy() if isinstance(values := of(content), Tensor) else np.array(values)
            case ["tensor", index]:
                return tensors[index]
            case ["dict", kind, pairs]:
                return dict_of(kind and subclass_named(dict, kind), {of(key): of(each) for key, each in pairs})
            case ["tuple", kind, items]:
                return tuple_of(kind and subclass_named(tuple, kind), list(map(of, items)))
            case [kind, items]:
                return (list if kind == "list" else set)(map(of, items))
        return item

    return of(form)


def tuple_of(kind: Any, items: list[Any]) -> Any:
    """Make a named tuple, a result such as `topk`'s, or else a plain tuple."""
    if hasattr(kind, "_make"):
        return kind._make(items)
    return kind(items) if hasattr(kind, "n_fields") else tuple(items)


def dict_of(kind: Any, items: dict[Any, Any]) -> Any:
    """Make an `OrderedDict`, or a model's output that is a dataclass too, or else a plain dict."""
    if hasattr(kind, "__dataclass_fields__"):
        return kind(**items)
    return OrderedDict(items) if kind is OrderedDict else items

"""Splits a value into its tensors and an outline of the rest, which fits in JSON. So nothing travels as a pickle."""

from __future__ import annotations

import ast
import base64
import dataclasses
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from numpy.lib.format import descr_to_dtype, dtype_to_descr
from torch import Tensor

from instep._utils.classes import name_of, subclass_named
from instep._utils.errors import ArgumentTypeError

_PLAIN = (bool, int, float, str, type(None))
_dataclasses: dict[tuple[str, ...], type] = {}  # by their names and fields, since a search of all classes is slow


def outline(value: Any, tensors: list[Tensor], sender: str) -> Any:
    """Give the outline, and add the value's tensors to the list."""

    def refuse(what: str, path: str) -> NoReturn:
        raise ArgumentTypeError(
            f"{sender} cannot send a {what}{f' at {path}' if path else ''}.\nPass numbers, strings, dense tensors, "
            "arrays, and lists, tuples, dicts or dataclasses of them."
        )

    def of_each(items: Any, path: str) -> list[Any]:
        return [each if type(each) in _PLAIN else of(each, f"{path}[{place}]") for place, each in enumerate(items)]

    def of_array(array: Any, path: str) -> Any:
        if isinstance(array, np.ma.MaskedArray):
            return ["masked", of_each([array.data, np.ma.getmaskarray(array), array.fill_value], path)]
        if type(array) not in (np.ndarray, np.memmap) or (array.dtype.hasobject and array.dtype != object):
            refuse(f"{type(array).__name__} of {array.dtype}", path)
        if array.dtype == object:
            return ["objects", array.shape, of_each(array.flat, f"{path}.flat")]
        content = torch.from_numpy(np.frombuffer(array.tobytes(), np.uint8).copy())
        return ["array", array.shape, repr(dtype_to_descr(array.dtype)), of(content, path)]

    def of(item: Any, path: str) -> Any:
        if isinstance(item, np.generic):
            is_plain = item.dtype.kind in "biufSU" and not isinstance(item.item(), np.generic)
            return of(item.item(), path) if is_plain else ["scalar", of_array(np.asarray(item), path)]
        if isinstance(item, _PLAIN):
            return item
        if isinstance(item, bytes):
            return ["bytes", base64.b64encode(item).decode()]
        if isinstance(item, np.ndarray):
            return of_array(item, path)
        if isinstance(item, Tensor):
            if item.layout != torch.strided or item.is_nested or item.is_quantized:
                refuse("tensor that is not dense", path)
            tensors.append(item)
            return ["tensor", len(tensors) - 1]
        if isinstance(item, Mapping):
            pairs = [[of(key, path), of(each, f"{path}[{key!r}]")] for key, each in item.items()]
            return ["dict", _kind_of(item, dict), pairs]
        if isinstance(item, tuple):
            return ["tuple", _kind_of(item, tuple), of_each(item, path)]
        if isinstance(item, list | set):
            return ["list" if isinstance(item, list) else "set", of_each(item, path)]
        if is_record(item):
            fields = fields_of(item)
            _dataclasses[(name_of(type(item)), *fields)] = type(item)
            return ["record", name_of(type(item)), {name: of(each, f"{path}.{name}") for name, each in fields.items()}]
        refuse(type(item).__name__, path)

    return of(value, "")


def is_record(value: object) -> bool:
    """Say whether it is an instance of a dataclass, and no mapping, as the outputs of Hugging Face's models are."""
    return dataclasses.is_dataclass(value) and not isinstance(value, type | Mapping)


def fields_of(record: Any) -> dict[str, Any]:
    """Give a dataclass's fields, and any attribute that it has gained."""
    names = (field.name for field in dataclasses.fields(record) if hasattr(record, field.name))
    return {name: getattr(record, name) for name in names} | getattr(record, "__dict__", {})


def record_of(kind: type, fields: Mapping[str, Any]) -> Any:
    """Make an instance of a dataclass. Its `__post_init__` has had its effect on these values already."""
    record: object = object.__new__(kind)
    for name, value in fields.items():
        object.__setattr__(record, name, value)
    return record


def _dataclass_named(name: str, fields: Sequence[str]) -> type:
    """A rank without a part may never have defined it, and then gets a likeness."""
    if (key := (name, *fields)) not in _dataclasses:
        _dataclasses[key] = subclass_named(object, name) or dataclasses.make_dataclass(name.rpartition(".")[2], fields)
    return _dataclasses[key]


def _kind_of(container: object, base: type) -> str:
    return "" if type(container) is base else name_of(type(container))


def filled(form: Any, tensors: Sequence[Tensor]) -> Any:
    """Give the value that has this outline and these tensors."""

    def of(item: Any) -> Any:
        match item:
            case ["bytes", text]:
                return base64.b64decode(text)
            case ["array", shape, dtype, content]:
                return np.ndarray(shape, descr_to_dtype(ast.literal_eval(dtype)), of(content).numpy().copy())
            case ["objects", shape, items]:
                return np.fromiter(map(of, items), object, len(items)).reshape(shape)
            case ["masked", [data, mask, fill_value]]:
                return np.ma.MaskedArray(of(data), of(mask), fill_value=of(fill_value))
            case ["scalar", array]:
                return of(array)[()]
            case ["record", name, fields]:
                return record_of(_dataclass_named(name, list(fields)), {key: of(each) for key, each in fields.items()})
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

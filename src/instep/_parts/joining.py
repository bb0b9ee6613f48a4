"""Makes the whole batch's result of its parts' results. Every rank has them all, and so raises alike."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn, Protocol

import numpy as np
import torch
from torch import Tensor

from instep._tensors import outlines
from instep._tensors.nests import mapped
from instep._utils.errors import ArgumentError


class Joiner(Protocol):
    def __call__(self, whole: Tensor, pieces: Sequence[Tensor]) -> Tensor:
        """Tie a tensor to the graphs of the pieces that it is made of, end to end."""


def joined(parts: Sequence[Any], tie: Joiner, sender: str) -> Any:
    def refuse(path: str, fault: str, fix: str) -> NoReturn:
        raise ArgumentError(f"{sender} cannot join the parts' results{f' at {path}' if path else ''}: {fault}.\n{fix}")

    def join(items: Sequence[Any], path: str, step: str = "{}[{!r}]") -> Any:
        items = [item for item in items if item is not None]
        if not items:
            return None
        if len(kinds := list(dict.fromkeys(map(_kind, items)))) > 1:
            refuse(path, f"one is {kinds[0]}, and another {kinds[1]}", "Return the same kind of thing for each part.")
        first = items[0]
        if isinstance(first, Tensor | np.ndarray):
            if len(shapes := list(dict.fromkeys(item.shape[1:] for item in items))) > 1:
                fault = f"their rows have the shapes {list(shapes[0])} and {list(shapes[1])}"
                refuse(path, fault, "Pad them to one shape, or return a list of the rows, such as list(tensor).")
            if isinstance(first, np.ndarray):
                return _joined_arrays(items)
            return tie(torch.cat(items) if first.dim() else torch.stack(items), items)
        if outlines.is_record(first):
            fields = join(list(map(outlines.fields_of, items)), path, "{}.{}")
            return outlines.record_of(type(first), fields)
        if isinstance(first, tuple):
            if _is_more_than_its_items(first):
                fault = f"a {type(first).__name__} is more than its items side by side"
                refuse(path, fault, "Return plain tensors, or put it in a list, which then has one for each part.")
            columns = enumerate(zip(*items, strict=True))
            return outlines.tuple_of(type(first), [join(column, f"{path}[{place}]") for place, column in columns])
        if isinstance(first, dict):
            keys = dict.fromkeys(key for item in items for key in item)
            columns_by_key = {key: join([item.get(key) for item in items], step.format(path, key)) for key in keys}
            return outlines.dict_of(type(first), columns_by_key)
        if isinstance(first, set):
            return set().union(*items)
        return tied([each for item in items for each in item] if isinstance(first, list) else items)

    def tied(nest: Any) -> Any:
        def leaf(value: Any) -> Any:
            if isinstance(value, tuple):  # a named one
                return outlines.tuple_of(type(value), tied(list(value)))
            if outlines.is_record(value):
                return outlines.record_of(type(value), tied(outlines.fields_of(value)))
            return tie(value, [value]) if isinstance(value, Tensor) else value

        return mapped(leaf, nest)

    return join(parts, "")


def _joined_arrays(arrays: Sequence[Any]) -> Any:
    if (masked := next((each for each in arrays if isinstance(each, np.ma.MaskedArray)), None)) is None:
        return np.concatenate(arrays) if arrays[0].ndim else np.stack(arrays)
    data, masks = ([part(each) for each in arrays] for part in (np.ma.getdata, np.ma.getmaskarray))
    return np.ma.MaskedArray(_joined_arrays(data), _joined_arrays(masks), fill_value=masked.fill_value)


def _is_more_than_its_items(value: tuple[Any, ...]) -> bool:
    """Say whether a named tuple has a constructor of its own, by which its items belong together."""
    return any(
        "__new__" in vars(kind) and "_fields" not in vars(kind) and hasattr(kind, "_make")
        for kind in type(value).__mro__
    )


def _kind(item: Any) -> str:
    if isinstance(item, Tensor):
        return f"a {'tensor' if item.dim() else 'scalar tensor'} on {item.device.type}"
    if isinstance(item, np.ndarray):
        # Numpy would join numbers and strings, say, by turning the numbers into strings.
        content = "numbers" if item.dtype.kind in "biufc" else "strings" if item.dtype.kind in "SU" else item.dtype
        return f"{'an' if item.ndim else 'a scalar'} array of {content}"
    if outlines.is_record(item):
        return f"a {type(item).__name__}"
    if isinstance(item, tuple):
        return f"a tuple of {len(item)}"
    return next((f"a {kind.__name__}" for kind in (dict, list, set) if isinstance(item, kind)), "a number or a string")

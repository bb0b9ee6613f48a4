"""Finds the tensors in a part's data or result, and the name of one that a part has left behind."""

from __future__ import annotations

import types
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from instep._parts.purity.marks import Mark, Table
from instep._torch.tensors import module_tables
from instep._utils.classes import all_instances

_DEEPEST = 8
_NO_DATA = (type, types.ModuleType, types.FunctionType, types.MethodType, nn.Module)


def tensors_in(value: Any, path: str = "", depth: int = 0) -> Iterator[tuple[str, Tensor]]:
    """Go through the tensors in containers and in the attributes of objects, each with the code that leads to it."""
    if isinstance(value, Tensor):
        yield path, value
    elif depth < _DEEPEST and not isinstance(value, (str, int, float, *_NO_DATA)):
        for step, item in _items_of(value):
            yield from tensors_in(item, path + step, depth + 1)


def _items_of(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        return ((f"[{key!r}]", item) for key, item in value.items())
    if isinstance(value, list | tuple):
        return ((f"[{place}]", item) for place, item in enumerate(value))
    slots = [name for name in getattr(value, "__dataclass_fields__", ()) if hasattr(value, name)]
    attributes = {name: getattr(value, name) for name in slots} or getattr(value, "__dict__", {})
    return ((f".{name}", item) for name, item in attributes.items() if not name.startswith("_parent"))


def name_of_leftover(table: Table, leftover: Mark) -> str:
    """Name the module's attribute that holds it, or that the same line has since assigned anew. This is slow."""
    holders = []
    for module in all_instances(nn.Module):
        if not hasattr(module, "_buffers"):  # its constructor has failed
            continue
        parameters, buffers, _ = module_tables(module)
        own = {name: value for name, value in vars(module).items() if value is not parameters and value is not buffers}
        for name, value in (*own.items(), *parameters.items(), *buffers.items()):
            for path, tensor in tensors_in(value, name, _DEEPEST - 1):
                for mark in memory.marks() if (memory := table.find(tensor)) else ():
                    if mark is leftover or (mark.line == leftover.line and mark.origin.leftover):
                        holders.append((mark is not leftover, f"{path} of {type(module).__name__}"))
    return min(holders)[1] if holders else ""

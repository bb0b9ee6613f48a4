"""Searches Python objects for tensors: those in a part's data or result, and the attribute that holds a leak."""

from __future__ import annotations

import types
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from instep._parts.purity.taint import HistoryTable, WriteRecord
from instep._torch.tensors import module_dicts
from instep._utils.classes import all_instances

_MAX_DEPTH = 8
_NOT_SEARCHED = (str, int, float, type, types.ModuleType, types.FunctionType, types.MethodType, nn.Module)


def named_tensors_in(value: Any, path: str = "", depth: int = 0) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors in containers and in objects' attributes, each with its path, such as `part['x'].ids`."""
    if isinstance(value, Tensor):
        yield path, value
    elif depth < _MAX_DEPTH and not isinstance(value, _NOT_SEARCHED):
        for accessor, child in _children(value):
            yield from named_tensors_in(child, path + accessor, depth + 1)


def _children(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        return ((f"[{key!r}]", child) for key, child in value.items())
    if isinstance(value, list | tuple):
        return ((f"[{index}]", child) for index, child in enumerate(value))
    field_names = [name for name in getattr(value, "__dataclass_fields__", ()) if hasattr(value, name)]
    attributes = {name: getattr(value, name) for name in field_names} or getattr(value, "__dict__", {})
    return ((f".{name}", child) for name, child in attributes.items() if not name.startswith("_parent"))


def name_of_leak(table: HistoryTable, leak: WriteRecord) -> str:
    """Name the module attribute that holds the leaked values, or else one that the same line has assigned since.

    Return "" if there is neither. This is slow, and only for an error message.
    """
    holders, reassigned = [], []
    for name, tensor in _tensors_of_all_modules():
        history = table.find(tensor)
        for write in history.writes() if history else ():
            if write is leak:
                holders.append(name)
            elif write.line == leak.line and write.taint.leak:
                reassigned.append(name)
    return min(holders or reassigned, default="")


def _tensors_of_all_modules() -> Iterator[tuple[str, Tensor]]:
    for module in all_instances(nn.Module):
        if not hasattr(module, "_buffers"):  # its constructor has failed
            continue
        parameters, buffers, _ = module_dicts(module)
        plain = {
            name: value for name, value in vars(module).items() if value is not parameters and value is not buffers
        }
        for name, value in (*plain.items(), *parameters.items(), *buffers.items()):
            for path, tensor in named_tensors_in(value, name, _MAX_DEPTH - 1):
                yield f"{path} of {type(module).__name__}", tensor

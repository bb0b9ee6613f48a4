"""Joins the results of a batch's parts into the whole batch's result.

Every rank has all parts' results by now, so an error here is raised on all ranks alike.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from instep._tensors import pytree
from instep._utils.errors import ArgumentError

# Takes a tensor and those that it was concatenated from, and returns it with a graph that leads back to theirs.
AttachGraph = Callable[[Tensor, Sequence[Tensor]], Tensor]


def join_results(results: Sequence[Any], attach_graph: AttachGraph, sender: str) -> Any:
    """Concatenate tensors, arrays and lists, and join tuples, dicts and dataclasses item by item.

    Scalar tensors are stacked, sets are united, and numbers and strings come back as a list. None is left out.
    """

    def refuse(path: str, problem: str, fix: str) -> NoReturn:
        where = f" at {path}" if path else ""
        raise ArgumentError(f"{sender} cannot join the parts' results{where}: {problem}.\n{fix}")

    def join(values: Sequence[Any], path: str) -> Any:
        values = [value for value in values if value is not None]
        if not values:
            return None
        if len(kinds := list(dict.fromkeys(map(_describe_kind, values)))) > 1:
            refuse(path, f"one is {kinds[0]}, and another {kinds[1]}", "Return the same kind of thing for each part.")
        first = values[0]
        if isinstance(first, Tensor | np.ndarray):
            if len(shapes := list(dict.fromkeys(value.shape[1:] for value in values))) > 1:
                problem = f"their rows have the shapes {list(shapes[0])} and {list(shapes[1])}"
                refuse(path, problem, "Pad them to one shape, or return a list of the rows, such as list(tensor).")
            if isinstance(first, np.ndarray):
                return _join_arrays(values)
            return attach_graph(torch.cat(values) if first.dim() else torch.stack(values), values)
        if pytree.is_dataclass_instance(first):
            by_name = _by_key([pytree.attributes_of(value) for value in values])
            return pytree.new_dataclass(type(first), {name: join(each, f"{path}.{name}") for name, each in by_name})
        if isinstance(first, tuple):
            if _has_own_constructor(first):
                problem = f"a {type(first).__name__} is more than its items side by side"
                refuse(path, problem, "Return plain tensors, or put it in a list, which then has one for each part.")
            by_index = enumerate(zip(*values, strict=True))
            return pytree.new_tuple(type(first), [join(each, f"{path}[{index}]") for index, each in by_index])
        if isinstance(first, dict):
            return pytree.new_dict(type(first), {key: join(each, f"{path}[{key!r}]") for key, each in _by_key(values)})
        if isinstance(first, set):
            return set().union(*values)
        return with_graphs([item for value in values for item in value] if isinstance(first, list) else values)

    def with_graphs(tree: Any) -> Any:
        """Attach the graph of each tensor in a tree that is passed on as it is."""
        if pytree.is_container(tree):
            return pytree.map_children(with_graphs, tree)
        return attach_graph(tree, [tree]) if isinstance(tree, Tensor) else tree

    return join(results, "")


def _by_key(dicts: Sequence[dict[Any, Any]]) -> list[tuple[Any, list[Any]]]:
    """Pair each key of any of the dicts with every dict's value for it, or None."""
    keys = dict.fromkeys(key for each in dicts for key in each)
    return [(key, [each.get(key) for each in dicts]) for key in keys]


def _join_arrays(arrays: Sequence[Any]) -> Any:
    masked = next((each for each in arrays if isinstance(each, np.ma.MaskedArray)), None)
    if masked is None:
        return np.concatenate(arrays) if arrays[0].ndim else np.stack(arrays)
    data = _join_arrays([np.ma.getdata(each) for each in arrays])
    mask = _join_arrays([np.ma.getmaskarray(each) for each in arrays])
    return np.ma.MaskedArray(data, mask, fill_value=masked.fill_value)


def _has_own_constructor(value: tuple[Any, ...]) -> bool:
    """Say whether a named tuple overrides `__new__`, as `PackedSequence` does. Its items then depend on each other."""
    return any(
        "__new__" in vars(cls) and "_fields" not in vars(cls) and hasattr(cls, "_make") for cls in type(value).__mro__
    )


def _describe_kind(value: Any) -> str:
    """Describe a value for an error message. Only values with the same description can be joined."""
    if isinstance(value, Tensor):
        return f"a {'tensor' if value.dim() else 'scalar tensor'} on {value.device.type}"
    if isinstance(value, np.ndarray):
        # Numpy would join numbers and strings, say, by turning the numbers into strings.
        content = "numbers" if value.dtype.kind in "biufc" else "strings" if value.dtype.kind in "SU" else value.dtype
        return f"{'an' if value.ndim else 'a scalar'} array of {content}"
    if pytree.is_dataclass_instance(value):
        return f"a {type(value).__name__}"
    if isinstance(value, tuple):
        return f"a tuple of {len(value)}"
    return next((f"a {cls.__name__}" for cls in (dict, list, set) if isinstance(value, cls)), "a number or a string")

"""Walks and rebuilds pytrees, which are nested containers with tensors and other values as their leaves.

`torch.utils._pytree` would not do here: it treats dataclasses and subclasses of dict as leaves unless they are
registered for the whole process, drops the `_metadata` of a `state_dict`, and imports modules as it loads a spec.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Mapping, MutableMapping, MutableSequence, Sequence
from typing import Any

# Whole trees of dicts, lists and plain tuples, such as a `state_dict`. Anything else is a leaf.


def tree_leaves(tree: Any) -> list[Any]:
    leaves: list[Any] = []
    tree_map(leaves.append, tree)
    return leaves


def tree_map(function: Callable[[Any], Any], tree: Any) -> Any:
    """Return a copy of the tree, with `function` applied to each leaf."""
    return tree_map_with(lambda leaf, _: function(leaf), tree, None)


def tree_map_with(function: Callable[[Any, Any], Any], tree: Any, other: Any) -> Any:
    """Like `tree_map`, but also pass `function` what the tree `other` has in the leaf's place, or None."""
    if isinstance(tree, dict):
        others = other if isinstance(other, dict) else {}
        children = {key: tree_map_with(function, child, others.get(key)) for key, child in tree.items()}
        # A defaultdict becomes a dict, which `torch.load(weights_only=True)` opens.
        return children if isinstance(tree, defaultdict) else _mapping_like(tree, children)
    if type(tree) in (list, tuple):
        has_same_length = isinstance(other, list | tuple) and len(other) == len(tree)
        pairs = zip(tree, other if has_same_length else [None] * len(tree), strict=True)
        return type(tree)(tree_map_with(function, *pair) for pair in pairs)
    return function(tree, other)


# One level of any container: a mapping, a sequence or a dataclass.


def is_container(value: object) -> bool:
    if isinstance(value, (int, float, str, bytes, range)):
        return False
    return isinstance(value, (Mapping, Sequence)) or is_dataclass_instance(value)


def is_dataclass_instance(value: object) -> bool:
    """Say whether it is a dataclass and not also a mapping, as the outputs of Hugging Face's models are."""
    return dataclasses.is_dataclass(value) and not isinstance(value, type | Mapping)


def map_children(function: Callable[[Any], Any], container: Any) -> Any:
    """Return a container of the same class, with `function` applied to each of its direct children."""
    if isinstance(container, Mapping):
        return _mapping_like(container, {key: function(child) for key, child in container.items()})
    if isinstance(container, Sequence):
        return _sequence_like(container, list(map(function, container)))
    return new_dataclass(type(container), map_children(function, attributes_of(container)))


def attributes_of(instance: Any) -> dict[str, Any]:
    """Return a dataclass's fields, followed by any other attribute that it has gained."""
    names = (field.name for field in dataclasses.fields(instance))
    fields = {name: getattr(instance, name) for name in names if hasattr(instance, name)}
    return fields | {name: value for name, value in getattr(instance, "__dict__", {}).items() if name not in fields}


def _mapping_like(original: Any, children: dict[Any, Any]) -> Any:
    if type(original) is dict:
        return children
    if isinstance(original, MutableMapping):
        result = copy.copy(original)  # which keeps attributes, such as the `_metadata` of a `state_dict`
        if not isinstance(original, dict):  # it may keep its items in an attribute, which the copy shares
            vars(result).update({name: copy.copy(each) for name, each in vars(result).items() if type(each) is dict})
        for key, child in children.items():
            result[key] = child
        return result
    with contextlib.suppress(TypeError):
        return type(original)(children)
    return children


def _sequence_like(original: Any, children: list[Any]) -> Any:
    if type(original) is list:
        return children
    if hasattr(original, "_make"):
        return original._make(children)
    if isinstance(original, MutableSequence):
        result = copy.copy(original)
        for index, child in enumerate(children):
            result[index] = child
        return result
    with contextlib.suppress(TypeError):
        return type(original)(children)
    return children


# A container from its class alone, where there is no original to copy.


def new_dataclass(cls: type, attributes: Mapping[str, Any]) -> Any:
    """Make an instance without calling `__init__`, since `__post_init__` has already acted on these values."""
    if issubclass(cls, dict):  # as Hugging Face's outputs are, whose constructor also fills the dict
        return cls(**attributes)
    instance: object = object.__new__(cls)
    for name, value in attributes.items():
        object.__setattr__(instance, name, value)
    return instance


def new_tuple(cls: Any, children: Sequence[Any]) -> Any:
    """Make a named tuple, or a result such as `torch.topk`'s. For any other class, or None, make a plain tuple."""
    if hasattr(cls, "_make"):
        return cls._make(children)
    return cls(children) if hasattr(cls, "n_fields") else tuple(children)


def new_dict(cls: Any, children: dict[Any, Any]) -> Any:
    """Make an `OrderedDict`, or a dict that is also a dataclass. For any other class, or None, make a plain dict."""
    if hasattr(cls, "__dataclass_fields__"):
        return cls(**children)
    return OrderedDict(children) if cls is OrderedDict else children

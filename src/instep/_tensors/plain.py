"""Turns state into what `torch.load(weights_only=True)` opens, with a recipe by which it is turned back."""

from __future__ import annotations

import builtins
import collections
import copy
import dataclasses
import enum
import io
import pickle
import sys
from typing import Any

import numpy as np
import torch

from instep._utils.errors import ArgumentError, first_line, warn

# None where nothing has to be turned back. Otherwise a `kind` and a `name`, and the recipes of `items` and `keys`.
Recipe = dict[str, Any] | None
_AS_THEY_ARE = (bool, int, float, str, type(None), torch.Tensor, torch.nn.Parameter)
_FACTORIES = ("bool", "int", "float", "str", "list", "dict", "set", "tuple")


def encode(value: Any, where: str) -> tuple[Any, Recipe]:
    """Give the plain form, which shares its tensors with `value`, and the recipe. `where` names it in an error."""
    if type(value) in _AS_THEY_ARE:
        return value, None
    if isinstance(value, np.generic):
        return encode(value.item(), where)
    own, plain = _one_level(value)
    items, keys = {}, {}
    if isinstance(plain, dict):
        pairs, plain = list(plain.items()), copy.copy(plain)  # a copy keeps the `_metadata` of a `state_dict`
        plain.clear()
        for key, item in pairs:
            key, keys[key] = (found := encode(key, where))[0], found[1]
            plain[key], items[key] = encode(item, f"{where}[{key!r}]")
    elif type(plain) in (list, tuple):
        encoded = [encode(item, f"{where}[{index}]") for index, item in enumerate(plain)]
        plain, items = type(plain)(item for item, _ in encoded), dict(enumerate(recipe for _, recipe in encoded))
    elif type(plain) not in _AS_THEY_ARE:
        _refuse_unless_safe(plain, where)
    inner = {name: {k: r for k, r in found.items() if r} for name, found in (("items", items), ("keys", keys))}
    return plain, (own | {name: found for name, found in inner.items() if found}) or None


def _one_level(value: Any) -> tuple[dict[str, Any], Any]:
    kind = type(value)
    name = f"{kind.__module__}:{kind.__qualname__}"
    if kind is np.ndarray and value.dtype.kind in "biufc" and value.dtype.isnative:
        return {"kind": "array"}, torch.from_numpy(value.copy())
    if kind is np.ndarray and value.dtype.kind in "US":
        return {"kind": "array", "name": value.dtype.str}, value.tolist()
    if isinstance(value, enum.Enum):
        return {"kind": "enum", "name": name}, value.value if type(value.value) in (int, str) else value.name
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return {"kind": "dataclass", "name": name}, getattr(value, "__dict__", {}) | fields
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return {"kind": "namedtuple", "name": name}, tuple(value)
    if kind is collections.deque:
        return {"kind": "deque", "length": value.maxlen}, list(value)
    if isinstance(value, collections.defaultdict):
        factory = getattr(value.default_factory, "__name__", "")
        return {"kind": "defaultdict", "name": factory if factory in _FACTORIES else ""}, dict(value)
    if isinstance(value, dict) and kind not in (dict, collections.OrderedDict, collections.Counter):
        _refuse_unless_safe(value, kind.__name__)
    return {}, value


def _refuse_unless_safe(value: Any, where: str) -> None:
    try:
        torch.save(value, saved := io.BytesIO())
        saved.seek(0)
        objects = ", ".join(sorted(torch.serialization.get_unsafe_globals_in_checkpoint(saved)))
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        objects = first_line(error)
    if objects:
        raise ArgumentError(
            f"{where} holds what torch.load(weights_only=True) does not open ({objects}).\nSave numbers, strings, "
            "tensors, arrays, enums, dataclasses, and lists or dicts of them, such as vars(args) or str(path)."
        )


def decode(plain: Any, recipe: Recipe, own: Any) -> Any:
    """Turn it back. `own` is what this process has in its place, which shows a class that no module names."""
    if not recipe:
        return plain
    _, own_plain = ({}, None) if own is None else _one_level(own)
    items, keys = recipe.get("items", {}), recipe.get("keys", {})
    if isinstance(plain, dict):
        owns = own_plain if isinstance(own_plain, dict) else {}
        pairs, plain = list(plain.items()), copy.copy(plain)
        plain.clear()
        for key, item in pairs:
            real_key = decode(key, keys.get(key), next(iter(owns), None))
            plain[real_key] = decode(item, items.get(key), owns.get(real_key))
    elif items:
        like = own_plain if isinstance(own_plain, list | tuple) and own_plain else [None]
        plain = type(plain)(decode(item, items.get(i), like[min(i, len(like) - 1)]) for i, item in enumerate(plain))
    return _build(plain, recipe, own)


def _build(plain: Any, recipe: dict[str, Any], own: Any) -> Any:
    match recipe.get("kind"):
        case "array":
            return np.array(plain, recipe["name"]) if "name" in recipe else plain.numpy()
        case "deque":
            return collections.deque(plain, recipe["length"])
        case "defaultdict":
            is_known = recipe["name"] in _FACTORIES
            factory = getattr(builtins, recipe["name"]) if is_known else getattr(own, "default_factory", None)
            if factory is None:
                warn("a defaultdict comes back without its factory. Pass instep.load one with that factory.")
            return collections.defaultdict(factory, plain)
        case "enum":
            kind = _class_named(recipe["name"], own, lambda kind: issubclass(kind, enum.Enum))
            is_name = plain in kind.__members__ and type(kind[plain].value) not in (int, str)
            return kind[plain] if is_name else kind(plain)
        case "namedtuple":
            return _class_named(recipe["name"], own, lambda kind: issubclass(kind, tuple))._make(plain)
        case "dataclass":
            made = object.__new__(_class_named(recipe["name"], own, dataclasses.is_dataclass))
            for name, value in plain.items():
                object.__setattr__(made, name, value)
            return made
    return plain


def _class_named(name: str, own: Any, is_right: Any) -> Any:
    """Find a class that is loaded already. A file must not be able to import or call anything."""
    module, _, path = name.partition(":")
    found: Any = type(own)
    if found.__name__ != path.rpartition(".")[2]:
        found = sys.modules.get(module)
        for part in path.split("."):
            found = getattr(found, part, None)
    if not isinstance(found, type) or not is_right(found):
        raise ArgumentError(
            f"it holds a {path}, and {module} has no such class now.\n"
            "Import that module first, or pass instep.load a value of that class under the same name."
        )
    return found

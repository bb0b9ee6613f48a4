"""Serializes pytrees, for checkpoints and for other ranks, without pickling any class of the user's.

A value is encoded as plain data and a recipe, which is the tree spec that says how to rebuild it:

    {"best": Score(0.9), "step": 3}
    plain:  {"best": {"value": 0.9}, "step": 3}
    recipe: {"items": {"best": {"kind": "dataclass", "name": "train:Score"}}}

A recipe has the value's own `kind` with its details, and the recipes of its `items` and `keys`. Whatever is plain
already has none. `Serializer` walks the tree, and its two subclasses say what counts as plain: what
`torch.load(weights_only=True)` opens, or JSON. Decoding uses only classes that are loaded already, and imports nothing.
"""

from __future__ import annotations

import abc
import ast
import base64
import builtins
import collections
import copy
import dataclasses
import enum
import io
import itertools
import pickle
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.lib.format import descr_to_dtype, dtype_to_descr
from torch import Tensor

from instep._tensors import pytree
from instep._utils.classes import find_class, qualified_name
from instep._utils.errors import ArgumentError, ArgumentTypeError, InstepError, first_line, warn

Recipe = dict[str, Any] | None
Encoded = tuple[Any, Recipe]
SCALAR_TYPES = (bool, int, float, str, type(None))
_BUILTIN_FACTORIES = ("bool", "int", "float", "str", "list", "dict", "set", "tuple")  # of a defaultdict
# The dataclasses that have been sent or received, by their names and fields, since a search of all classes is slow.
_known_dataclasses: dict[tuple[str, ...], type] = {}


class _UnsupportedValueError(Exception):
    """A value cannot be encoded. Each container around it adds to `path` as this propagates."""

    path = ""


class Serializer(abc.ABC):
    """Encodes and decodes a tree, one level at a time."""

    _leaf_types: frozenset[type]  # these are plain as they are

    @abc.abstractmethod
    def _take_apart(self, value: Any) -> tuple[dict[str, Any], Any]:
        """Return the value's own recipe, which may be empty, and its contents: a dict, list, tuple or plain leaf."""

    @abc.abstractmethod
    def _put_together(self, recipe: dict[str, Any], contents: Any, example: Any) -> Any:
        """Undo `_take_apart`."""

    @abc.abstractmethod
    def _refusal(self, reason: str, name: str, path: str) -> InstepError:
        """Return the user's error for a value that cannot be encoded."""

    def encode(self, value: Any, name: str) -> Encoded:
        """Return the plain data, in new containers, and the recipe. `name` says in an error whose value it is."""
        try:
            return self._encode(value)
        except _UnsupportedValueError as error:
            raise self._refusal(str(error), name, error.path) from None

    def _encode(self, value: Any) -> Encoded:
        leaf_types = self._leaf_types
        if type(value) in leaf_types:
            return value, None
        recipe, contents = self._take_apart(value)
        if isinstance(contents, dict):
            if not leaf_types.issuperset(map(type, contents)):
                contents = self._encode_keys(contents, recipe)
            plain, children = copy.copy(contents), iter(contents.items())  # the copy keeps a `state_dict`'s `_metadata`
        elif type(contents) in (list, tuple):
            plain, children = list(contents), enumerate(contents)  # type: ignore[assignment]
        else:
            return contents, recipe or None
        for key, child in children:
            if type(child) not in leaf_types:
                try:
                    plain[key], child_recipe = self._encode(child)
                except _UnsupportedValueError as error:
                    error.path = _path_step(recipe, contents, key) + error.path
                    raise
                if child_recipe:
                    recipe.setdefault("items", {})[key] = child_recipe
        return tuple(plain) if type(contents) is tuple else plain, recipe or None

    def _encode_keys(self, contents: dict[Any, Any], recipe: dict[str, Any]) -> dict[Any, Any]:
        """Return a copy of the dict with plain keys, and add their recipes to `recipe`."""
        result = _empty_copy(contents)
        for key, child in contents.items():
            plain_key, key_recipe = self._encode(key)
            if plain_key in result:
                raise _UnsupportedValueError(f"dict with two keys that would both be stored as {plain_key!r}")
            result[plain_key] = child
            if key_recipe:
                recipe.setdefault("keys", {})[plain_key] = key_recipe
        return result

    def decode(self, plain: Any, recipe: Recipe, example: Any = None) -> Any:
        """Rebuild a value. Where `plain` needs no recipe, the result shares its containers.

        `example` is what this process has in the value's place. It supplies classes that cannot be found by name.
        """
        if not recipe:
            return plain
        if "items" in recipe or "keys" in recipe:
            examples = None if example is None else self._contents_of(example)
            decode_children = self._decode_dict if isinstance(plain, dict) else self._decode_sequence
            plain = decode_children(plain, recipe, examples)
        return self._put_together(recipe, plain, example) if "kind" in recipe else plain

    def _contents_of(self, example: Any) -> Any:
        try:
            return self._take_apart(example)[1]
        except _UnsupportedValueError:
            return example

    def _decode_dict(self, plain: Any, recipe: dict[str, Any], examples: Any) -> Any:
        items, keys = recipe.get("items", {}), recipe.get("keys", {})
        examples = examples if isinstance(examples, dict) else {}
        result = _empty_copy(plain)
        for plain_key, child in plain.items():
            key = (
                self.decode(plain_key, keys[plain_key], next(iter(examples), None)) if plain_key in keys else plain_key
            )
            result[key] = self.decode(child, items[plain_key], examples.get(key)) if plain_key in items else child
        return result

    def _decode_sequence(self, plain: Any, recipe: dict[str, Any], examples: Any) -> Any:
        if not isinstance(examples, (list, tuple)) or not examples:
            examples = [None]
        result = list(plain)
        for key, child_recipe in recipe.get("items", {}).items():
            index = int(key)  # JSON has made it a string
            if 0 <= index < len(result):  # the user may have shortened a list in a checkpoint
                example = examples[index] if index < len(examples) else examples[-1]
                result[index] = self.decode(result[index], child_recipe, example)
        return tuple(result) if type(plain) is tuple else result


def _empty_copy(original: dict[Any, Any]) -> dict[Any, Any]:
    """Return an empty dict with the original's class and attributes."""
    if type(original) is dict:
        return {}
    result = copy.copy(original)
    result.clear()
    return result


def _path_step(recipe: dict[str, Any], contents: Any, key: Any) -> str:
    """Return how the user would write the access to one of a value's contents, such as `['loss']`."""
    match recipe.get("kind"):
        case "dataclass":
            return f".{key}"
        case "mapping":
            return f"[{contents[key - key % 2]!r}]"
        case "object array":
            return f".flat[{key}]"
        case "masked array" | "numpy scalar":
            return ""
    return f"[{key!r}]"


class WeightsOnlySerializer(Serializer):
    """Encodes to what `torch.load(weights_only=True)` opens. The plain data shares its tensors with the value.

    Checkpoints store these recipes, so they must not change. An older instep would ignore a kind that was added.
    """

    _leaf_types = frozenset({*SCALAR_TYPES, Tensor, torch.nn.Parameter})

    def _take_apart(self, value: Any) -> tuple[dict[str, Any], Any]:
        cls = type(value)
        if cls in self._leaf_types or cls in (list, tuple, dict, collections.OrderedDict, collections.Counter):
            return {}, value
        if isinstance(value, np.generic) and not isinstance(value.item(), np.generic):
            return self._take_apart(value.item())
        if cls is np.ndarray and value.dtype.kind in "biufc" and value.dtype.isnative:
            return {"kind": "array"}, torch.from_numpy(value.copy())
        if cls is np.ndarray and value.dtype.kind in "US":
            return {"kind": "array", "name": value.dtype.str} | _shape_if_empty(value), value.tolist()
        if isinstance(value, enum.Enum):
            plain = value.value if type(value.value) in (int, str) else value.name
            return {"kind": "enum", "name": qualified_name(cls)}, plain
        if dataclasses.is_dataclass(cls):
            return {"kind": "dataclass", "name": qualified_name(cls)}, pytree.attributes_of(value)
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return {"kind": "namedtuple", "name": qualified_name(cls)}, tuple(value)
        if cls is collections.deque:
            return {"kind": "deque", "length": value.maxlen}, list(value)
        if isinstance(value, collections.defaultdict):
            factory = getattr(value.default_factory, "__name__", "")
            return {"kind": "defaultdict", "name": factory if factory in _BUILTIN_FACTORIES else ""}, dict(value)
        if reason := _why_torch_load_refuses(value):
            raise _UnsupportedValueError(reason)
        return {}, value

    def _put_together(self, recipe: dict[str, Any], contents: Any, example: Any) -> Any:
        name = recipe.get("name", "")
        match recipe["kind"]:
            case "array":
                array = np.array(contents, name) if name else contents.numpy()
                return array.reshape(recipe.get("shape", array.shape))
            case "enum":
                cls = _saved_class(name, example, enum.Enum)
                is_name = contents in cls.__members__ and type(cls[contents].value) not in (int, str)
                return cls[contents] if is_name else cls(contents)
            case "dataclass":
                return pytree.new_dataclass(_saved_class(name, example, object, dataclasses.is_dataclass), contents)
            case "namedtuple":
                return pytree.new_tuple(_saved_class(name, example, tuple, lambda cls: hasattr(cls, "_make")), contents)
            case "deque":
                return collections.deque(contents, recipe["length"])
            case "defaultdict":
                is_builtin = name in _BUILTIN_FACTORIES
                factory = getattr(builtins, name) if is_builtin else getattr(example, "default_factory", None)
                if factory is None:
                    warn("a defaultdict comes back without its factory. Pass instep.load one with that factory.")
                return collections.defaultdict(factory, contents)
        return contents

    def _refusal(self, reason: str, name: str, path: str) -> InstepError:
        return ArgumentError(
            f"{name}{path} holds what torch.load(weights_only=True) does not open ({reason}).\nSave numbers, strings, "
            "tensors, arrays, enums, dataclasses, and lists or dicts of them, such as vars(args) or str(path)."
        )


def _shape_if_empty(array: Any) -> dict[str, Any]:
    """Return the recipe's entry for a shape that nested lists cannot show."""
    return {"shape": list(array.shape)} if 0 in array.shape[:-1] else {}


def _why_torch_load_refuses(value: Any) -> str:
    """Return the unsafe globals in the value's pickle, or the error from pickling it, or else an empty string."""
    try:
        torch.save(value, saved := io.BytesIO())
        saved.seek(0)
        return ", ".join(sorted(torch.serialization.get_unsafe_globals_in_checkpoint(saved)))
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        return first_line(error)


def _saved_class(name: str, example: Any, base: type, accepts: Callable[[Any], bool] = lambda _: True) -> Any:
    """Return the class that a checkpoint names. The example's class is taken if it is called so, in any module."""
    module, _, path = name.partition(":")
    cls: type | None = type(example)
    if type(example).__name__ != path.rpartition(".")[2]:
        cls = find_class(name, base, accepts)
    if cls is None or not issubclass(cls, base) or not accepts(cls):
        raise ArgumentError(
            f"it holds a {path}, and {module} has no such class now.\n"
            "Import that module first, or pass instep.load a value of that class under the same name."
        )
    return cls


weights_only = WeightsOnlySerializer()


class JsonSerializer(Serializer):
    """Encodes to JSON, for other ranks. Tensors travel apart, so the plain data has their indices in `tensors`.

    Encoding appends to that list. A container whose class the receiver cannot rebuild arrives as its built-in base.
    """

    _leaf_types = frozenset(SCALAR_TYPES)

    def __init__(self, tensors: list[Tensor]) -> None:
        self._tensors = tensors

    def _take_apart(self, value: Any) -> tuple[dict[str, Any], Any]:
        cls = type(value)
        if cls is list or (cls is dict and {str}.issuperset(map(type, value))):
            return {}, value
        if cls is tuple:
            return {"kind": "tuple"}, value
        if isinstance(value, Tensor):
            if value.layout != torch.strided or value.is_nested or value.is_quantized:
                raise _UnsupportedValueError("tensor that is not dense")
            self._tensors.append(value)
            return {"kind": "tensor"}, len(self._tensors) - 1
        if isinstance(value, np.generic):
            if value.dtype.kind in "biufSU" and not isinstance(value.item(), np.generic):
                return self._take_apart(value.item())
            return {"kind": "numpy scalar"}, [np.asarray(value)]
        if isinstance(value, SCALAR_TYPES):
            return {}, value
        if isinstance(value, bytes):
            return {"kind": "bytes"}, base64.b64encode(value).decode()
        if isinstance(value, np.ndarray):
            return _take_array_apart(value)
        if isinstance(value, Mapping):  # JSON's keys are strings, so this becomes [key, value, key, value, ...]
            name = "" if cls is dict else qualified_name(cls)
            return {"kind": "mapping", "name": name}, list(itertools.chain.from_iterable(value.items()))
        if isinstance(value, tuple):
            return {"kind": "namedtuple", "name": qualified_name(cls), "fields": _field_names(cls)}, list(value)
        if isinstance(value, (list, set)):
            return {"kind": "set"} if isinstance(value, set) else {}, list(value)
        if pytree.is_dataclass_instance(value):
            attributes = pytree.attributes_of(value)
            _known_dataclasses[(qualified_name(cls), *attributes)] = cls
            return {"kind": "dataclass", "name": qualified_name(cls)}, attributes
        raise _UnsupportedValueError(cls.__name__)

    def _put_together(self, recipe: dict[str, Any], contents: Any, example: Any) -> Any:
        match recipe["kind"]:
            case "tensor":
                return self._tensors[contents]
            case "tuple":
                return tuple(contents)
            case "mapping":
                children = dict(zip(contents[::2], contents[1::2], strict=True))
                return pytree.new_dict(find_class(recipe["name"], dict), children) if recipe["name"] else children
            case "namedtuple":  # those made in functions can have the same name as one at the top of their module
                cls = find_class(recipe["name"], tuple, lambda cls: _field_names(cls) == recipe["fields"])
                return pytree.new_tuple(cls, contents)
            case "dataclass":
                return pytree.new_dataclass(_received_dataclass(recipe["name"], list(contents)), contents)
            case "set":
                return set(contents)
            case "bytes":
                return base64.b64decode(contents)
            case "numpy scalar":
                return contents[0][()]
        return _put_array_together(recipe, contents)

    def _refusal(self, reason: str, name: str, path: str) -> InstepError:
        return ArgumentTypeError(
            f"{name} cannot send a {reason}{f' at {path}' if path else ''}.\nPass numbers, strings, dense tensors, "
            "arrays, and lists, tuples, dicts or dataclasses of them."
        )


def _field_names(cls: type) -> list[str]:
    return list(cls._fields) if hasattr(cls, "_fields") and hasattr(cls, "_make") else []


def _received_dataclass(name: str, fields: list[str]) -> type:
    """Find a dataclass, or make one like it: a rank that has run no part may never have defined it."""
    key = (name, *fields)
    if key not in _known_dataclasses:
        short_name = name.partition(":")[2].rpartition(".")[2]
        _known_dataclasses[key] = find_class(name, object) or dataclasses.make_dataclass(short_name, fields)
    return _known_dataclasses[key]


def _take_array_apart(array: Any) -> tuple[dict[str, Any], list[Any]]:
    if isinstance(array, np.ma.MaskedArray):
        return {"kind": "masked array"}, [array.data, np.ma.getmaskarray(array), array.fill_value]
    if type(array) not in (np.ndarray, np.memmap) or (array.dtype.hasobject and array.dtype != object):
        raise _UnsupportedValueError(f"{type(array).__name__} of {array.dtype}")
    if array.dtype == object:
        return {"kind": "object array", "shape": array.shape}, list(array.flat)
    raw = torch.from_numpy(np.frombuffer(array.tobytes(), np.uint8).copy())
    return {"kind": "raw array", "shape": array.shape, "dtype": repr(dtype_to_descr(array.dtype))}, [raw]


def _put_array_together(recipe: dict[str, Any], contents: list[Any]) -> Any:
    if recipe["kind"] == "masked array":
        data, mask, fill_value = contents
        return np.ma.MaskedArray(data, mask, fill_value=fill_value)
    if recipe["kind"] == "object array":
        return np.fromiter(contents, object, len(contents)).reshape(recipe["shape"])
    return np.ndarray(recipe["shape"], descr_to_dtype(ast.literal_eval(recipe["dtype"])), contents[0].numpy().copy())

"""Remembers on which line each parameter last came into a model, was unfrozen, cast or replaced."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeGuard

from torch import Tensor, nn
from torch.nn.modules import module as module_hooks
from torch.utils.weak import WeakIdKeyDictionary

from instep._checker.journal import Line
from instep._checker.probe.model import wrappers
from instep._checker.probe.recorder import here
from instep._torch.tensors import module_dicts
from instep._utils.monkey_patching import monkey_patch


class Replacement(NamedTuple):
    """Where a parameter was replaced, and under which attribute of which module it had been."""

    line: Line
    owner: weakref.ref[nn.Module]
    key: str


# By id, since a weak reference would break `swap_tensors`. A new parameter overwrites a dead one's entry.
changed_at: dict[int, Line] = {}
replaced = WeakIdKeyDictionary()


def parameters_at(owner: nn.Module, key: str) -> list[Tensor]:
    """Return the parameters that are now under one attribute of a module."""
    parameters, _, children = module_dicts(owner)
    return _parameters_of(parameters.get(key, children.get(key)))


def _parameters_of(value: object) -> list[Tensor]:
    return list(value.parameters()) if _is_built(value) else [value] if isinstance(value, Tensor) else []


def _is_built(value: object) -> TypeGuard[nn.Module]:
    """Say whether this is a module whose constructor has run. One may be attached before that."""
    return isinstance(value, nn.Module) and "_parameters" in vars(value)


def _mark_changed(parameters: Iterable[Tensor]) -> None:
    changed_at.update(dict.fromkeys(map(id, parameters), here()))


def _mark_added(owner: nn.Module, value: object, parameters: list[Tensor]) -> None:
    """Record new parameters, but only in a wrapped model. One that is put in another container has not changed."""
    for wrapper in wrappers.newest_first():
        if owner in wrapper.submodules:
            wrapper.submodules.update(value.modules() if _is_built(value) else ())
            _mark_changed(parameters)


def _on_registration(owner: nn.Module, key: str, value: object) -> None:
    old, new = parameters_at(owner, key), _parameters_of(value)
    old_ids, new_ids = set(map(id, old)), set(map(id, new))
    _mark_added(owner, value, [parameter for parameter in new if id(parameter) not in old_ids])
    for parameter in old:
        if id(parameter) not in new_ids:
            replaced[parameter] = Replacement(here(), weakref.ref(owner), key)


def install() -> None:
    module_hooks.register_module_parameter_registration_hook(_on_registration)
    module_hooks.register_module_module_registration_hook(_on_registration)

    for container in (nn.ModuleList, nn.Sequential):

        @monkey_patch(container, "insert")
        def insert(original: Any, self: nn.Module, index: int, module: nn.Module) -> Any:
            _mark_added(self, module, _parameters_of(module))
            return original(self, index, module)

    @monkey_patch(nn.Parameter, "__setattr__")
    def set_attribute(original: Any, parameter: Tensor, name: str, value: Any) -> None:
        is_cast = name == "data" and isinstance(value, Tensor) and _kind(value) != _kind(parameter)
        trackers = [wrapper for wrapper in wrappers.newest_first() if is_cast and wrapper.tracks(parameter)]
        for wrapper in trackers:
            wrapper.mark_cast(parameter)
        if trackers or (name == "requires_grad" and value and not parameter.requires_grad):
            _mark_changed([parameter])
        original(parameter, name, value)

    @monkey_patch(nn.Parameter, "requires_grad_")
    def unfreeze(original: Any, parameter: Tensor, requires_grad: bool = True) -> Any:
        if requires_grad and not parameter.requires_grad:
            _mark_changed([parameter])
        return original(parameter, requires_grad)


def _kind(tensor: Tensor) -> tuple[object, ...]:
    return tensor.dtype, tensor.device

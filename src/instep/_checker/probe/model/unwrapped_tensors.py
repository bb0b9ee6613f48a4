"""Finds out what the script calls a tensor that it trains without a wrapper, and which model holds it."""

from __future__ import annotations

import functools
import gc
import sys
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook

from instep._checker.probe import summaries
from instep._checker.probe.model import wrappers
from instep._checker.probe.recorder import recorder
from instep._torch.tensors import identity_tokens, without_compile_prefix
from instep._utils.user_code import frames_outward, is_user_frame


class UnwrappedTensor(NamedTuple):
    """How a report names an unwrapped tensor."""

    name: str
    is_in_a_module: bool
    identity: object  # since an id is given out again


_models: weakref.WeakSet[nn.Module] = weakref.WeakSet()
_known: dict[int, UnwrappedTensor] = {}
_generations: dict[str, tuple[object, int]] = {}


def describe(tensor: Tensor) -> UnwrappedTensor:
    (identity,) = identity_tokens([tensor])
    if (known := _known.get(id(tensor))) and known.identity is identity:
        return known
    if isinstance(tensor, nn.Parameter):
        _search_models(tensor)
    if not (known := _known.get(id(tensor))) or known.identity is not identity:
        name = min(
            _variables(tensor), key=lambda name: len(name) == 1, default=f"a tensor of shape {list(tensor.shape)}"
        )
        known = _known[id(tensor)] = UnwrappedTensor(name, False, identity)
    return known


def generation(place: str, tensor: Tensor) -> int:
    """Return how many other tensors have had this `place` in an optimizer before this one."""
    (identity,) = identity_tokens([tensor])
    last, count = _generations.get(place, (identity, 0))
    _generations[place] = identity, count + (last is not identity)
    return _generations[place][1]


def _search_models(wanted: Tensor) -> None:
    """Name the parameters of each model that holds `wanted`. With no wrapper, only the garbage collector knows it."""
    modules = [m for m in gc.get_objects() if issubclass(type(m), nn.Module) and "_modules" in vars(m)]
    children = {id(child) for module in modules for child in module.children()}
    for root in (module for module in modules if id(module) not in children):
        named = dict(root.named_parameters())
        if any(parameter is wanted for parameter in named.values()):
            for (name, parameter), identity in zip(named.items(), identity_tokens(list(named.values())), strict=True):
                _known[id(parameter)] = UnwrappedTensor(without_compile_prefix(name), True, identity)
            if not wrappers.has_had_any():
                _track_forwards(root)


def _track_forwards(model: nn.Module) -> None:
    """Watch this model's forward passes. A hook on the model itself would be pickled and scripted with it."""
    _models.add(model)
    _hook_all_modules()


@functools.cache
def _hook_all_modules() -> None:
    register_module_forward_hook(_record_forward, with_kwargs=True)


def _record_forward(module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
    """Record a forward pass. In a script that syncs by hand, these stand for the calls of a wrapper."""
    if not torch.compiler.is_compiling() and module in _models and torch.is_grad_enabled() and module.training:
        with recorder.probing():
            forward = wrappers.forward_on((args, kwargs), syncs=False)
            forward.outputs = summaries.digest_all(output)
            forward.write()


def _variables(tensor: Tensor) -> Iterator[str]:
    """Name the variables that hold it in the user's running code, and then the fields and items that do."""
    frames = [frame for frame in frames_outward(sys._getframe()) if is_user_frame(frame)]
    variables = [pair for frame in frames for scope in (frame.f_locals, frame.f_globals) for pair in scope.items()]
    yield from (name for name, value in variables if value is tensor)
    for name, value in variables:
        if type(value) in (list, tuple, dict):
            items = value.items() if type(value) is dict else enumerate(value)
            yield from (f"{name}[{key!r}]" for key, item in items if item is tensor)
        else:
            yield from (f"{name}.{key}" for key, item in getattr(value, "__dict__", {}).items() if item is tensor)

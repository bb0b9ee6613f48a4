"""Compares or copies the settings and state of the optimizers that step a group's models."""

from __future__ import annotations

import functools
import json
from collections.abc import Container, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from instep._engine.collectives import copier
from instep._engine.group import ReplicaGroup
from instep._engine.managed_model import ManagedModel
from instep._engine.sharding.shard import shard_of
from instep._tensors import nests
from instep._torch.optim import parameters_of
from instep._transport.connect import Transport
from instep._utils.classes import all_instances
from instep._utils.errors import rank_table


def _names(models: Sequence[ManagedModel]) -> dict[int, str]:
    named = ((model.number, model.replica.named_parameters()) for model in models)
    return {id(parameter): f"{number}:{name}" for number, own in named for name, parameter in own.items()}


def _by_identity(optimizers: Iterable[Optimizer], names: dict[int, str]) -> dict[str, Optimizer]:
    """Ranks know an optimizer by its class and its parameters. A shard matches no other rank's."""
    found = {}
    for optimizer in optimizers:
        groups = [[names.get(id(p)) for p in group["params"]] for group in getattr(optimizer, "param_groups", ())]
        if any(map(any, groups)):
            found[json.dumps([type(optimizer).__name__, groups])] = optimizer
    return found


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def differing_settings(group: ReplicaGroup, models: Sequence[ManagedModel]) -> str | None:
    """A table of the settings in which the ranks' optimizers differ, if there are any."""
    control, own = group.control, {}
    for index, (_, optimizer) in enumerate(sorted(_by_identity(group.optimizers(), _names(models)).items())):
        for number, settings in enumerate(optimizer.param_groups):
            for key, value in _settings(settings).items():
                value = value.tolist() if isinstance(value, Tensor) else value
                if isinstance(value, bool | int | float | str | tuple | list | None):
                    label = key + (f" of group {number}" if len(optimizer.param_groups) > 1 else "")
                    own[f"{index} {type(optimizer).__name__} {label}"] = repr(value)
    reports = control.gather(own)
    keys = [key for key in reports[0] if len({report.get(key) for report in reports}) > 1][:3]
    rows = [[", ".join(f"{key.partition(' ')[2]}={report.get(key)}" for key in keys)] for report in reports]
    return rank_table(dict(zip(control.global_ranks, rows, strict=True))) if keys else None


def identity(group: ReplicaGroup, optimizer: Optimizer) -> str | None:
    """Name the optimizer as all ranks would. The result is None if it holds no parameter of this group."""
    return next(iter(_by_identity([optimizer], _names(group.models))), None)


def holding(group: ReplicaGroup, parameters: Iterable[Tensor]) -> list[Optimizer]:
    ids = set(map(id, parameters))
    return [each for each in group.optimizers() if ids.intersection(map(id, parameters_of(each)))]


def copy(group: ReplicaGroup, transport: Transport, models: Sequence[ManagedModel], source: int) -> None:
    """Give the optimizers of these models the source rank's settings and state."""
    names = _names(models)
    own = _by_identity(group.optimizers(), names)
    wanted = group.control.broadcast(list(own), source)
    if not own.keys() >= set(wanted):
        own = _by_identity(all_instances(Optimizer), names) | own
    for each in wanted:
        copy_one(group, transport, own.get(each), names, source)


def copy_one(
    group: ReplicaGroup, transport: Transport, optimizer: Optimizer | None, ids: Container[int], source: int
) -> None:
    """The state of parameters that are not among `ids` is local, and stays."""
    followed = [p for p in parameters_of(optimizer) if id(p) in ids] if optimizer else []
    groups, shard = optimizer.param_groups if optimizer else [], shard_of(optimizer)
    # State that is spread over the ranks has one copy, which cannot differ.
    own = [optimizer.state.get(p) for p in followed] if optimizer and (shard is None or shard.is_whole) else None
    route = copier.to_all(transport, source, group.devices())
    settings, states = copier.equalise(route, [list(map(_settings, groups)), own])
    if optimizer is None or group.control.rank == source:
        return
    for own_settings, shared in zip(groups, settings, strict=True):
        own_settings.update(shared)
    if states is None:
        return
    if shard is not None:
        shard.note_new_state(spread=())
    for parameter, theirs in zip(followed, states, strict=True):
        if theirs is None:
            optimizer.state.pop(parameter, None)
        else:
            optimizer.state[parameter].update(nests.mapped(functools.partial(laid_out_as, parameter), theirs))


def laid_out_as(parameter: Tensor, value: Any) -> Any:
    """Give a tensor of state its parameter's strides. A fused kernel goes through both in the order of their memory."""
    if copier.is_dense(value) and value.shape == parameter.shape and value.stride() != parameter.stride():
        return torch.empty_like(parameter, dtype=value.dtype, device=value.device).copy_(value)
    return value

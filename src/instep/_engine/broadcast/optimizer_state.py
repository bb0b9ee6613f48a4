"""Compares or copies the settings and state of the optimizers that step a group's models."""

from __future__ import annotations

import functools
import json
from collections.abc import Container, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from instep._engine.collectives import transfer
from instep._engine.group import ReplicaGroup
from instep._engine.managed_model import ManagedModel
from instep._engine.sharding.shard import shard_of
from instep._tensors.dense import is_dense
from instep._tensors.pytree import tree_map
from instep._torch.optim import parameters_of
from instep._transport.connect import Transport
from instep._utils.classes import all_instances
from instep._utils.errors import rank_table


def _parameter_names(models: Sequence[ManagedModel]) -> dict[int, str]:
    """Map the id of each parameter to a name that is the same on all ranks."""
    named = ((model.number, model.replica.named_parameters()) for model in models)
    return {id(parameter): f"{number}:{name}" for number, own in named for name, parameter in own.items()}


def _by_identity(optimizers: Iterable[Optimizer], names: dict[int, str]) -> dict[str, Optimizer]:
    """Key the optimizers by their classes and their parameters' names, so that the ranks can pair them up.

    One that holds none of these parameters is left out. One that holds only this rank's shard matches no other rank's.
    """
    found = {}
    for optimizer in optimizers:
        groups = [[names.get(id(p)) for p in group["params"]] for group in getattr(optimizer, "param_groups", ())]
        if any(map(any, groups)):
            found[json.dumps([type(optimizer).__name__, groups])] = optimizer
    return found


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def differing_settings(group: ReplicaGroup, models: Sequence[ManagedModel]) -> str | None:
    """Return a table of the settings in which the ranks' optimizers differ, or None. Collective."""
    control, own = group.control, {}
    for index, (_, optimizer) in enumerate(sorted(_by_identity(group.optimizers(), _parameter_names(models)).items())):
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
    """Return a name for the optimizer that is the same on all ranks, or None if it holds no parameter of the group."""
    return next(iter(_by_identity([optimizer], _parameter_names(group.models))), None)


def optimizers_holding(group: ReplicaGroup, parameters: Iterable[Tensor]) -> list[Optimizer]:
    """Return the optimizers that have stepped, and hold any of these parameters."""
    ids = set(map(id, parameters))
    return [each for each in group.optimizers() if ids.intersection(map(id, parameters_of(each)))]


def broadcast(group: ReplicaGroup, transport: Transport, models: Sequence[ManagedModel], source: int) -> None:
    """Copy the source rank's settings and state to all optimizers of these models. Collective."""
    names = _parameter_names(models)
    own = _by_identity(group.optimizers(), names)
    wanted = group.control.broadcast(list(own), source)
    if not own.keys() >= set(wanted):
        own = _by_identity(all_instances(Optimizer), names) | own
    for each in wanted:
        broadcast_one(group, transport, own.get(each), names, source)


def broadcast_one(
    group: ReplicaGroup, transport: Transport, optimizer: Optimizer | None, ids: Container[int], source: int
) -> None:
    """Copy one optimizer's settings, and its state for the parameters in `ids`. Other state stays each rank's own.

    A rank that lacks the optimizer passes None, and discards what it receives.
    """
    replicated = [p for p in parameters_of(optimizer) if id(p) in ids] if optimizer else []
    groups, shard = optimizer.param_groups if optimizer else [], shard_of(optimizer)
    # Sharded state exists only once, so it cannot differ.
    own = (
        [optimizer.state.get(p) for p in replicated] if optimizer and (shard is None or shard.has_full_state) else None
    )
    route = transfer.to_all(transport, source, group.devices())
    settings, states = transfer.copy_in_place(route, [list(map(_settings, groups)), own])
    if optimizer is None or group.control.rank == source:
        return
    for own_settings, shared in zip(groups, settings, strict=True):
        own_settings.update(shared)
    if states is None:
        return
    if shard is not None:
        shard.after_state_replaced(spread=())
    for parameter, theirs in zip(replicated, states, strict=True):
        if theirs is None:
            optimizer.state.pop(parameter, None)
        else:
            optimizer.state[parameter].update(tree_map(functools.partial(_with_strides_of, parameter), theirs))


def _with_strides_of(parameter: Tensor, value: Any) -> Any:
    """Return a state tensor with its parameter's strides. A fused kernel iterates over both in memory order."""
    if is_dense(value) and value.shape == parameter.shape and value.stride() != parameter.stride():
        return torch.empty_like(parameter, dtype=value.dtype, device=value.device).copy_(value)
    return value

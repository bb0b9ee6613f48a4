"""Compares or copies the settings and state of the optimizers that step a group's models."""

from __future__ import annotations

import gc
import json
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from instep._base.errors import rank_table
from instep._sync.group import Group
from instep._sync.member import Member
from instep._tensors.kinds import dtype_name, dtype_named
from instep._torch.optim import parameters_of
from instep._torch.tensors import plain_parts, sparse_parts
from instep._transport.connect import Transport


def _names(members: Sequence[Member]) -> dict[int, str]:
    named = ((member.number, member.replica.named_parameters()) for member in members)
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


def differing_settings(group: Group, members: Sequence[Member]) -> str | None:
    """A table of the settings in which the ranks' optimizers differ, if there are any."""
    control, own = group.transport.control, {}
    for index, (_, optimizer) in enumerate(sorted(_by_identity(group.optimizers(), _names(members)).items())):
        for number, settings in enumerate(optimizer.param_groups):
            for key, value in _settings(settings).items():
                value = value.tolist() if isinstance(value, Tensor) else value
                if isinstance(value, bool | int | float | str | tuple | list | None):
                    label = key + (f" of group {number}" if len(optimizer.param_groups) > 1 else "")
                    own[f"{index} {type(optimizer).__name__} {label}"] = repr(value)
    reports = control.gather(own)
    keys = [key for key in reports[0] if len({report.get(key) for report in reports}) > 1][:3]
    rows = [[", ".join(f"{key.partition(' ')[2]}={report.get(key)}" for key in keys)] for report in reports]
    return rank_table(dict(zip(control.names, rows, strict=True))) if keys else None


def copy(group: Group, members: Sequence[Member], source: int) -> None:
    """Give the optimizers of these models the source rank's settings and state."""
    transport, names = group.transport, _names(members)
    own = _by_identity(group.optimizers(), names)
    wanted = transport.control.announce(list(own), source)
    if not own.keys() >= set(wanted):
        # On this rank it has not stepped yet, so only the collector knows of it.
        everyone = (thing for thing in gc.get_objects() if issubclass(type(thing), Optimizer))
        own = _by_identity(everyone, names) | own
    for identity in wanted:
        optimizer = own.get(identity)
        followed = [p for p in parameters_of(optimizer) if id(p) in names] if optimizer else []
        groups = optimizer.param_groups if optimizer else []
        local = [[_settings(g) for g in groups], [optimizer.state.get(p) for p in followed] if optimizer else []]
        devices = [p.device for member in members for p in member.replica.named_parameters().values()]
        settings, states = _share(transport, local, source, devices)
        if optimizer is None or transport.control.rank == source:
            continue
        for own_settings, shared in zip(groups, settings, strict=True):
            own_settings.update(shared)
        for parameter, state in zip(followed, states, strict=True):
            if state is None:
                optimizer.state.pop(parameter, None)
            else:
                optimizer.state[parameter].update(state)


def _share(transport: Transport, nest: Any, source: int, devices: list[torch.device]) -> Any:
    """The source's nest of plain values and tensors, without pickle. Other objects are left out."""
    is_source, tensors = transport.control.rank == source, []

    def outline(value: Any) -> Any:
        if isinstance(value, Tensor):
            tensors.extend(parts := plain_parts(value))
            device = devices.index(value.device) if value.device in devices else None
            return {"tensor": [value.shape, [[part.shape, dtype_name(part.dtype)] for part in parts], device]}
        if isinstance(value, dict):
            return {"dict": [[outline(k), outline(v)] for k, v in value.items() if _is_plain(k) and _is_plain(v)]}
        if isinstance(value, list | tuple):
            return {"tuple" if isinstance(value, tuple) else "list": list(map(outline, value))}
        return value

    def build(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        ((kind, content),) = value.items()
        if kind == "dict":
            return {build(key): build(item) for key, item in content}
        if kind != "tensor":
            return (tuple if kind == "tuple" else list)(map(build, content))
        shape, parts, index = content
        device = "cpu" if index is None else devices[index]
        made = [torch.zeros(size, dtype=dtype_named(dtype), device=device) for size, dtype in parts]
        tensor = torch.sparse_coo_tensor(made[0], made[1], shape, check_invariants=False) if made[1:] else made[0]
        tensors.extend(sparse_parts(tensor) if tensor.is_sparse else made)
        return tensor

    outlined = transport.control.announce(outline(nest) if is_source else None, source)
    result = nest if is_source else build(outlined)
    transport.data.broadcast(tensors, source)
    return result


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    if isinstance(value, Tensor):
        return type(value) is Tensor and value.layout in (torch.strided, torch.sparse_coo)
    return isinstance(value, bool | int | float | str | dict | None)

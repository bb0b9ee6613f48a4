"""A sharded optimizer's state on its way to a checkpoint and back. No device ever holds all of it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from instep._base.errors import InstepError
from instep._runtime import Group, Kind, Shard, balance, copier, runtime, shard_of
from instep._tensors import nests
from instep._tensors.kinds import is_ordinary
from instep._torch.optim import parameters_of


def _shard(optimizer: Optimizer) -> Shard:
    shard = shard_of(optimizer)
    assert shard is not None
    return shard


def _groups(optimizer: Optimizer) -> dict[Group, frozenset[int]]:
    """Give the groups of several ranks that follow any of its parameters, each with the ids of all that it follows."""
    ids = set(map(id, parameters_of(optimizer)))
    groups = (group for group in runtime.groups if not group.closed and group.control.size > 1)
    followed = {group: frozenset[int]().union(*(replica.scan.ids for replica in group.replicas)) for group in groups}
    return {group: own for group, own in followed.items() if not own.isdisjoint(ids)}


def part_on_host(optimizer: Optimizer) -> Any:
    shard = _shard(optimizer)
    if not shard.is_whole and not _groups(optimizer):
        raise InstepError(
            f"this {type(optimizer).__name__} is sharded, and its model is no longer replicated.\n"
            "Save it before instep.release, or replicate the model again."
        )
    with shard.showing_its_part():
        return nests.mapped(lambda value: value.cpu() if isinstance(value, Tensor) else value, optimizer.state_dict())


def gather(optimizer: Optimizer, part: dict[str, Any]) -> dict[str, Any]:
    """Give the plain optimizer's `state_dict`, on the first rank of its process group."""
    spread = set(map(id, _shard(optimizer).spread()))
    numbers = [number for group in part["param_groups"] for number in group["params"]]
    shared = {n for n, parameter in zip(numbers, parameters_of(optimizer), strict=True) if id(parameter) in spread}
    own = {number: state for number, state in part["state"].items() if state and number in shared}
    whole = dict(part["state"])
    for group in _groups(optimizer):
        control = group.control
        with group.operation():
            transport = group.meet_at(Kind.JOB, "the gathering of a sharded optimizer's state").transport
            for source in range(1, control.size) if control.rank == 0 else [control.rank]:
                whole.update(copier.Parcel(copier.between(transport, source, 0), own).deliver())
    return part | {"state": {number: whole[number] for number in numbers if number in whole} | whole}


def load(optimizer: Optimizer, whole: dict[str, Any]) -> None:
    """Each rank takes its part. The next step makes it the owner of what it has."""
    numbers = [number for group in whole["param_groups"] for number in group["params"]]
    # If their lengths differ, torch says so below.
    with_state = [(n, p) for n, p in zip(numbers, parameters_of(optimizer), strict=False) if n in whole["state"]]
    state, spread = dict(whole["state"]), []
    for group, followed in _groups(optimizer).items():
        control = group.control
        shared = [(n, p) for n, p in with_state if id(p) in followed and is_ordinary(p)]
        ranks = balance([parameter.nbytes for _, parameter in shared], [0] * control.size)
        for (number, parameter), rank in zip(shared, ranks, strict=True):
            spread.append(parameter)
            if rank != control.rank:
                del state[number]
    optimizer.load_state_dict(whole | {"state": state})
    _shard(optimizer).note_new_state(spread)


def keep(optimizer: Optimizer) -> Callable[[], None]:
    """Gives the call that puts its state back. `load_state_dict` makes new objects, and leaves these as they are."""
    state, groups, spread = optimizer.state, optimizer.param_groups, _shard(optimizer).spread()

    def put_back() -> None:
        optimizer.state, optimizer.param_groups = state, groups
        _shard(optimizer).note_new_state(spread)

    return put_back

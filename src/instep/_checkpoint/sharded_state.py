"""Gathers a sharded optimizer's state on a host, and shares it out again. No device ever holds all of it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from instep._engine.collectives import copier
from instep._engine.group import ReplicaGroup
from instep._engine.runtime import runtime
from instep._engine.sharding.shard import OptimizerShard, all_sharded, shard_of
from instep._protocol.sharding import balance
from instep._protocol.sync_points import SyncReason
from instep._tensors import plain
from instep._tensors.kinds import is_ordinary
from instep._torch.optim import parameters_of
from instep._utils.errors import ArgumentError, InstepError


def optimizers_in(thing: Any) -> list[Optimizer]:
    """Find the sharded optimizers that this is, or whose state its own state holds."""
    if isinstance(thing, Optimizer) and shard_of(thing):
        return [thing]
    if not (sharded := all_sharded()) or isinstance(thing, nn.Module | type) or not hasattr(thing, "state_dict"):
        return []
    asked: list[Optimizer] = []
    with contextlib.ExitStack() as stack, contextlib.suppress(Exception):  # the call that counts will raise it again
        for optimizer in sharded:
            stack.enter_context(showing_its_part(optimizer))
            stack.enter_context(optimizer.register_state_dict_pre_hook(asked.append))
        thing.state_dict()
    # A wrapper such as Lookahead may share the inner optimizer's state, and never ask it.
    return [each for each in sharded if each in asked or each.state is getattr(thing, "state", None)]


def _shard(optimizer: Optimizer) -> OptimizerShard:
    shard = shard_of(optimizer)
    assert shard is not None
    return shard


def _groups(optimizer: Optimizer) -> dict[ReplicaGroup, frozenset[int]]:
    """Give the groups of several ranks that follow any of its parameters, each with the ids of all that it follows."""
    ids = set(map(id, parameters_of(optimizer)))
    groups = (group for group in runtime.groups if not group.closed and group.control.size > 1)
    followed = {group: frozenset[int]().union(*(replica.scan.ids for replica in group.replicas)) for group in groups}
    return {group: own for group, own in followed.items() if not own.isdisjoint(ids)}


def spans(optimizer: Optimizer, job: ReplicaGroup) -> bool:
    """Say whether all ranks of the job share all of its parameters."""
    groups = _groups(optimizer)
    followed = frozenset[int]().union(*(ids for group, ids in groups.items() if group.control.size == job.control.size))
    return all(
        id(parameter) in followed or not optimizer.state.get(parameter) for parameter in parameters_of(optimizer)
    )


def showing_its_part(optimizer: Optimizer) -> contextlib.AbstractContextManager[None]:
    return _shard(optimizer).showing_its_part()


def part_of(optimizer: Optimizer) -> Any:
    if not _shard(optimizer).is_whole and not _groups(optimizer):
        raise InstepError(
            f"this {type(optimizer).__name__} is sharded, and its model is no longer replicated.\n"
            "Save it before instep.release, or replicate the model again."
        )
    with showing_its_part(optimizer):
        return optimizer.state_dict()


def consolidate(optimizer: Optimizer, to: int | None = 0) -> None:
    """Let `state_dict()` give the whole state on rank `to` of the group, or on all, until the next step. Collective."""
    part, spread = part_of(optimizer), set(map(id, _shard(optimizer).spread()))
    numbers = [number for group in part["param_groups"] for number in group["params"]]
    shared = {n for n, parameter in zip(numbers, parameters_of(optimizer), strict=True) if id(parameter) in spread}
    own = {number: state for number, state in part["state"].items() if state and number in shared}
    has_all = True
    for group in _groups(optimizer):
        with group.collective_scope():
            own = _gathered(group, own, to)
        has_all &= to in (None, group.control.rank)
    whole = part["state"] | own
    _shard(optimizer).gathered = {n: whole[n] for n in numbers if n in whole} | whole if has_all else None


def _gathered(group: ReplicaGroup, own: dict[int, Any], to: int | None) -> dict[int, Any]:
    if to is not None and to >= group.control.size:
        raise ArgumentError(f"to is {to}, but there are {group.control.size} ranks.\nPass one of them.")
    transport, rank = group.barrier(SyncReason.JOB, "consolidate_state_dict", str(to)).transport, group.control.rank

    def carried(route: copier.Route, state: dict[int, Any]) -> dict[int, Any]:
        sent, recipe = copier.Parcel(route, plain.encode(state, "the optimizer")).deliver()
        return state if route.is_source else dict(plain.decode(sent, recipe, None))

    whole = dict(own)
    for source in range(1, group.control.size):
        if rank in (0, source):
            # A wrapper such as Lookahead may keep something for every parameter on every rank.
            for number, state in carried(copier.between(transport, source, 0), own).items():
                whole[number] = state | whole.get(number, {})
    if to is None:
        return carried(copier.to_all(transport, 0), whole)
    return carried(copier.between(transport, 0, to), whole) if to and rank in (0, to) else whole


def forget_gathered(things: Iterable[object]) -> None:
    for thing in things:
        for optimizer in optimizers_in(thing):
            _shard(optimizer).gathered = None


def choose_share(optimizer: Optimizer, numbers: list[int], with_state: list[int]) -> tuple[list[Tensor], list[int]]:
    """Give the parameters whose state one rank each will have, and the numbers of all that this rank takes."""
    wanted = dict.fromkeys(with_state)
    # If their lengths differ, torch will say so.
    pairs = [(n, p) for n, p in zip(numbers, parameters_of(optimizer), strict=False) if n in wanted]
    spread = []
    for group, followed in _groups(optimizer).items():
        shared = [(n, p) for n, p in pairs if id(p) in followed and is_ordinary(p)]
        ranks = balance([parameter.nbytes for _, parameter in shared], [0] * group.control.size)
        for (number, parameter), rank in zip(shared, ranks, strict=True):
            spread.append(parameter)
            if rank != group.control.rank:
                del wanted[number]
    return spread, list(wanted)


def keep(optimizer: Optimizer) -> Callable[[], None]:
    """Give the call that puts its state back. `load_state_dict` makes new objects, and leaves these as they are."""
    state, groups, spread = optimizer.state, optimizer.param_groups, _shard(optimizer).spread()

    def put_back() -> None:
        optimizer.state, optimizer.param_groups = state, groups
        _shard(optimizer).note_new_state(spread)

    return put_back

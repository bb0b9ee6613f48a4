"""Consolidates a sharded optimizer's state in host memory, and shards it again. No device ever holds all of it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from instep._engine.collectives import transfer
from instep._engine.group import ReplicaGroup
from instep._engine.runtime import runtime
from instep._engine.sharding.shard import OptimizerShard, all_sharded, shard_of
from instep._protocol.sharding import balance_loads
from instep._protocol.sync_points import SyncReason
from instep._tensors.kinds import is_plain_dense
from instep._tensors.serialization import weights_only
from instep._torch.optim import parameters_of
from instep._utils.errors import ArgumentError, InstepError


def optimizers_in(thing: Any) -> list[Optimizer]:
    """Return the thing if it is a sharded optimizer, or else the sharded optimizers whose state is in its own."""
    if isinstance(thing, Optimizer) and shard_of(thing):
        return [thing]
    if not (sharded := all_sharded()) or isinstance(thing, nn.Module | type) or not hasattr(thing, "state_dict"):
        return []
    asked: list[Optimizer] = []
    with contextlib.ExitStack() as stack, contextlib.suppress(Exception):  # saving the state will raise it again
        for optimizer in sharded:
            stack.enter_context(showing_local_shard(optimizer))
            stack.enter_context(optimizer.register_state_dict_pre_hook(asked.append))
        thing.state_dict()
    # A wrapper such as Lookahead may share the inner optimizer's state, and never call its `state_dict`.
    return [each for each in sharded if each in asked or each.state is getattr(thing, "state", None)]


def parameter_indices(state_dict: Any) -> list[int]:
    """Return the keys by which an optimizer's `state_dict` knows its parameters, in their order."""
    return [index for group in state_dict["param_groups"] for index in group["params"]]


def _shard(optimizer: Optimizer) -> OptimizerShard:
    shard = shard_of(optimizer)
    assert shard is not None
    return shard


def _groups(optimizer: Optimizer) -> dict[ReplicaGroup, frozenset[int]]:
    """Return the groups of several ranks that replicate any of its parameters, with the ids of all that each does."""
    own_ids = set(map(id, parameters_of(optimizer)))
    groups = (group for group in runtime.groups if not group.closed and group.control.world_size > 1)
    replicated = {group: frozenset[int]().union(*(replica.scan.ids for replica in group.replicas)) for group in groups}
    return {group: ids for group, ids in replicated.items() if not ids.isdisjoint(own_ids)}


def spans_job(optimizer: Optimizer, job: ReplicaGroup) -> bool:
    """Say whether every parameter that has state is replicated over all ranks of the job."""
    job_wide = (ids for group, ids in _groups(optimizer).items() if group.control.world_size == job.control.world_size)
    replicated = frozenset[int]().union(*job_wide)
    return all(id(each) in replicated or not optimizer.state.get(each) for each in parameters_of(optimizer))


def showing_local_shard(optimizer: Optimizer) -> contextlib.AbstractContextManager[None]:
    """Inside this, `state_dict()` returns this rank's shard, and does not refuse."""
    return _shard(optimizer).allow_partial_state()


def local_state_dict(optimizer: Optimizer) -> Any:
    """Return this rank's shard of the state. Raise if the other shards can no longer be gathered."""
    if not _shard(optimizer).has_full_state and not _groups(optimizer):
        raise InstepError(
            f"this {type(optimizer).__name__} is sharded, and its model is no longer replicated.\n"
            "Save it before instep.release, or replicate the model again."
        )
    with showing_local_shard(optimizer):
        return optimizer.state_dict()


def consolidate(optimizer: Optimizer, to: int | None = 0) -> None:
    """Make `state_dict()` return the whole state on rank `to`, or on all if None, until the next step. Collective."""
    local, sharded_ids = local_state_dict(optimizer), set(map(id, _shard(optimizer).sharded_parameters()))
    indices = parameter_indices(local)
    sharded = {index for index, each in zip(indices, parameters_of(optimizer), strict=True) if id(each) in sharded_ids}
    states = {index: state for index, state in local["state"].items() if state and index in sharded}
    has_all = True
    for group in _groups(optimizer):
        with group.collective_scope():
            states = _gather_states(group, states, to)
        has_all &= to in (None, group.control.rank)
    whole = local["state"] | states
    in_order = {index: whole[index] for index in indices if index in whole} | whole
    _shard(optimizer).consolidated_state = in_order if has_all else None


def _gather_states(group: ReplicaGroup, own: dict[int, Any], to: int | None) -> dict[int, Any]:
    """Merge all ranks' states of parameters on rank 0, and pass them on from there."""
    if to is not None and to >= group.control.world_size:
        raise ArgumentError(f"to is {to}, but there are {group.control.world_size} ranks.\nPass one of them.")
    transport, rank = group.barrier(SyncReason.JOB, "consolidate_state_dict", str(to)).transport, group.control.rank

    def send(route: transfer.Route, states: dict[int, Any]) -> dict[int, Any]:
        encoded = transfer.TreeTransfer(route, weights_only.encode(states, "the optimizer")).deliver()
        return states if route.is_source else dict(weights_only.decode(*encoded))

    whole = dict(own)
    for source in range(1, group.control.world_size):
        if rank in (0, source):
            # A wrapper such as Lookahead may keep something for every parameter on every rank.
            for index, state in send(transfer.between(transport, source, 0), own).items():
                whole[index] = state | whole.get(index, {})
    if to is None:
        return send(transfer.to_all(transport, 0), whole)
    return send(transfer.between(transport, 0, to), whole) if to and rank in (0, to) else whole


def forget_consolidated(things: Iterable[object]) -> None:
    for thing in things:
        for optimizer in optimizers_in(thing):
            _shard(optimizer).consolidated_state = None


def choose_shard(optimizer: Optimizer, indices: list[int], with_state: list[int]) -> tuple[list[Tensor], list[int]]:
    """Divide a saved state among the ranks.

    Return the parameters whose state only one rank will have, and the indices of all the state that this rank takes.
    """
    wanted = dict.fromkeys(with_state)
    pairs = zip(indices, parameters_of(optimizer), strict=False)  # if their lengths differ, torch will say so
    saved = [(index, parameter) for index, parameter in pairs if index in wanted]
    sharded = []
    for group, ids in _groups(optimizer).items():
        replicated = [
            (index, parameter) for index, parameter in saved if id(parameter) in ids and is_plain_dense(parameter)
        ]
        owners = balance_loads([parameter.nbytes for _, parameter in replicated], [0] * group.control.world_size)
        for (index, parameter), owner in zip(replicated, owners, strict=True):
            sharded.append(parameter)
            if owner != group.control.rank:
                del wanted[index]
    return sharded, list(wanted)


def back_up(optimizer: Optimizer) -> Callable[[], None]:
    """Return a function that restores the present state. It needs no copy, as `load_state_dict` makes new objects."""
    state, groups, sharded = optimizer.state, optimizer.param_groups, _shard(optimizer).sharded_parameters()

    def restore() -> None:
        optimizer.state, optimizer.param_groups = state, groups
        _shard(optimizer).after_state_replaced(sharded)

    return restore

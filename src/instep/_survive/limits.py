"""Refuses what a job could not do again, or a newcomer could not get, as soon as it shows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch.distributed as dist
from torch.optim import Optimizer

from instep._checkpoint import stateful
from instep._checkpoint.checkpoint_file import METADATA_KEY
from instep._engine.group import ReplicaGroup
from instep._engine.hooks.parameter_owners import ParameterOwners
from instep._engine.runtime import runtime
from instep._engine.sharding.shard import shard_of
from instep._tensors.dense import is_dense
from instep._tensors.pytree import tree_leaves
from instep._torch.optim import parameters_of, uses_loss_value
from instep._utils.errors import RefusalError, format_list

_GENERATORS = "the global generators"
_KEEP_IN_AN_OBJECT = "Count steps with batches.step. Pass anything else as an object with a state_dict."


def refuse(fault: str, fix: str) -> NoReturn:
    raise RefusalError(f"this script cannot run under --survive: {fault}.\n{fix}")


def refuse_without_load(what: str) -> NoReturn:
    refuse(
        f"{what} comes before instep.load has been given a Batches and training has begun on it, and there a "
        "newcomer is still alone",
        "Train on instep.Batches. First call instep.load(path, missing_ok=True, batches=batches, model=model, ...).",
    )


def check_start(given: dict[str, Any]) -> None:
    if dist.get_pg_count() > 1:
        refuse("it has made a process group of its own, which would break with the first loss", "Use the default one.")
    for name, thing in given.items():
        thing = stateful.as_stateful(thing)
        if not stateful.has_state(thing) and not stateful.is_bare_parameter(thing):
            refuse(f"{name} is a plain value, whose present value no rank could tell a newcomer", _KEEP_IN_AN_OBJECT)
        if stateful.is_sharded(thing):
            refuse(f"{name} is sharded, so a part of its state would die with each rank", "Do not shard it.")


class NoPlainValues(dict[str, Any]):
    """What `load` returns. A script that looks for a count of steps in it would start a newcomer from zero."""

    def __missing__(self, *_: object) -> NoReturn:
        refuse("it reads a plain value from instep.load, which a newcomer would not get", _KEEP_IN_AN_OBJECT)

    __contains__ = __iter__ = get = items = keys = __missing__


def check_optimizer(optimizer: Optimizer, owners: ParameterOwners, group: ReplicaGroup) -> None:
    name = type(optimizer).__name__
    if shard_of(optimizer) or stateful.is_sharded(optimizer):
        refuse(f"its {name} is sharded, so a part of its state would die with each rank", "Do not shard it.")
    if uses_loss_value(type(optimizer)):
        refuse(f"{name} steers by a loss that each rank adds up for itself", "Use another optimizer.")
    if any(each.grad is not None for each in parameters_of(optimizer) if id(each) in owners.unreplicated_ids):
        refuse(f"its {name} steps parameters that are not replicated, and so die with their rank", "Replicate them.")
    if len(runtime.groups) > 1:
        refuse("it uses a process group of its own, which would break with the first loss", "Use the default one.")
    if any(member.comm_hook is not None for member in group.models):
        refuse("a communication hook has collectives, and perhaps a state, of its own", "Use reduce_dtype instead.")


def lacking_in(given: dict[str, Any]) -> Callable[[Any], bool]:
    """Give a test for whether a value is a tensor that is in the state of none of these things."""
    tensors = tree_leaves([stateful.local_state(stateful.as_stateful(thing)) for thing in given.values()])
    held = {tensor.data_ptr() for tensor in tensors if is_dense(tensor)}
    return lambda value: is_dense(value) and value.numel() > 0 and value.data_ptr() not in held


def check_state(given: dict[str, Any], group: ReplicaGroup) -> None:
    """Refuse models and optimizers that are trained, and that `load` did not get."""
    is_lacking = lacking_in(given)
    fix = "Pass it to instep.load, which is where a newcomer gets its state."
    for optimizer in group.optimizers():
        stepped = set(map(id, parameters_of(optimizer)))
        for replica in group.replicas:
            named = replica.named_parameters().items()
            if names := [
                name for name, each in named if each.requires_grad and id(each) in stepped and is_lacking(each)
            ]:
                refuse(f"instep.load did not get the {replica.title} that trains {format_list(names)}", fix)
        if any(is_lacking(value) for state in optimizer.state.values() for value in state.values()):
            refuse(f"instep.load did not get its {type(optimizer).__name__}", fix)
    if any(replica.trains_locally for replica in group.replicas):
        refuse("it steps under no_sync, so each rank has weights of its own", "Step outside no_sync.")


def what_differs(content: dict[str, Any], with_generators: bool) -> list[str]:
    """Name the things of a checkpoint's content that are not equal on all ranks."""
    about = content[METADATA_KEY]
    names = {name for own in about.get("others", {}).values() for name, entry in own.items() if not entry["is_a_copy"]}
    return sorted(names) + [_GENERATORS] * (with_generators and len(about["generators"]) > 1)


def refuse_differing(names: list[str]) -> NoReturn:
    fix = "Change it only outside the parts, alike on all ranks, as from what batch.backward or batch.map returns."
    if names == [_GENERATORS]:
        fix = "Draw alike on all ranks, without seed_each_rank. Batches gives each part its own random numbers."
    refuse(f"each rank has its own state of {format_list(names)}, which would die with it", fix)

"""Refuses, as early as possible, a script whose work the survivors could not repeat, or a joining rank not get."""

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

_RNGS = "the global RNGs"
_KEEP_IN_AN_OBJECT = "Count steps with batches.step. Pass anything else as an object with a state_dict."


def refuse(problem: str, fix: str) -> NoReturn:
    raise RefusalError(f"this script cannot run under --survive: {problem}.\n{fix}")


def refuse_before_load(what: str) -> NoReturn:
    refuse(
        f"{what} comes before instep.load has been given a Batches and training has begun on it, and there a "
        "joining rank is still alone",
        "Train on instep.Batches. First call instep.load(path, missing_ok=True, batches=batches, model=model, ...).",
    )


def check_load(things: dict[str, Any]) -> None:
    """Refuse extra process groups, and arguments of `instep.load` whose state rank 0 could not send."""
    if dist.get_pg_count() > 1:
        refuse("it has made a process group of its own, which would break when a rank is lost", "Use the default one.")
    for name, thing in things.items():
        thing = stateful.as_stateful(thing)
        if not stateful.has_state(thing) and not stateful.is_bare_parameter(thing):
            refuse(f"{name} is a plain value, which no rank could send to a joining rank", _KEEP_IN_AN_OBJECT)
        if stateful.is_sharded(thing):
            problem = f"{name} is sharded, so some of its state would die with each rank"
            refuse(problem, "Use instep.replicate in place of FSDP2's fully_shard, and leave out instep.shard.")


class NoPlainValues(dict[str, Any]):
    """The result of `instep.load`. It refuses to be searched for a step count, which a joining rank would not find."""

    def __missing__(self, *_: object) -> NoReturn:
        refuse("it reads a plain value from instep.load, which a joining rank would not get", _KEEP_IN_AN_OBJECT)

    __contains__ = __iter__ = get = items = keys = __missing__


def check_optimizer(optimizer: Optimizer, owners: ParameterOwners, group: ReplicaGroup) -> None:
    """At an optimizer's first step, refuse ways of training in which the ranks have different state."""
    name = type(optimizer).__name__
    if shard_of(optimizer) or stateful.is_sharded(optimizer):
        refuse(f"its {name} is sharded, so some of its state would die with each rank", "Do not shard it.")
    if uses_loss_value(type(optimizer)):
        refuse(f"{name} uses a loss that each rank adds up for itself", "Use another optimizer.")
    if any(each.grad is not None for each in parameters_of(optimizer) if id(each) in owners.unreplicated_ids):
        refuse(f"its {name} steps parameters that are not replicated, and so die with their rank", "Replicate them.")
    if len(runtime.groups) > 1:
        refuse("it uses a process group of its own, which would break when a rank is lost", "Use the default one.")
    if any(model.comm_hook is not None for model in group.models):
        refuse("a communication hook has collectives, and perhaps a state, of its own", "Use reduce_dtype instead.")


def missing_from(things: dict[str, Any]) -> Callable[[Any], bool]:
    """Return a test for whether a value is a tensor that is in the state of none of these things."""
    tensors = tree_leaves([stateful.local_state(stateful.as_stateful(thing)) for thing in things.values()])
    held = {tensor.data_ptr() for tensor in tensors if is_dense(tensor)}
    return lambda value: is_dense(value) and value.numel() > 0 and value.data_ptr() not in held


def check_trained_state(things: dict[str, Any], group: ReplicaGroup) -> None:
    """Refuse models and optimizers that are trained, and that `instep.load` did not get."""
    is_missing = missing_from(things)
    fix = "Pass it to instep.load, which is where a joining rank gets its state."
    for optimizer in group.optimizers():
        stepped = set(map(id, parameters_of(optimizer)))
        for replica in group.replicas:
            names = [
                name
                for name, parameter in replica.named_parameters().items()
                if parameter.requires_grad and id(parameter) in stepped and is_missing(parameter)
            ]
            if names:
                refuse(f"instep.load did not get the {replica.title} that trains {format_list(names)}", fix)
        if any(is_missing(value) for state in optimizer.state.values() for value in state.values()):
            refuse(f"instep.load did not get its {type(optimizer).__name__}", fix)
    if any(replica.trains_locally for replica in group.replicas):
        refuse("it steps under no_sync, so each rank has weights of its own", "Step outside no_sync.")


def differing_between_ranks(content: dict[str, Any], with_rngs: bool) -> list[str]:
    """Name the things of a checkpoint's content that are not equal on all ranks."""
    metadata = content[METADATA_KEY]
    other_ranks = metadata.get("others", {}).values()
    names = sorted({name for entries in other_ranks for name, entry in entries.items() if not entry["is_a_copy"]})
    if with_rngs and len(metadata["generators"]) > 1:
        names.append(_RNGS)
    return names


def refuse_differing(names: list[str]) -> NoReturn:
    fix = "Change it only outside the parts, alike on all ranks, as from what batch.backward or batch.map returns."
    if names == [_RNGS]:
        fix = "Draw alike on all ranks, without seed_each_rank. Batches gives each part its own random numbers."
    refuse(f"each rank has its own state of {format_list(names)}, which would die with it", fix)

"""Saves and restores gradients that no optimizer has stepped on yet, as when accumulating across an epoch's end."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from instep._checkpoint import dtensor_gradients, rank_diffs
from instep._checkpoint.job_ranks import JobRanks
from instep._checkpoint.stateful import copy_to_host, has_state, is_bare_parameter, local_state
from instep._engine.model.replica import Replica
from instep._engine.runtime import runtime
from instep._tensors.dense import is_dense, memory_key
from instep._tensors.pytree import tree_leaves
from instep._torch.dtensors import fsdp_modules, ids_with_unreduced_gradients
from instep._torch.optim import parameters_of
from instep._torch.tensors import dense_components, is_dtensor, without_compile_prefix
from instep._utils.errors import ArgumentError

NamedTensors = dict[tuple[str, str], Tensor]  # by the name of a thing, and of a parameter in it


class PendingGradients:
    """The gradients for `save` to write: the `means` over all ranks, and those that are each rank's `own`."""

    def __init__(self, means: NamedTensors, own: NamedTensors) -> None:
        self._state = {"means": means, "own": own}

    def state_dict(self) -> dict[str, NamedTensors]:
        return self._state


def find_pending(ranks: JobRanks, things: dict[str, Any]) -> PendingGradients | None:
    """Return the gradients that still wait for a step, if any. Collective.

    Those that a step has already used and left in `.grad` are not saved.
    """
    unstepped, sharded = _unstepped_ids(things), sharded_gradients(things)
    if not ranks.where(unstepped or dtensor_gradients.any_unstepped(list(sharded.values()))):
        return None
    job_wide = [group for group in runtime.groups if group.control.world_size == ranks.world_size]
    averaged_ids = _ids(replica for group in job_wide for replica in group.replicas if not _may_differ(replica))
    replicated_ids = _ids(runtime.replicas())
    means: NamedTensors = {}
    own: NamedTensors = {}
    seen = set()
    for key, parameter in _parameters(things).items():
        # Nothing tells whether an unreplicated parameter's gradient was stepped on, so it is saved with the others.
        is_untracked = id(parameter) not in replicated_ids and type(parameter.grad) is Tensor
        is_pending = id(parameter) in unstepped or is_untracked
        if is_pending and id(parameter) not in seen and parameter.grad is not None:
            (means if id(parameter) in averaged_ids else own)[key] = parameter.grad.detach()
        seen.add(id(parameter))
    if not would_be_stepped(ranks, (means | own | sharded).values()):
        return None
    digests = rank_diffs.digests(means)
    if ranks.where(digests != ranks.broadcast(digests).deliver()):
        means = _mean(ranks, means)
    return PendingGradients(means | sharded, own)


def would_be_stepped(ranks: JobRanks, gradients: Iterable[Any]) -> bool:
    """Say whether any gradient is not zero, and all are finite, or else a loss scaler skips the step. Collective."""
    values = [value for each in gradients for value in dense_components(each.to_local() if is_dtensor(each) else each)]
    return bool(ranks.where(any(map(Tensor.any, values)))) and not ranks.where(
        not all(v.isfinite().all() for v in values)
    )


def sharded_gradients(things: dict[str, Any]) -> NamedTensors:
    """Return the gradients of the things' DTensor parameters, each under its first name."""
    if not fsdp_modules():  # then no object of the user's need be asked for its state
        things = {name: each for name, each in things.items() if isinstance(each, nn.Module | Optimizer | Tensor)}
    first = {}
    for key, parameter in _parameters(things).items():
        if is_dtensor(parameter) and parameter.grad is not None and id(parameter) not in first:
            first[id(parameter)] = key, parameter.grad
    return dict(first.values())


def has_unreduced(things: dict[str, Any]) -> bool:
    """Say whether FSDP2 holds gradients of the things' parameters that it has not put in `.grad` yet."""
    return bool(ids := ids_with_unreduced_gradients()) and not ids.isdisjoint(map(id, _parameters(things).values()))


def _may_differ(replica: Replica) -> bool:
    return replica.trains_locally or replica.options.replicas_may_differ


def _ids(replicas: Iterable[Replica]) -> frozenset[int]:
    return frozenset[int]().union(*(replica.scan.ids for replica in replicas))


def _unstepped_ids(things: dict[str, Any]) -> set[int]:
    """Return the ids of the replicated parameters whose gradients still wait for a step."""
    found: set[int] = set()
    for replica in runtime.replicas():
        snapshot, gradient_state = replica.read_gradients(), replica.gradient_state
        mask = gradient_state.fresh | gradient_state.pending
        if not _may_differ(replica):  # a step that averages nothing leaves them marked as assigned
            mask |= gradient_state.assigned
        found.update(map(id, (mask & snapshot.present & replica.owned).select(snapshot.parameters)))
    optimizers = [thing for thing in things.values() if hasattr(thing, "param_groups")]
    optimizers += [optimizer for group in runtime.groups for optimizer in group.optimizers()]
    # A parameter that no optimizer holds waits for no step.
    return found & {id(each) for optimizer in optimizers for each in parameters_of(optimizer)} if optimizers else found


def _mean(ranks: JobRanks, own: NamedTensors) -> NamedTensors:
    """Average what was accumulated under no_sync. The mean is stored once, and serves any number of ranks."""
    size = ranks.world_size
    total = {key: copy_to_host(gradient).div_(size) for key, gradient in own.items()} if ranks.is_rank0 else {}
    for rank in ranks.own_pairs(range(size)):
        sent = ranks.send(rank, 0, own).deliver()
        for key, gradient in sent.items() if ranks.is_rank0 else ():
            term = gradient / size
            if key not in total:
                total[key] = term
            else:  # torch adds a sparse tensor to a dense one, and not the other way round
                total[key] = term + total[key] if total[key].is_sparse else total[key] + term
    return dict(ranks.broadcast(total).deliver())


def _parameters(things: dict[str, Any]) -> NamedTensors:
    """Name the things' parameters. Models come first, since their names outlast a change of the optimizer."""
    for module in fsdp_modules():
        module.reshard()  # as `state_dict` does. After a forward pass alone, a root has stand-ins for its parameters.
    names = sorted(things, key=lambda name: (not isinstance(things[name], nn.Module), name))
    return {(name, key): each for name in names for key, each in _parameters_in(things[name]).items()}


def _parameters_in(thing: Any) -> dict[str, Tensor]:
    if isinstance(thing, nn.Module):
        return {without_compile_prefix(name): each for name, each in thing.named_parameters()}
    if not has_state(thing):
        return {"": thing} if is_bare_parameter(thing) else {}
    if hasattr(thing, "param_groups"):
        return {str(number): each for number, each in enumerate(parameters_of(thing))}
    # In an object of the user's, such as a trainer, the parameters are recognised by their memory.
    replicated = (each for replica in runtime.replicas() for each in replica.named_parameters().values())
    sharded = (each for module in fsdp_modules() for each in module.parameters())
    by_memory = {key: each for each in (*replicated, *sharded) if (key := _memory_of(each)) is not None}
    values: list[Any] = []
    with contextlib.suppress(Exception):  # saving the state will raise it again, on all ranks
        values = tree_leaves(local_state(thing))
    held = (by_memory.get(_memory_of(value)) for value in values)
    return {str(number): each for number, each in enumerate(each for each in held if each is not None)}


def _memory_of(value: Any) -> object:
    if is_dtensor(value):  # FSDP2 pads its shards, so even an empty one has a storage
        shard = value.detach().to_local()
        return shard.device, shard.untyped_storage().data_ptr(), shard.storage_offset(), value.shape
    return memory_key(value) if is_dense(value) else None


class GradientLoader:
    """Loads saved gradients into the `.grad` of the things' parameters, as if it were one more thing."""

    def __init__(self, things: dict[str, Any]) -> None:
        self._things = things

    def state_dict(self) -> dict[str, NamedTensors]:
        """Return the present gradients, which a failed `load` puts back."""
        named = _parameters(self._things).items()
        return {"means": {}, "own": {key: each.grad for key, each in named if each.grad is not None}}

    def layout(self) -> dict[str, NamedTensors]:
        """Return a state in which each parameter stands for its gradient, which is sharded as it is."""
        parameters = _parameters(self._things)
        return {"means": parameters, "own": parameters}

    def load_state_dict(self, state: dict[str, NamedTensors]) -> None:
        parameters = _parameters(self._things)
        saved = {key: gradient for key, gradient in (state["means"] | state["own"]).items() if key[0] in self._things}
        for name, key in saved:
            if (name, key) not in parameters or parameters[name, key].shape != saved[name, key].shape:
                raise ArgumentError(
                    f"it has a gradient for parameter {key} of {name}, which fits none that {name} has now.\n"
                    f"Build and replicate it as it was when it was saved, or leave {name} out."
                )
        for parameter in parameters.values():
            parameter.grad = None
        for name_and_key, gradient in saved.items():
            parameter = parameters[name_and_key]
            parameter.grad = gradient.to(parameter.device, parameter.grad_dtype or gradient.dtype)
        # Mark the means as synced, since averaging equal numbers again can change their last bit.
        means = frozenset(id(parameters[each]) for each in saved if each in state["means"])
        for replica in runtime.replicas():
            replica.gradient_state.after_sync(replica.read_gradients(), replica.mask_of_ids(means), replica.owned)


def should_restore(saved: list[str], things: dict[str, Any]) -> bool:
    """Say whether `load` restores the gradients. `saved` names the file's things that have state.

    It does not if it takes only models and leaves other state behind, since that begins another run.
    """
    loaded = {name for name, thing in things.items() if has_state(thing)}
    return loaded.issuperset(saved) or not all(isinstance(things[name], nn.Module) for name in loaded)

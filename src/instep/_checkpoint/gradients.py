"""Keeps the gradients that no optimizer has stepped on yet, such as those of an accumulation over an epoch's end."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from instep._checkpoint import per_rank
from instep._checkpoint.stateful import has_state, is_trained, on_host, own_state
from instep._checkpoint.together import Ranks
from instep._engine.collectives import copier
from instep._engine.model.replica import Replica
from instep._engine.runtime import runtime
from instep._tensors import nests
from instep._torch.optim import parameters_of
from instep._torch.tensors import plain_parts, without_compile_prefix
from instep._utils.errors import ArgumentError

Named = dict[tuple[str, str], Tensor]  # by the name of a thing, and of a parameter in it


class Pending:
    """What `save` writes: the `means` over all ranks, and the gradients that are each rank's `own`."""

    def __init__(self, means: Named, own: Named) -> None:
        self._state = {"means": means, "own": own}

    def state_dict(self) -> dict[str, Named]:
        return self._state


def pending_in(ranks: Ranks, things: dict[str, Any]) -> Pending | None:
    """Collective. Gradients that a step has left behind are not pending, and cost nothing."""
    unstepped = _unstepped(things)
    if not ranks.where(unstepped):
        return None
    size = ranks.group.control.size
    shared = [r for g in runtime.groups if g.control.size == size for r in g.replicas if not _is_apart(r)]
    shared_ids, followed = _ids(shared), _ids(runtime.replicas())
    means: Named = {}
    own: Named = {}
    seen = set()
    for key, parameter in _parameters(things).items():
        # Nothing tells whether those of an ignored parameter were stepped on, so they go with the others.
        is_pending = id(parameter) in unstepped or (id(parameter) not in followed and type(parameter.grad) is Tensor)
        if is_pending and id(parameter) not in seen and parameter.grad is not None:
            (means if id(parameter) in shared_ids else own)[key] = parameter.grad.detach()
        seen.add(id(parameter))
    values = [part for gradient in (means | own).values() for part in plain_parts(gradient)]
    # Those that are not finite are what a loss scaler leaves behind when it leaves out the step.
    if not ranks.where(any(map(Tensor.any, values))) or ranks.where(not all(v.isfinite().all() for v in values)):
        return None
    digests = per_rank.digests(means)
    if ranks.where(digests != ranks.from_first(digests).deliver()):
        means = _mean(ranks, means)
    return Pending(means, own)


def _is_apart(replica: Replica) -> bool:
    return replica.trains_locally or replica.options.replicas_may_differ


def _ids(replicas: Iterable[Replica]) -> frozenset[int]:
    return frozenset[int]().union(*(replica.scan.ids for replica in replicas))


def _unstepped(things: dict[str, Any]) -> set[int]:
    """Give the ids of the replicated parameters whose gradients still wait for a step."""
    found: set[int] = set()
    for replica in runtime.replicas():
        now, gradient_state = replica.read_gradients(), replica.gradient_state
        mask = gradient_state.fresh | gradient_state.pending
        if not _is_apart(replica):  # a step that averages nothing leaves them marked as assigned
            mask |= gradient_state.assigned
        found.update(map(id, (mask & now.present & replica.owned).select(now.parameters)))
    optimizers = [thing for thing in things.values() if hasattr(thing, "param_groups")]
    optimizers += [optimizer for group in runtime.groups for optimizer in group.optimizers()]
    # The rest of a model, of which only a part is trained, waits for no step.
    return found & {id(each) for optimizer in optimizers for each in parameters_of(optimizer)} if optimizers else found


def _mean(ranks: Ranks, own: Named) -> Named:
    """Average what was accumulated under no_sync. The mean is stored once, and serves any number of ranks."""
    size = ranks.group.control.size
    total = {key: on_host(gradient).div_(size) for key, gradient in own.items()} if ranks.is_first else {}
    for rank in ranks.partners(range(size)):
        sent = ranks.parcel(rank, 0, own).deliver()
        for key, gradient in sent.items() if ranks.is_first else ():
            share, before = gradient / size, total.get(key)
            # Torch adds a sparse tensor to a dense one, and not the other way round.
            total[key] = share if before is None else share + before if before.is_sparse else before + share
    return dict(ranks.from_first(total).deliver())


def _parameters(things: dict[str, Any]) -> Named:
    """Name the things' parameters. Models come first, since their names outlast a change of the optimizer."""
    names = sorted(things, key=lambda name: (not isinstance(things[name], nn.Module), name))
    return {(name, key): each for name in names for key, each in _parameters_in(things[name]).items()}


def _parameters_in(thing: Any) -> dict[str, Tensor]:
    if isinstance(thing, nn.Module):
        return {without_compile_prefix(name): each for name, each in thing.named_parameters()}
    if not has_state(thing):
        return {"": thing} if is_trained(thing) else {}
    if hasattr(thing, "param_groups"):
        return {str(number): each for number, each in enumerate(parameters_of(thing))}
    # An object of the user's, such as a trainer, shows the models that it holds by their memory.
    replicated = (each for replica in runtime.replicas() for each in replica.named_parameters().values())
    by_memory = {copier.memory_of(each): each for each in replicated if copier.is_dense(each)}
    values: list[Any] = []
    with contextlib.suppress(Exception):  # the call that counts will raise it again, on all ranks
        nests.mapped(values.append, own_state(thing))
    held = (by_memory.get(copier.memory_of(value)) for value in values if copier.is_dense(value))
    return {str(number): each for number, each in enumerate(each for each in held if each is not None)}


class Restored:
    """What `load` gives that state to: the gradients of the things that it got."""

    def __init__(self, things: dict[str, Any]) -> None:
        self._things = things

    def state_dict(self) -> dict[str, Named]:
        """Give those that are there now, which a failed `load` puts back."""
        named = _parameters(self._things).items()
        return {"means": {}, "own": {key: each.grad for key, each in named if each.grad is not None}}

    def load_state_dict(self, state: dict[str, Named]) -> None:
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
        for place, gradient in saved.items():
            parameter = parameters[place]
            parameter.grad = gradient.to(parameter.device, parameter.grad_dtype or gradient.dtype)
        # The ledger would doubt them otherwise, and a second mean of equal numbers can change their last bit.
        means = frozenset(id(parameters[place]) for place in saved if place in state["means"])
        for replica in runtime.replicas():
            replica.gradient_state.after_sync(replica.read_gradients(), replica.mask_of_ids(means), replica.owned)


def are_wanted(saved: list[str], given: dict[str, Any]) -> bool:
    """A `load` that takes only the weights out of a run's file begins another run. `saved` names the file's states."""
    has_state_given = {name for name, thing in given.items() if has_state(thing)}
    return has_state_given.issuperset(saved) or not all(isinstance(given[name], nn.Module) for name in has_state_given)

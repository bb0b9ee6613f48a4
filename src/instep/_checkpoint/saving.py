"""`save`. Rank 0 writes its own state, and whatever the other ranks have that differs from it."""

from __future__ import annotations

import copy
import functools
import os
from typing import Any

from torch import Tensor

from instep._checkpoint import background_save, checkpoint_file, gradients, per_rank, remote, sharded_state, together
from instep._checkpoint.checkpoint_file import GRADIENTS, RESERVED
from instep._checkpoint.stateful import adapted, has_state, is_spread, on_host
from instep._checkpoint.together import Ranks
from instep._data.batches import Batches
from instep._data.sampler import DistributedSampler
from instep._engine.broadcast.whole_models import combine_buffers, heal_rounding
from instep._engine.collectives import copier
from instep._engine.runtime import runtime
from instep._tensors import nests, plain
from instep._torch import rng
from instep._torch.autograd import untraced
from instep._torch.tensors import plain_parts
from instep._utils.errors import ArgumentTypeError, DriftError, RefusalError, name_ranks, name_some

_WHOLE = "Any former file is whole."
Encoded = dict[str, tuple[Any, plain.Recipe]]


@untraced
def save(path: str | os.PathLike[str], *, wait: bool = True, **things: Any) -> None:
    """Write each thing's `state_dict`, or the value itself, and the generators' state. Collective.

    The former file stays whole until the new one is. With `wait=False` this returns once the state is copied.
    """
    if not isinstance(wait, bool):
        raise ArgumentTypeError(
            f"wait is a {type(wait).__name__}.\nPass True or False, and save a value under another name."
        )
    path = together.checked_path(path, things)
    wait = wait or not runtime.fault_tolerance.allows_background_save
    runtime.fault_tolerance.repeat("instep.save", functools.partial(_save, path, things, wait))


def _save(path: str, things: dict[str, Any], wait: bool) -> None:
    failure = f"could not save {path}"
    with together.meeting("save", things) as ranks:
        background_save.wait(ranks)
        with ranks.sharing_errors(failure, _WHOLE):  # with wait=False these would show only at the next save
            if ranks.is_first:
                checkpoint_file.refuse_other_format(path)
                if remote.is_url(path):
                    remote.locate(path)
        if ranks.where(_lacks_a_step(things)):
            raise RefusalError(
                f"{failure}: the last batch's gradients have not been stepped on, and a resumed run would go on "
                "at the next batch, without that step.\nSave after optimizer.step(), or after the loop has ended, and "
                f"not in a `finally`. If you have left out the step on purpose, call zero_grad() first. {_WHOLE}"
            )
        if pending := gradients.pending_in(ranks, {name: adapted(thing) for name, thing in things.items()}):
            things = things | {GRADIENTS: pending}
        try:
            content = content_of(ranks, things, failure)
        except DriftError:
            for group in runtime.groups:
                heal_rounding(group)
            content = content_of(ranks, things, failure)
        with ranks.sharing_errors(failure, _WHOLE):
            if content is not None and wait:
                checkpoint_file.write(path, content, before_renaming=runtime.fault_tolerance.confirm_membership)
            elif content is not None:
                content = _snapshot(content)
        if not wait:
            background_save.start(ranks, path, content)


def _lacks_a_step(things: dict[str, Any]) -> bool:
    """A loss scaler leaves out the step on gradients that are not finite, and some scripts update by hand."""
    if not any(isinstance(thing, Batches) and thing._awaits_a_step() for thing in things.values()):
        return False
    if not runtime.counters.optimizer_steps and not any(hasattr(thing, "param_groups") for thing in things.values()):
        return False
    parameters = (parameter for replica in runtime.replicas() for parameter in replica.named_parameters().values())
    values = [part for each in parameters if each.grad is not None for part in plain_parts(each.grad)]
    return any(map(Tensor.any, values)) and all(each.isfinite().all() for each in values)


def content_of(ranks: Ranks, things: dict[str, Any], failure: str) -> dict[str, Any] | None:
    """Give, on the first rank, what a file of these things would hold. Its tensors are the live ones."""
    things = {name: adapted(thing) for name, thing in things.items()}
    for group in runtime.groups:
        combine_buffers(group)
    try:
        on_first_alone = {name for name in sorted(things) if _gather(ranks, things[name], name, failure)}
        return _collect(ranks, things, on_first_alone, failure)
    finally:
        sharded_state.forget_gathered(things.values())


def _gather(ranks: Ranks, thing: Any, name: str, failure: str) -> bool:
    """Bring together a state that is spread over the ranks. Say whether only the first rank then has it."""
    if isinstance(thing, Batches):
        thing._gather_places(name)
    if not is_spread(thing):
        return False
    if not (optimizers := sharded_state.optimizers_in(thing)):  # torch's ZeroRedundancyOptimizer
        thing.consolidate_state_dict(0)
        return True
    with ranks.sharing_errors(failure, _WHOLE):
        for optimizer in optimizers:
            plain.encode(sharded_state.part_of(optimizer), name)
    # The ranks of a smaller process group may have another model than rank 0, and so each keeps its group's state.
    is_one_group = not ranks.where(not all(sharded_state.spans(each, ranks.group) for each in optimizers))
    for optimizer in optimizers:
        sharded_state.consolidate(optimizer, to=0 if is_one_group else None)
    return is_one_group


def _collect(ranks: Ranks, things: dict[str, Any], on_first_alone: set[str], failure: str) -> dict[str, Any] | None:
    """Give the file's content, on the first rank."""
    # Any rank's state of instep's sampler serves all ranks.
    alike = on_first_alone | {name for name, thing in things.items() if isinstance(thing, DistributedSampler)}
    with ranks.sharing_errors(failure, _WHOLE):
        read = {name: thing for name, thing in things.items() if ranks.is_first or name not in alike}
        states = {
            name: plain.encode(each.state_dict() if has_state(each) else each, name) for name, each in read.items()
        }
        states[RESERVED] = rng.state(), None
        compared = [name for name in states if name not in alike and ranks.group.control.size > 1]
        digests = {name: per_rank.digests(states[name][0]) for name in compared}
    first = ranks.from_first(digests).deliver()
    changed = {name: per_rank.changes(states[name][0], digests[name], first[name]) for name in compared}
    own: dict[str, Any] = {
        name: {"pieces": pieces, "recipe": states[name][1]} for name, pieces in changed.items() if pieces
    }
    weights_differ = _say_if_weights_differ(ranks, own, failure)
    buffers = {
        b.data_ptr() for replica in runtime.replicas() for b in replica.scan.buffers().values() if copier.is_dense(b)
    }
    for entry in own.values():
        # Rank 0's serves for these on another number of ranks, as it does in training.
        are_buffers = (isinstance(piece, Tensor) and piece.data_ptr() in buffers for piece in entry["pieces"].values())
        entry["is_a_copy"] = weights_differ or all(are_buffers)
    others = {rank: ranks.parcel(rank, 0, own).deliver() for rank in ranks.partners(ranks.where(own))}
    return _content(things, states, others, ranks.group.control.size) if ranks.is_first else None


def _say_if_weights_differ(ranks: Ranks, own: dict[str, Any], failure: str) -> bool:
    """Raise, or warn if the models' copies may drift. These tensors are known by their memory, wherever they are."""
    replicated = {
        parameter.data_ptr(): (name, replica)
        for replica in runtime.replicas()
        for name, parameter in replica.named_parameters().items()
        if copier.is_dense(parameter) and parameter.numel()
    }
    tensors: list[Any] = []
    nests.mapped(tensors.append, [entry["pieces"] for entry in own.values() if () not in entry["pieces"]])
    found = [replicated[each.data_ptr()] for each in filter(copier.is_dense, tensors) if each.data_ptr() in replicated]
    if not (apart := ranks.where(found)):
        return False
    may_drift = all(
        replica.options.on_drift != "raise" or replica.options.replicas_may_differ or replica.trains_locally
        for _, replica in found
    )
    names, may_drift = ranks.group.control.broadcast([[name for name, _ in found], may_drift], apart[0])
    fault = f"the weights on {name_ranks(apart)} differ from rank 0's in {name_some(names)}"
    if not may_drift:
        raise DriftError(
            f"{failure}: {fault}.\nSomething changed them outside a step, and not alike on all ranks. If rank 0's "
            f"are right, call instep.sync(model) first. {_WHOLE}"
        )
    ranks.group.warn_afterwards(f"{fault}. The checkpoint's top level has rank 0's, and each rank gets its own back.")
    return True


def _content(things: dict[str, Any], states: Encoded, others: dict[int, Any], size: int) -> dict[str, Any]:
    first = states.pop(RESERVED)[0]
    streams = {rank: own.pop(RESERVED)["pieces"] for rank, own in others.items() if RESERVED in own}
    extras = {
        "recipes": {name: recipe for name, (_, recipe) in states.items() if recipe},
        "batches_made": runtime.run.batches_made(runtime.steps),
        "others": {rank: own for rank, own in others.items() if own},
    }
    about: dict[str, Any] = {
        "version": checkpoint_file.VERSION if GRADIENTS in things else 2,
        "values": [name for name, thing in things.items() if not has_state(thing)],
        "generators": [per_rank.applied(first, streams.get(rank, {})) for rank in range(size if streams else 1)],
        "ranks": size,
        "seed": runtime.run.seed,
        "steps": runtime.steps,
    }
    about |= {key: value for key, value in extras.items() if value}
    return {name: state for name, (state, _) in states.items()} | {RESERVED: about}


def _snapshot(content: dict[str, Any]) -> dict[str, Any]:
    """Copy it to the host. Tied weights stay one tensor."""
    copies: dict[object, Any] = {}

    def copied(value: Any) -> Any:
        if not copier.is_dense(value):
            return on_host(value) if isinstance(value, Tensor) else copy.deepcopy(value)
        if (key := copier.memory_of(value)) not in copies:
            copies[key] = on_host(value)
        return copies[key]

    snapshot: dict[str, Any] = nests.mapped(copied, content)
    return snapshot

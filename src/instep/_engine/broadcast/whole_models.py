"""The collective operations on whole models: replicating, syncing and verifying them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

from torch.amp import GradScaler
from torch.optim import Optimizer

from instep._engine.broadcast import new_models, optimizer_state
from instep._engine.collectives import transfer
from instep._engine.drift import diagnosis
from instep._engine.group import ReplicaGroup
from instep._engine.managed_model import ManagedModel
from instep._engine.model.replica import Replica
from instep._protocol import advance
from instep._protocol.header import Header, ModelHeader
from instep._protocol.sync_points import SyncReason, sync_point
from instep._transport.connect import Transport
from instep._utils.classes import all_instances
from instep._utils.errors import DriftError, RefusalError

WhatToBroadcast = Literal["everything", "parameters", "nothing"]  # what `add_model` broadcasts from rank 0


def add_model(group: ReplicaGroup, replica: Replica, copies: WhatToBroadcast) -> None:
    """Begin to replicate a model in the group, and drop any models that no rank needs any more."""
    with group.collective_scope():
        headers = tuple(ModelHeader(needed=group.is_needed(model.replica)) for model in group.models)
        decision, _, transport = group.exchange_headers(
            lambda: Header(sync_point(SyncReason.REPLICATE), models=headers), "instep.replicate"
        )
        group.set_agreed(advance.without_unneeded(group.agreed, decision.reduced))
        model = ManagedModel(replica, group.agreed.models_ever, transport)
        agreement = group.agree_on_model(model, with_buffers=copies == "everything")
        if copies != "nothing":
            new_models.broadcast_parameters(transport, replica, agreement.usable, agreement.sources, 0)
        if copies == "everything":
            model.buffers.broadcast(0, with_non_persistent=True)
        replica.after_broadcast()


def _title(model: ManagedModel) -> str:
    return f"model {model.number} ({model.replica.title})"


def _broadcast_model(
    group: ReplicaGroup, transport: Transport, model: ManagedModel, source: int, with_buffers: bool
) -> None:
    agreement = group.agree_on_model(model, source)
    new_models.broadcast_parameters(transport, model.replica, agreement.usable, agreement.sources, source)
    if with_buffers:
        model.buffers.broadcast(source)
    model.replica.after_broadcast()
    model.checksums.after_broadcast()


def _broadcast_state_dict(group: ReplicaGroup, transport: Transport, thing: Any, source: int) -> None:
    state = transfer.copy_in_place(transfer.to_all(transport, source, group.devices()), thing.state_dict())
    if group.control.rank != source:
        thing.load_state_dict(state)


def sync(group: ReplicaGroup, things: Sequence[Any]) -> None:
    """Copy rank 0's state of each thing: a replica, an optimizer, or anything else with a `state_dict`."""
    with group.collective_scope():
        group.refresh(thoroughly=True)
        titles = ", ".join(_title(group.model_of(t)) if isinstance(t, Replica) else type(t).__name__ for t in things)
        optimizers = [optimizer_state.identity(group, thing) for thing in things if isinstance(thing, Optimizer)]
        transport = group.barrier(SyncReason.SYNC, f"instep.sync of {titles}", f"{titles} {optimizers}").transport
        for thing in things:
            if isinstance(thing, Replica):
                _broadcast_model(group, transport, group.model_of(thing), 0, with_buffers=True)
            elif isinstance(thing, Optimizer):
                replicated_ids = {each for replica in group.replicas for each in replica.scan.ids}
                optimizer_state.broadcast_one(group, transport, thing, replicated_ids, 0)
            else:
                _broadcast_state_dict(group, transport, thing, 0)


def end_join(group: ReplicaGroup, replica: Replica, is_last_joiner: bool, scalers: list[GradScaler]) -> int:
    """Broadcast the weights, optimizer state and loss scales of a rank that trained to the end. Return that rank."""
    model, control = group.model_of(replica), group.control
    with group.collective_scope():
        transport = group.barrier(SyncReason.NO_OP, "the end of join").transport
        source = max(rank for rank, is_last in enumerate(control.gather(is_last_joiner)) if is_last)
        group.refresh(thoroughly=True)
        _broadcast_model(group, transport, model, source, replica.options.syncs_buffers)
        optimizer_state.broadcast(group, transport, [model], source)
        if len(scalers) < (count := control.broadcast(len(scalers), source)):
            scalers += [one for one in all_instances(GradScaler) if one.is_enabled() and one not in scalers]
        if count and set(control.gather(len(scalers))) != {count}:
            group.warn_afterwards("the ranks' loss scalers could not be paired after join. Call instep.sync(scaler).")
        else:
            for scaler in scalers[:count]:
                _broadcast_state_dict(group, transport, scaler, source)
    return source


def combine_buffers(group: ReplicaGroup) -> None:
    """Combine the ranks' changes to buffers that have a rule, without waiting for the next step."""
    with_rules = [
        model for model, agreed in zip(group.models, group.agreed.models, strict=True) if agreed.options.buffers
    ]
    if with_rules and not group.closed:
        with group.collective_scope():
            group.barrier(SyncReason.SYNC, "instep.save", "buffers with a rule")
            for model in with_rules:
                model.buffers.combine()


def broadcast_buffers_like_ddp(group: ReplicaGroup, replica: Replica) -> None:
    """Broadcast rank 0's buffers before a forward pass of the drop-in, as DDP does, if all ranks make that pass."""
    model = group.model_of(replica)
    with group.collective_scope():
        doing = f"a forward pass of {_title(model)}"
        if exchange := group.optional_barrier(doing, flag=model.buffers.have_changed()):
            model.buffers.sync(range(group.control.world_size), changed=exchange.decision.reduced.flag)
        else:
            model.buffers.apply_deferred_broadcast()


def heal_rounding(group: ReplicaGroup) -> None:
    """Make the ranks' weights equal in each model where they differ by rounding alone."""
    if not group.closed:
        with group.collective_scope():
            transport = group.barrier(SyncReason.VERIFY, "instep.save", "rounding").transport
            for model in group.models:
                own = [] if model.replica.changed else list(model.replica.named_parameters())
                names = sorted(set(own).intersection(*group.control.gather(own)))
                diagnosis.heal_rounding(group, transport, model, names)


def verify(group: ReplicaGroup, replica: Replica) -> None:
    """Raise `DriftError` unless the model's parameters and synced buffers are equal on all ranks."""
    control, model = group.control, group.model_of(replica)
    with group.collective_scope():
        group.refresh(thoroughly=True)
        transport = group.barrier(SyncReason.VERIFY, f"instep.verify of {_title(model)}", str(model.number)).transport
        agreement = group.agree_on_model(model)
        new_models.broadcast_parameters(transport, replica, list(agreement.sources), agreement.sources, 0)
        owes = group.agreed.models[group.models.index(model)].owes_buffers or model.buffers.has_deferred_broadcast
        if any(control.gather(owes)) and (problem := model.buffers.sync(range(control.world_size), changed=True)):
            raise RefusalError(problem)
        parameters, buffers = replica.named_parameters(), replica.scan.buffers()
        tensors = {name: parameters[name] for name in agreement.usable}
        if replica.options.syncs_buffers:
            on_all_ranks = set(buffers).intersection(*control.gather(list(buffers)))
            tensors |= {name: buffers[name] for name in sorted(on_all_ranks)}
        if differing := new_models.differing_tensors(control, tensors):
            raise DriftError(diagnosis.explain(group, model, differing))

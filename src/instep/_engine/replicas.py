"""The collective operations on whole models: following, copying and comparing them."""

from __future__ import annotations

from typing import Literal

from instep._base.errors import DriftError, MismatchError
from instep._engine import agreement, drift, optimizers
from instep._engine.coordinator import Coordinator
from instep._engine.header import Kind, Vote
from instep._engine.model import Model

Copies = Literal["everything", "parameters", "nothing"]


def follow(coordinator: Coordinator, model: Model, copies: Copies = "everything") -> None:
    with coordinator.operation():
        votes = [Vote(needed=coordinator.is_needed(other)) for other in coordinator.models]
        coordinator.retire_unneeded(coordinator.meet(Kind.REPLICATE, "instep.replicate", votes).votes)
        coordinator.add(model)
        try:
            agreed = coordinator.agree(model, with_buffers=copies == "everything")
        except MismatchError:
            coordinator.remove([model])
            raise
        if copies != "nothing":
            agreement.copy_parameters(coordinator.transport, model, agreed.usable, agreed.sources, 0)
        if copies == "everything":
            model.buffers.copy(coordinator.transport, 0, changed=True, transient=True)
        model.tree.new.clear()


def _meet_on(coordinator: Coordinator, model: Model, kind: Kind, name: str) -> None:
    coordinator.refresh(thoroughly=True)
    coordinator.meet(kind, f"instep.{name} of model {model.number} ({model.title})", subject=str(model.number))


def copy(coordinator: Coordinator, model: Model, source: int, with_buffers: bool) -> None:
    """Inside an operation: make the replicas equal to the source rank's."""
    agreed = coordinator.agree(model, source)
    agreement.copy_parameters(coordinator.transport, model, agreed.usable, agreed.sources, source)
    if with_buffers:
        model.buffers.copy(coordinator.transport, source, changed=True)
    model.tree.new.clear()
    model.trains_locally = False
    coordinator.drift.clear()


def sync(coordinator: Coordinator, model: Model) -> None:
    with coordinator.operation():
        _meet_on(coordinator, model, Kind.SYNC, "sync")
        copy(coordinator, model, 0, with_buffers=True)


def verify(coordinator: Coordinator, model: Model) -> None:
    transport = coordinator.transport
    with coordinator.operation():
        _meet_on(coordinator, model, Kind.VERIFY, "verify")
        agreed = coordinator.agree(model)
        agreement.copy_parameters(transport, model, list(agreed.sources), agreed.sources, 0)
        if model.buffers.owed:
            model.buffers.copy(transport, 0, changed=True)
        parameters = model.named_parameters()
        tensors = {name: parameters[name] for name in agreed.usable}
        if model.options.syncs_buffers:
            buffers = model.tree.buffers()
            tensors |= {
                name: buffers[name] for name in sorted(set(buffers).intersection(*transport.gather(list(buffers))))
            }
        if differing := agreement.compare(transport, tensors):
            raise DriftError(drift.explain(transport, model, differing, coordinator.steps))


def heal(coordinator: Coordinator, model: Model, names: list[str]) -> None:
    agreement.copy_parameters(coordinator.transport, model, names, {}, 0)
    optimizers.copy_state(coordinator.transport, coordinator.models, 0)

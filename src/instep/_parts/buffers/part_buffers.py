"""The buffers of all of a group's models during one loop over the parts."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor, nn

from instep._engine.group import Exchange, ReplicaGroup
from instep._engine.managed_model import ManagedModel
from instep._engine.model.replica import Replica
from instep._parts.buffers.model_updates import ModelUpdates
from instep._parts.buffers.norms import NormUpdates, group_norm_layers
from instep._parts.buffers.recomputed import RecomputedNorms
from instep._parts.summation import Summation
from instep._protocol.buffers import BufferFields
from instep._protocol.header import ModelHeader
from instep._torch.autograd import PlainTensorMode
from instep._torch.layers import layers_under_update_bn
from instep._utils.errors import RefusalError


class BufferId(NamedTuple):
    """Names a buffer among those of all models."""

    model_number: int
    model_title: str
    name: str


class PartBuffers:
    """Undoes each part's updates to the buffers, and applies all ranks' updates when the loop ends."""

    def __init__(self, models: Sequence[ManagedModel], summation: Summation) -> None:
        self._summation = summation
        claimed: set[nn.Module] = set()
        with PlainTensorMode():
            self._models = {
                model: ModelUpdates(model.buffers, claimed, summation.is_exact)
                for model in models
                if model.replica.options.syncs_buffers and model.replica.scan.has_buffers
            }
            # `update_bn` is mostly for an average of the weights, which nobody replicates.
            self._unreplicated = group_norm_layers(layer for layer in layers_under_update_bn() if layer not in claimed)
        self._replicated_norms = [norms for updates in self._models.values() for norms in updates.norms]

    def end_part(self, weight: float) -> None:
        """Set aside what a part has changed, and restore what the batch found. `weight` is its samples or tokens."""
        if self._models or self._unreplicated:
            with PlainTensorMode():
                for updates in self._models.values():
                    updates.end_part(weight)
                for norms in self._unreplicated:
                    norms.end_part()

    def close(self) -> None:
        for norms in (*self._replicated_norms, *self._unreplicated):
            norms.close()

    def tracked(self) -> list[Tensor]:
        """Return the buffers whose updates are set aside and combined, as they are now."""
        of_norms = [buffer for norms in (*self._replicated_norms, *self._unreplicated) for buffer in norms.buffers()]
        return of_norms + [buffer for updates in self._models.values() for buffer in updates.other_buffers()]

    def without_rule(self, persistent: bool) -> dict[BufferId, Tensor | None]:
        """Return the models' other buffers, as they are now: the persistent ones, or else the caches."""
        return {
            BufferId(model.number, model.replica.title, name): location.get()
            for model, updates in self._models.items()
            for name, location in (updates.kinds.without_rule if persistent else updates.kinds.caches).items()
        }

    def has_run_synced_norms(self) -> bool:
        """Say whether the present part has run a layer that normalises over all ranks."""
        return any(norms.has_run_synced_layers() for norms in self._replicated_norms)

    def header_fields(self, trained: Collection[Replica], model: ManagedModel) -> BufferFields:
        if (updates := self._models.get(model)) is None:
            return BufferFields()
        return BufferFields(
            changed=model.buffers.have_changed(),
            used_in_parts=model.replica in trained or updates.has_run_norms or updates.has_written_others,
            norms_ran=updates.has_run_norms,
            has_part_updates=updates.has_other_updates,
        )

    def apply_updates(
        self, group: ReplicaGroup, exchange: Exchange, headers: Mapping[ManagedModel, ModelHeader]
    ) -> RecomputedNorms:
        """Sync the buffers that the batch found, and then apply all parts' updates to them. Collective."""
        has_trained, transport = exchange.decision.reduced.parts.trained, exchange.transport
        errors: list[str] = []
        applied_norms: list[NormUpdates] = []
        with group.collective_scope():
            for model in group.models:
                fields = headers[model].buffers
                if fields.used_in_parts or (has_trained and fields.has_part_updates):
                    errors.append(model.buffers.sync_after_parts(fields.changed, has_trained))
                if not (fields.norms_ran or fields.has_part_updates):
                    continue
                # A rank that has released the model has no updates, but must still join the collectives.
                updates = self._models.get(model) or ModelUpdates(model.buffers, set(), bitwise=False)
                if fields.norms_ran:
                    for norms in updates.norms:
                        norms.apply(transport, self._summation)
                    applied_norms += [norms for norms in updates.norms if not norms.are_lazy()]
                if fields.has_part_updates:
                    updates.apply_others(transport, group.device_of)
            for norms in self._unreplicated:
                norms.apply(transport, self._summation)
        for text in filter(None, errors):
            raise RefusalError(text)
        return RecomputedNorms(group, applied_norms)

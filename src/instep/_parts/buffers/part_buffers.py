"""The buffers of all of a group's models during one loop over the parts."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from instep._engine.group import Exchange, ReplicaGroup
from instep._engine.managed_model import ManagedModel
from instep._engine.model.replica import Replica
from instep._parts.buffers.changes import Changes
from instep._parts.buffers.norms import Statistics, statistics_of
from instep._parts.buffers.recomputed import RecomputedNorms
from instep._parts.summation import Summation
from instep._protocol.buffers import BufferFields
from instep._protocol.header import ModelHeader
from instep._torch.layers import layers_under_update_bn
from instep._utils.errors import RefusalError


@contextlib.contextmanager
def _unrecorded() -> Iterator[None]:
    with torch.inference_mode(False), torch.no_grad():
        yield


class PartBuffers:
    def __init__(self, models: Sequence[ManagedModel], summation: Summation) -> None:
        self._summation = summation
        taken: set[nn.Module] = set()
        with _unrecorded():
            self._changes = {
                model: Changes(model.buffers.roles(), model.buffers.combiner, taken, summation.is_exact)
                for model in models
                if model.replica.options.syncs_buffers and model.replica.scan.has_buffers
            }
            # `update_bn` is mostly for an average of the weights, which nobody replicates.
            self._unreplicated = statistics_of(layer for layer in layers_under_update_bn() if layer not in taken)

    def note_part(self, weight: float) -> None:
        """Set aside what a part has changed, and put back what the batch found."""
        if self._changes or self._unreplicated:
            with _unrecorded():
                for changes in self._changes.values():
                    changes.note_part(weight)
                for each in self._unreplicated:
                    each.note_part()

    def close(self) -> None:
        for each in self._all():
            each.close()

    def _all(self) -> list[Changes | Statistics]:
        return [*self._changes.values(), *self._unreplicated]

    def combined(self) -> list[Tensor]:
        """List the buffers whose changes are combined, as they are now."""
        of_models = [buffer for changes in self._changes.values() for buffer in changes.combined()]
        return of_models + [buffer for each in self._unreplicated for buffer in each.buffers()]

    def without_a_rule(self, persistent: bool) -> dict[tuple[int, str, str], Tensor | None]:
        """Give the other buffers, by the number and title of their model, and their own name."""
        return {
            (model.number, model.replica.title, name): buffer
            for model, changes in self._changes.items()
            for name, buffer in changes.without_a_rule(persistent).items()
        }

    def has_run_synced_norms(self) -> bool:
        return any(changes.has_run_synced_norms() for changes in self._changes.values())

    def header_fields(self, trained: Collection[Replica], model: ManagedModel) -> BufferFields:
        if (changes := self._changes.get(model)) is None:
            return BufferFields()
        return BufferFields(
            changed=model.buffers.has_news(),
            used_in_parts=model.replica in trained or changes.has_run_norms or changes.was_written,
            norms_ran=changes.has_run_norms,
            has_part_updates=changes.has_notes,
        )

    def combine(
        self, group: ReplicaGroup, exchange: Exchange, headers: Mapping[ManagedModel, ModelHeader]
    ) -> RecomputedNorms:
        """First make equal what the batch found, and then apply the parts' changes to that."""
        reduced, transport = exchange.decision.reduced, exchange.transport
        has_trained, faults, applied = reduced.parts.trained, [], []
        with group.collective_scope():
            for model in group.models:
                fields = headers[model].buffers
                if fields.used_in_parts or (has_trained and fields.has_part_updates):
                    faults.append(model.buffers.exchange_after_parts(fields.changed, has_trained))
                if fields.norms_ran or fields.has_part_updates:
                    changes = self._changes.get(model) or Changes(
                        model.buffers.roles(), model.buffers.combiner, set(), False
                    )  # released
                    if fields.norms_ran:
                        applied += changes.apply_statistics(transport, self._summation)
                    if fields.has_part_updates:
                        changes.apply_notes(transport, group.device_of)
            for each in self._unreplicated:
                each.apply(transport, self._summation)
        for fault in filter(None, faults):
            raise RefusalError(fault)
        return RecomputedNorms(group, applied)

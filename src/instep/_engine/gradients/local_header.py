"""Builds this rank's header for a gradient sync, from the state of its models."""

from __future__ import annotations

from torch import nn

from instep._engine.gradients.dense import GradientLayouts
from instep._engine.gradients.request import SyncRequest
from instep._engine.group import ReplicaGroup
from instep._engine.managed_model import ManagedModel
from instep._engine.model.gradient_state import GradientSnapshot
from instep._engine.model.replica import Replica
from instep._protocol.buffers import BufferFields
from instep._protocol.clipping import ModelClippingFields
from instep._protocol.drift import DriftFields
from instep._protocol.header import Header, ModelHeader
from instep._protocol.masks import NOTHING, ModelMask
from instep._protocol.must_match import MustMatch
from instep._protocol.sync_points import SyncReason


class HeaderBuilder:
    """A sync may need several headers. `snapshots` and `layouts` belong to the latest, and go by the model's index."""

    def __init__(self, group: ReplicaGroup, request: SyncRequest) -> None:
        self.snapshots: list[GradientSnapshot] = []
        self.layouts: dict[int, GradientLayouts] = {}
        self._group, self._request = group, request
        self._produced, self._given_snapshots = request.produced, request.snapshots
        self._is_unscanned = request.header.unscanned
        self._buffer_owners: list[nn.Module | None] = []  # held, so that no buffer is collected during the sync

    def produced_names(self, replica: Replica) -> set[str]:
        return set(self._produced.get(replica, NOTHING).select(replica.names))

    def scan(self, thoroughly: bool = False) -> None:
        """Scan the models for changes. That may move the parameters' positions in the masks."""
        names = {replica: self.produced_names(replica) for replica in self._produced}
        self._group.refresh(thoroughly)
        self._produced = {replica: replica.mask_of_names(own) for replica, own in names.items()}
        self._is_unscanned = False

    def build(self) -> Header:
        """Return the header. After a backward pass, first launch the remaining buckets, which it counts."""
        group, request = self._group, self._request
        given, self._given_snapshots, self.layouts = self._given_snapshots, {}, {}
        self.snapshots = [given.get(model.replica) or model.replica.read_gradients() for model in group.models]
        models = tuple(map(self._model_header, range(len(group.models))))
        if self._is_unscanned and any(each.reached for each in models):
            self.scan()  # which saves all ranks a second exchange
            return self.build()
        if request.header.reason == SyncReason.BACKWARD and request.reduce is None:
            ready = {index: models[index].produced - layouts.irregular for index, layouts in self.layouts.items()}
            group.buckets.launch_rest(self.snapshots, {} if request.failure else ready)
        return request.header._replace(
            failed=bool(request.failure),
            unscanned=self._is_unscanned,
            has_diagnostics=group.diagnostics.has_reports(group.control.world_size),
            models=models,
        )

    def _model_header(self, index: int) -> ModelHeader:
        request, model, now = self._request, self._group.models[index], self.snapshots[index]
        replica, gradient_state, own = model.replica, model.replica.gradient_state, request.header
        produced, chosen = self._produced.get(replica, NOTHING), replica.mask_of_ids(request.ids) & replica.owned
        trusted = now.present & gradient_state.fresh if request.needs_fresh else now.present
        unsynced = gradient_state.unsynced(now) | (chosen - trusted)
        if own.reason in (SyncReason.STEP, SyncReason.IN_STEP):
            replica.weight_writes.observe(now.parameters)

        # A sharded optimizer needs masks, so the ranks must first agree on a model that has changed.
        needs_masks = own.sharding.optimizer.value and chosen and replica.changed
        reached = bool(produced or chosen & unsynced & now.present or needs_masks)
        needed, buffers, drift = self._group.is_needed(replica), self._buffer_fields(model), self._drift_fields(model)
        history = MustMatch() if own.idle else MustMatch.of(gradient_state.clip_history)
        if replica.changed:
            return ModelHeader(
                reached, True, needed, clipping=ModelClippingFields(history), buffers=buffers, drift=drift
            )

        present = now.present & replica.owned
        if not self._is_unscanned:
            self.layouts[index] = model.dense_reducer.layouts_of(now.select(present), present)
        # A rank that has parameters in mind, and no sync point, is about to clip them.
        clipping, stepping = (NOTHING, chosen) if own.sync_point else (chosen, NOTHING)
        measured = replica.mask_of_ids(request.measured_ids) & clipping
        return ModelHeader(
            reached=reached,
            needed=needed,
            absent=replica.absent(),
            present=present,
            irregular=NOTHING if self._is_unscanned else self.layouts[index].irregular,
            produced=produced & now.present,
            rewritten=self._group.buckets.rewritten(index, now),
            pending=gradient_state.pending,
            unsynced=unsynced,
            stepping=stepping,
            not_stepping=NOTHING if own.idle or not own.sync_point else ModelMask.full(len(replica.names)) - stepping,
            tables=model.table_reducer.tables,
            clipping=ModelClippingFields(history, gradient_state.clipped - clipping, clipping, measured),
            buffers=buffers,
            drift=drift,
        )

    def _buffer_fields(self, model: ManagedModel) -> BufferFields:
        request, replica = self._request, model.replica
        if request.buffer_fields is not None:
            return request.buffer_fields(model)
        if not replica.options.syncs_buffers or self._is_unscanned:
            return BufferFields(uses_wrapper=replica.sync_policy.has_had_forward)
        self._buffer_owners += replica.scan.buffer_modules()
        return BufferFields(
            changed=model.buffers.have_changed(),
            busy=model.buffers.are_in_use(request.retains_graph),
            uses_wrapper=replica.sync_policy.has_had_forward,
        )

    def _drift_fields(self, model: ManagedModel) -> DriftFields:
        replica, checksum = model.replica, model.checksums.oldest_pending()
        return DriftFields(
            may_differ=replica.trains_locally or model.checksums.silenced,
            cleared_gradients=self._request.cleared_gradients,
            wrote_in_backward=replica.weight_writes.wrote_in_last_backward,
            checksum_is_late=checksum is None,
            checksum=checksum or MustMatch(),
            written=NOTHING if replica.changed else replica.weight_writes.written & replica.owned,
        )

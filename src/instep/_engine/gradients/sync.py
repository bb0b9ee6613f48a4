"""One gradient sync: exchange headers, average what they call for, and commit. An error ends it on all ranks."""

from __future__ import annotations

from collections.abc import Sequence

from instep._engine.broadcast import new_models
from instep._engine.drift import diagnosis
from instep._engine.gradients import dense, sparse
from instep._engine.gradients.local_header import HeaderBuilder
from instep._engine.gradients.request import SyncRequest
from instep._engine.group import Exchange, ReplicaGroup
from instep._engine.model.replica import Replica
from instep._protocol import advance, explain, must_match
from instep._protocol.decide import Decision
from instep._protocol.header import Header
from instep._protocol.masks import ModelMask
from instep._protocol.must_match import MustMatch
from instep._protocol.sync_points import PLAIN_BACKWARD, SyncReason
from instep._tensors import checksum
from instep._torch.tensors import dense_components
from instep._torch.timings import Activity
from instep._transport.connect import Transport
from instep._utils.errors import RefusalError
from instep._utils.user_code import user_line


class GradientSync:
    exchange: Exchange  # the first, once `run` has made it
    _transport: Transport  # from that exchange

    def __init__(self, group: ReplicaGroup, request: SyncRequest) -> None:
        self.averaged: dict[Replica, ModelMask] = {}  # also if a later check has raised
        self._group, self._request, self._control = group, request, group.control
        self._builder = HeaderBuilder(group, request)
        self._active: Sequence[int] = range(
            self._control.world_size
        )  # not idle. The first is the source of any broadcast
        self._scale = 1.0

    def run(self) -> Header | None:
        """Return the reduced header, or None if the other ranks had not come for gradients."""
        group, request = self._group, self._request
        with group.collective_scope():
            self.exchange = group.exchange_headers(
                self._builder.build, request.doing, request.failure, request.payload, request.batch
            )
            decision, _, self._transport = self.exchange
            no_part_has_gradients = decision.reduced.parts.ended and not decision.reduced.sync_point
            if decision.reasons_differ or decision.reason == SyncReason.NO_OP or no_part_has_gradients:
                return None
            if decision.reduced.idle:
                self._find_active_ranks()
            has_recorded_order = group.agreed.plan.records_order and decision.reason == SyncReason.BACKWARD
            while decision.needs_rescan:
                decision, has_recorded_order = self._rescan(decision.reduced), False

            reduced, is_backward = decision.reduced, decision.reason == SyncReason.BACKWARD
            self._refuse_absent(decision)
            if decision.averages or is_backward:
                with group.clock.timed(Activity.TRANSFER, "instep.average", ends_iteration=is_backward):
                    self._average_all(decision)
                    group.buckets.discard()
            if decision.is_sharded:
                diagnosis.compare_written(group, self._transport, decision)
            if request.before_commit is not None:
                request.before_commit(reduced, self._transport)
            self._commit(decision, self._control.gather(group.buckets.ready_order) if has_recorded_order else ())
            if reduced.has_diagnostics and reduced.sync_point and not reduced.idle:
                group.diagnostics.compare_reports(self._control)
            return reduced

    def _find_active_ranks(self) -> None:
        join = self._group.join
        self._active = [rank for rank, idle in enumerate(self._control.gather(self._request.header.idle)) if not idle]
        self._scale = (
            1.0 if join is None or join.divides_by_world_size else self._control.world_size / len(self._active)
        )

    def _rescan(self, reduced: Header) -> Decision:
        """Agree on the models that have changed on any rank, and exchange headers again."""
        group, pairs = self._group, zip(self._group.models, reduced.models, strict=True)
        changed = [model for model, header in pairs if header.changed and header.reached]
        group.buckets.discard()
        self._builder.scan(thoroughly=bool(changed))
        for model in changed:
            agreement = group.agree_on_model(model, self._active[0])
            used = self._builder.produced_names(model.replica)
            if warning := new_models.sync_new_parameters(self._transport, model, agreement, self._active[0], used):
                group.warn_afterwards(warning)
        return group.exchange_headers(self._builder.build, self._request.doing).decision

    def _refuse_absent(self, decision: Decision) -> None:
        for model, work in zip(self._group.models, decision.models, strict=True):
            if work.lacking:
                self._group.buckets.discard()
                replica, gather = model.replica, self._control.gather_by_rank
                missing = gather((replica.absent() & work.lacking).select(replica.names))
                raise explain.dropped(replica.title, missing, gather(user_line()))

    def _average_all(self, decision: Decision) -> None:
        models, snapshots, headers = self._group.models, self._builder.snapshots, decision.reduced.models
        wanted = {index: work.wanted for index, work in enumerate(decision.models) if work.wanted}
        if decision.reason != SyncReason.BACKWARD:
            for index in self._found_equal({i: mask for i, mask in wanted.items() if decision.models[i].may_be_equal}):
                del wanted[index]
        if wanted:
            # This comes before any mean is written, since the gradients of two models may share memory too.
            shared = dense.sharing_memory(snapshots, self._builder.layouts)
            for index, mask in wanted.items():
                models[index].dense_reducer.make_writable(snapshots[index], mask - headers[index].irregular, shared)
            for index, mask in wanted.items():
                self._average(index, decision)
                self.averaged[models[index].replica] = mask

    def _found_equal(self, wanted: dict[int, ModelMask]) -> set[int]:
        """Find, by checksums, the models whose gradients need not be sent since all ranks have edited them alike."""
        if not wanted:
            return set()
        snapshots, bits, width = self._builder.snapshots, 0, must_match.WIDTH
        sums = checksum.of_groups(snapshots[i].select(mask & snapshots[i].present) for i, mask in wanted.items())
        for place, ((index, mask), value) in enumerate(zip(wanted.items(), sums, strict=True)):
            own: int = MustMatch.of(value)
            if self._request.header.idle and not mask - self._group.models[index].replica.gradient_state.fresh:
                own = MustMatch()  # an idle rank's contribution is in them already
            elif mask - snapshots[index].present:
                own |= MustMatch.of(~value)  # which differs from any
            bits |= own << width * place
        bits = self._control.all_reduce_or(bits, width * len(wanted))
        results = (MustMatch(bits >> width * place & (1 << width) - 1) for place in range(len(wanted)))
        return {index for index, result in zip(wanted, results, strict=True) if not result.differs}

    def _average(self, index: int, decision: Decision) -> None:
        model, now, work = self._group.models[index], self._builder.snapshots[index], decision.models[index]
        buckets, reducer, clock = self._group.buckets, model.dense_reducer, self._group.clock
        irregular = work.wanted & decision.reduced.models[index].irregular
        table_reducer = model.table_reducer
        table_reducer.begin_sync(work.tables)
        if self._request.reduce is not None:
            self._request.reduce(self._transport, model, now, work.wanted)
            clock.count_bytes(reducer.sent_bytes(work.wanted) - table_reducer.skipped_bytes)
            table_reducer.find_tables(now.gradients, work.wanted)
            return
        regular = work.wanted - irregular
        if model.comm_hook is not None and decision.reason == SyncReason.BACKWARD:
            buckets.launch_for_comm_hook(index, now.gradients, regular)
        # What is in no bucket is sent first, so that it travels while the buckets are still on their way.
        launched = buckets.launched_mask(index) & work.final
        if rest := regular - launched:
            if work.tables:
                table_reducer.average(now.gradients, rest & work.tables, buckets.divisor)
            reducer.average(now.gradients, rest - work.tables, buckets.divisor)
            clock.count_bytes(reducer.sent_bytes(rest) - table_reducer.skipped_bytes)
        buckets.write_results(index, now.gradients, launched)
        if model.comm_hook is None:
            table_reducer.find_tables(now.gradients, regular)
        if irregular:
            own = now.select(irregular & now.present)
            clock.count_bytes(sum(piece.nbytes for gradient in own for piece in dense_components(gradient)))
            sparse.average(self._transport, now, reducer.specs, irregular, buckets.divisor)
        if self._scale != 1 and model.comm_hook is None:
            for mean in now.select(work.wanted):
                mean.mul_(self._scale)

    def _commit(self, decision: Decision, ready_orders: Sequence[Sequence[int]]) -> None:
        """Sync the buffers, record what is now equal on all ranks, check for drift, and take the next agreed state."""
        group, before, reduced = self._group, self._group.agreed, decision.reduced
        buffer_errors: list[str] = []
        for model, now, agreed_model, header, work in zip(
            group.models, self._builder.snapshots, before.models, reduced.models, decision.models, strict=True
        ):
            if reduced.sync_point == PLAIN_BACKWARD and not group.state.batch:
                model.buffers.after_plain_backward()
            if work.copies_buffers and (model.buffers.has_agreed_buffers or header.buffers.changed):
                if header.buffers.uses_wrapper:
                    model.buffers.defer_broadcast(self._active[0], header.buffers.changed)
                else:
                    buffer_errors.append(model.buffers.sync(self._active, header.buffers.changed))
            gradient_state = model.replica.gradient_state
            if not header.changed:
                gradient_state.after_sync(now, work.wanted, agreed_model.owned)
                model.replica.weight_writes.after_sync()
                model.checksums.record_possible_causes(header.drift.written, header.stepping & header.not_stepping)
            if reduced.sync_point:
                gradient_state.keep_clipping(work.clipping_left)
            if self._request.header.idle:
                gradient_state.after_step(header.stepping, locally=False)
        checks_drift = before.drift.is_due(decision.reason, decision.averages, decision.drift)
        if checks_drift and self._control.world_size > 1:
            diagnosis.check(group, self._transport, decision)
        group.set_agreed(advance.after_sync(before, decision, checks_drift, ready_orders))
        for text in filter(None, buffer_errors):
            raise RefusalError(text)

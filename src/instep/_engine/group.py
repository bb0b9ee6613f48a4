"""All replicated models on one process group, and the header exchange that puts their collectives in one order."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

import torch
from torch.optim import Optimizer

from instep._engine.broadcast import new_models
from instep._engine.buckets.queue import BucketQueue
from instep._engine.diagnostics.checks import Diagnostics
from instep._engine.managed_model import ManagedModel
from instep._engine.model.replica import Replica
from instep._engine.state import StateMachine
from instep._protocol import advance, decide, encoding, explain
from instep._protocol.agreed import AgreedState
from instep._protocol.decide import Decision, Mismatch
from instep._protocol.header import Header
from instep._protocol.must_match import MustMatch, digest
from instep._protocol.parts import PartsFields
from instep._protocol.sync_points import SyncReason, sync_point
from instep._torch.autograd import PlainTensorMode
from instep._torch.cuda_graphs import refuse_capture
from instep._torch.optim import parameters_of
from instep._torch.timings import Activity, Clock
from instep._transport.connect import Transport
from instep._utils.errors import InstepError, describe_error, first_line, warn
from instep._utils.user_code import user_line

# The exchanges that the loop over a batch's parts makes itself. Any other is a collective call of a part.
_OF_THE_LOOP = (
    SyncReason.NONE,
    SyncReason.BACKWARD,
    SyncReason.END_OF_PARTS,
    SyncReason.BATCH,
    SyncReason.NO_OP,
    SyncReason.FSDP,
)


class JoinContext(Protocol):
    """Torch's `Join`, under which ranks that have run out of inputs must be woken to shadow each collective."""

    @property
    def divides_by_world_size(self) -> bool:
        """Whether the gradients' sum is divided by all ranks, or only by those that still train."""

    @property
    def shadows_steps(self) -> bool:
        """Whether the idle ranks can be woken for an optimizer step too."""

    def wake(self) -> None:
        """Wake the idle ranks for the coming collective, unless that has been done."""

    def begin_operation(self) -> None: ...


class Exchange(NamedTuple):
    """The result of a header exchange. Only this hands out the transport, so no tensor is sent without one."""

    decision: Decision
    payloads: bytes  # of all ranks, if the header had room for them
    transport: Transport


class SharedByGroups(NamedTuple):
    """What all groups of a process have in common."""

    state: StateMachine
    clock: Clock
    diagnostics: Diagnostics
    optimizers: Mapping[int, Optimizer]  # all that have stepped, by id, in the order of their last steps
    bucket_queues: list[BucketQueue]  # of the groups that are open


class ReplicaGroup:
    def __init__(self, transport: Transport, shared: SharedByGroups) -> None:
        self.state, self.clock, self.diagnostics, self._optimizers, self._bucket_queues = shared
        self.models: list[ManagedModel] = []  # one for each agreed model
        self.replicas: list[Replica] = []  # those of the models that this rank has not released
        self.join: JoinContext | None = None
        self.is_idle = False  # under `Join`, at the last exchange
        self.shared_errors = 0  # exchanges that ended in an error on all ranks
        # A backward pass that reaches this leaf syncs with the other ranks, as if it had reached a parameter.
        self.dummy_leaf = torch.zeros((), device="cpu", requires_grad=True)
        self._warnings: list[str] = []
        self.reset(transport)

    def reset(self, transport: Transport) -> None:
        """Start working with these ranks, which have agreed on nothing yet."""
        self.control, self.link, self._transport = transport.control, transport.link, transport
        self.overlaps, self.transport_name = transport.overlaps, transport.name  # each takes a device type
        self.agreed, self.closed = AgreedState(), False
        self.last_decision: Decision | None = None
        self.buckets = BucketQueue(transport.link, transport.control.world_size, self.clock, self._wake_idle_ranks)
        self._bucket_queues.append(self.buckets)
        self._set_models([])
        if transport.link is not None:
            transport.link.on_corrupted_weights(self._refuse_checkpoints)

    def close(self, in_forked_child: bool = False) -> None:
        if self.closed:
            return
        self.closed = True
        self._bucket_queues.remove(self.buckets)
        if self.link is not None:
            (self.link.close_in_forked_child if in_forked_child else self.link.close)()

    # The models

    def _set_models(self, models: list[ManagedModel]) -> None:
        self.models, self.replicas = models, [model.replica for model in models if not model.replica.released]

    def model_of(self, replica: Replica) -> ManagedModel:
        return next(model for model in self.models if model.replica is replica)

    def optimizers(self) -> list[Optimizer]:
        return list(self._optimizers.values())

    def devices(self) -> list[torch.device]:
        """List the models' devices, in an order that is the same on all ranks."""
        return [device for model in self.models for _, device in sorted(model.dense_reducer.devices.items())]

    def device_of(self, device_type: str) -> torch.device:
        return next((device for device in self.devices() if device.type == device_type), torch.device(device_type))

    def replicates(self, leaf: torch.Tensor | None) -> bool:
        """Say whether a backward pass that reaches this leaf of its graph must sync with the group."""
        for replica in self.replicas:
            if id(leaf) in replica.scan.ids:
                return True
        return leaf is self.dummy_leaf

    def refresh(self, thoroughly: bool = False) -> None:
        """Scan the models for whatever the script has done to them. This is local."""
        has_changed = False
        for replica in self.replicas:
            has_changed |= replica.scan.refresh(thoroughly)
        if has_changed:
            _update_from_scans(self.models)

    def release(self, replicas: Sequence[Replica]) -> None:
        """Stop syncing these replicas on this rank. They keep their places in the header until no rank needs them."""
        for replica in replicas:
            self.model_of(replica).release()
        self._set_models(self.models)
        _update_from_scans(self.models)

    def is_needed(self, replica: Replica) -> bool:
        """Say whether this rank still trains the replica.

        If its module has been garbage-collected, that is so while a parameter lives that no other model holds.
        """
        if replica.released or replica.scan.root() is not None:
            return not replica.released
        of_others = (other.scan.ids for other in self.replicas if other.scan.root() is not None)
        return bool(replica.scan.ids.difference(*of_others))

    def set_agreed(self, agreed: AgreedState) -> None:
        """Take the next agreed state, which a pure function has made of the present one."""
        if len(agreed.models) < len(self.models):
            numbers = {each.number for each in agreed.models}
            self.release([model.replica for model in self.models if model.number not in numbers])
            self._set_models([model for model in self.models if model.number in numbers])
            self.buckets.free_memory()
        self.clock.count_steps(agreed.steps - self.agreed.steps)
        self.agreed = agreed
        self.buckets.set_plan(agreed, self.models)

    def agree_on_model(
        self, model: ManagedModel, source: int = 0, with_buffers: bool = False
    ) -> new_models.ModelAgreement:
        """Compare a model that is new or has changed with the other ranks' copies, and add it to the agreed state."""
        models = self.models if model in self.models else [*self.models, model]
        _update_from_scans(models)
        result = new_models.agree(self._transport, model, source, with_buffers)
        self._set_models(models)
        if model.set_agreed_specs(result.model.specs):
            self.buckets.free_memory()
        for device in self.devices():
            self.clock.use_device(device)
        self.set_agreed(advance.with_model(self.agreed, result.model))
        return result

    # The header exchange

    def exchange_headers(
        self, build: Callable[[], Header], doing: str, failure: str = "", payload: bytes = b"", batch: str = ""
    ) -> Exchange:
        """Exchange headers until all ranks have come for the same thing, or this one backs off.

        A mismatch raises on all ranks. `doing` and `failure` describe this rank in its message.
        """
        while True:
            own = build()
            if (reason := own.reason) not in _OF_THE_LOOP:
                self.check_collective(doing)
            reduced, payloads = self._all_reduce(
                own, payload, self.state.batch if reason == SyncReason.BACKWARD else batch
            )
            decision = decide.decide(reduced, self.agreed.models)
            if _voids_buckets(decision):
                self.buckets.discard()
            if decision.mismatch:
                raise self._error_for(decision.mismatch, own, doing, failure, batch or self.state.batch)
            if reduced.has_unreplicated and not (decision.reasons_differ or reduced.idle):
                self._compare_unreplicated()
            if not decision.reasons_differ or decide.backs_off(own, reduced):
                self.last_decision = decision
                return Exchange(decision, payloads, self._transport)
            if self.join is not None:
                self.join.begin_operation()

    def _all_reduce(self, own: Header, payload: bytes, batch: str) -> tuple[Header, bytes]:
        control, room = self.control, max(self.agreed.payload_sizes)
        own = own._replace(
            batch=MustMatch.of(digest(batch)) if batch else own.batch,
            has_unreplicated=self.diagnostics.unreplicated.has_report_for(control),
            buckets_launched=self.buckets.launched,
        )
        bits, width = encoding.encode(own, self.agreed)
        size = len(payload) if len(payload) <= room else 0
        bits |= int.from_bytes(payload[:size], "little") << width + 8 * size * control.rank
        with self.clock.timed(Activity.WAITING, "instep.wait_for_peers"):
            bits = control.all_reduce_or(bits, width + 8 * room * control.world_size, self._launch_awaited_buckets)
        reduced = encoding.decode(bits, self.agreed)
        self.agreed, self.is_idle = advance.after_exchange(self.agreed, reduced), own.idle
        # Before any other collective, since an accelerator's collectives pair up in the order of their launch.
        self.buckets.catch_up(reduced.buckets_launched)
        return reduced, (bits >> width).to_bytes(room * control.world_size, "little")[: size * control.world_size]

    def _launch_awaited_buckets(self) -> None:
        """Launch, in every group, the buckets for which another rank's device waits. That rank may be the late one."""
        for queue in self._bucket_queues:
            queue.launch_awaited()

    def _error_for(self, mismatch: Mismatch, own: Header, doing: str, failure: str, batch: str) -> InstepError:
        self.shared_errors += 1
        error = sys.exc_info()[1] if failure else None
        report = explain.RankReport(
            reason=own.reason,
            doing=doing,
            line=user_line(),
            failure=failure,
            original=None if error is None else describe_error(error),
            idle=own.idle,
            batch=batch,
        )
        return explain.error_for(mismatch, self.control.gather_by_rank(report), self.agreed.steps)

    def _compare_unreplicated(self) -> None:
        try:
            self.diagnostics.unreplicated.compare(self.control, self.warn_afterwards)
        except InstepError:
            self.buckets.discard()
            self.shared_errors += 1
            raise

    def barrier(
        self, reason: SyncReason, doing: str, subject: str = "", flag: bool = False, count: int = 0
    ) -> Exchange:
        """Wait until all ranks have come with this reason, subject and count. The flags are combined by OR."""
        own = Header(sync_point(reason, subject), flag=flag, batch=MustMatch.of(count) if count else MustMatch())
        return self.exchange_headers(lambda: own, doing)

    def optional_barrier(self, doing: str, flag: bool = False) -> Exchange | None:
        """Like `barrier`, but return None if some ranks have come for something else. Those exchange again."""
        own = Header(optional_point=MustMatch.of(digest(doing)), flag=flag)
        exchange = self.exchange_headers(lambda: own, doing)
        return None if exchange.decision.reasons_differ else exchange

    def share_failure(self, doing: str, error: Exception) -> None:
        """Tell the other ranks of the error that is being handled. This raises the `PeerError` that they get."""
        with self.collective_scope():
            self.exchange_headers(lambda: Header(failed=True, parts=PartsFields(ended=True)), doing, first_line(error))

    # Around collectives

    @contextlib.contextmanager
    def collective_scope(self) -> Iterator[None]:
        """Surround code that all ranks run together. If it fails on this rank alone, the others stop waiting."""
        if self.join is not None:
            self.join.begin_operation()
        try:
            with PlainTensorMode():
                yield
        except InstepError:
            raise  # all ranks raise these together
        except BaseException as error:
            self.abandon(error)
            raise
        while self._warnings:
            warn(self._warnings.pop(0))

    def warn_afterwards(self, text: str) -> None:
        """Warn when the collective scope has ended, since a filter may turn a warning into an error."""
        self._warnings.append(text)

    def abandon(self, cause: BaseException) -> None:
        """Tell the other ranks that this one will not finish the collective that it has begun."""
        if self.link is not None:
            self.link.waiter.abandon(cause)

    def check_collective(self, doing: str) -> None:
        """Raise if this is inside a part that may not make a collective call."""
        if self.state.loop is not None:
            self.state.loop.check_collective(self.control, doing)

    def refuse_capture(self, doing: str) -> None:
        """Raise if a CUDA graph is being captured, whose replays would leave out the header exchange."""
        if self.link is not None:
            for replica in self.replicas:
                refuse_capture(doing, replica.scan.devices.values())

    def _wake_idle_ranks(self) -> None:
        if self.join is not None:
            self.join.wake()

    @property
    def syncs_at_steps(self) -> bool:
        """Whether the ranks exchange headers before a step. They do, unless idle ranks cannot be woken for it."""
        return not self.agreed.some_idle or self.join is None or self.join.shadows_steps

    def mark_weight_update(self) -> None:
        """Mark the start or the end of a step. If a collective from before it is aborted, the weights are spoiled."""
        if self.link is not None:
            self.link.mark_weight_update()

    def _refuse_checkpoints(self, cause: InstepError) -> None:
        for model in self.models:
            ids = model.replica.scan.ids
            holders = [each for each in self.optimizers() if not ids.isdisjoint(map(id, parameters_of(each)))]
            model.block_saving(cause, holders)


def _update_from_scans(models: Sequence[ManagedModel]) -> None:
    first_holders: dict[int, str] = {}
    for model in models:
        model.replica.update_from_scan(first_holders, model.number)


def _voids_buckets(decision: Decision) -> bool:
    """Say whether the buckets that have been launched are of no use, since their backward pass will not be synced."""
    # A collective inside a backward pass, as SyncBatchNorm's, may meet ranks that have no part and wait at the end.
    is_in_a_part = decision.reduced.parts.ended and decision.reason == SyncReason.COLLECTIVE
    if decision.mismatch or (decision.reasons_differ and not is_in_a_part):
        return True
    return decision.reason not in (SyncReason.BACKWARD, SyncReason.COLLECTIVE, SyncReason.FSDP)

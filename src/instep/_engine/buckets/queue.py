"""Launches the planned buckets while backward still runs.

A bucket leaves only when all its gradients have come, and in the plan's order. The header then tells
how many any rank has launched, and the others follow. Autograd or the user may yet change a gradient,
so a bucket takes copies. A gradient that is written or used afterwards is averaged again when backward
has ended. Gradient hooks exist only during a backward, and never wait for a peer.

A rank that synchronises its accelerator waits there for its buckets, and so for its peers to launch
theirs. So a rank launches the whole plan before the header that closes a backward. At any other header
it asks, if it has to wait, what it owes.

A communication hook must see each of its buckets once in a backward that reaches its model, and not
otherwise. So those never leave on a guess. The hook may block, so a waiting rank asks after them too.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from instep._engine.buckets.comm_hooks import CommHookRunner
from instep._engine.buckets.prepared import PreparedBucket, PreparedBuckets
from instep._engine.managed_model import ManagedModel
from instep._engine.model.gradient_state import GradientSnapshot, TensorVersions
from instep._engine.model.replica import Replica
from instep._protocol.agreed import AgreedState, Bucket
from instep._protocol.masks import NOTHING, ModelMask
from instep._protocol.plan import comm_hook_bucket
from instep._tensors import touch
from instep._torch.autograd import GradientHooks
from instep._torch.gradient_streams import GradientStreams
from instep._torch.tensors import gradients
from instep._transport.c10d.link import Link
from instep._transport.data import Finish
from instep._utils.timings import Clock, named_range

Parameters = Mapping[Replica, Sequence[Tensor | None]]


class _Launch(NamedTuple):
    prepared: PreparedBucket
    finish: Finish  # takes the gradients in the order of the bucket's mask
    took: TensorVersions | None  # if they could still change
    is_early: bool


class BucketQueue:
    """A rank that runs alone has no link, and no plan."""

    def __init__(self, link: Link | None, ranks: int, clock: Clock, before_early_launch: Callable[[], None]) -> None:
        self.divisor = self._ranks = ranks  # of the gradients' sum over the ranks
        self.launched_early = False  # by a hook of the present backward
        self.ready_order: list[int] = []  # the order in which its gradients came, if the plan has asked for that
        self._link, self._clock, self._before_early_launch = link, clock, before_early_launch
        self._agreed = AgreedState()
        self._models: Sequence[ManagedModel] = ()
        self._prepared, self._comm_hooks = PreparedBuckets(), CommHookRunner(link)
        self._planned: list[PreparedBucket] = []
        self._launched: list[_Launch] = []
        self._touched: dict[int, ModelMask] = {}  # by model: gradients that were used after their bucket had left
        self._lock = threading.RLock()  # backward has a thread for each device
        # These are in use while a backward runs.
        self._watched: Parameters | None = None
        self._gradient_hooks = GradientHooks()
        self._streams: dict[torch.device, GradientStreams] = {}
        self._taken: list[tuple[Bucket, Sequence[Tensor | None]]] = []  # the gradients that have left
        self._due: set[int] = set()  # the buckets whose last gradient has come

    @property
    def launched(self) -> int:
        return len(self._launched)

    def take_sums(self, takes_sums: bool) -> None:
        """Choose between the gradients' mean over the ranks, and their sum, which a batch's parts need."""
        self.divisor = 1 if takes_sums else self._ranks

    def follow(self, agreed: AgreedState, models: Sequence[ManagedModel]) -> None:
        if len(self._planned) != len(agreed.plan.buckets) or agreed.plan.buckets != self._agreed.plan.buckets:
            self._planned = self._prepared.for_plan(agreed, models)
        self._agreed, self._models, self.ready_order = agreed, models, []

    def free_memory(self) -> None:
        """Forget all that was prepared. `follow` must come next."""
        self._prepared.free_memory()
        self._planned = []

    def open(self, watched: Parameters) -> None:
        """Begin a backward. Buckets may take the gradients of the `watched` models while it runs."""
        self._watched, self._due, self.launched_early = watched, set(), False
        if any(model.comm_hook for model in self._models):
            self._comm_hooks.begin_backward()
        if self._agreed.plan.records_order:
            self._begin_survey(watched)
        for number, prepared in enumerate(self._planned):
            bucket, parameters = prepared.bucket, watched.get(prepared.model.replica)
            if parameters is None:
                continue
            if not bucket.on_cpu:
                if prepared.device not in self._streams:
                    self._streams[prepared.device] = GradientStreams(prepared.device)
                self._gradient_hooks.add(prepared.pick(parameters), self._streams[prepared.device].record)
            if bucket.early:
                self._gradient_hooks.add([parameters[bucket.last]], functools.partial(self._launch_ready, number))

    def _begin_survey(self, watched: Parameters) -> None:
        self.ready_order, offset = [], 0
        for model in self._models:
            for index, parameter in enumerate(watched.get(model.replica, ()), offset):
                self._gradient_hooks.add([parameter], functools.partial(self._note_in_survey, index))
            offset += len(model.dense_reducer.specs)

    def _note_in_survey(self, index: int, _: Tensor) -> None:
        self.ready_order.append(index)

    def close(self) -> None:
        """End a backward. Autograd has made the caller's stream wait for all that wrote gradients."""
        self._gradient_hooks.remove_all()
        self._comm_hooks.end_backward()
        for bucket, chosen in self._taken:
            if any(touched := touch.stop_watching(chosen)):
                self._touched[bucket.model] = self._touched.get(bucket.model, NOTHING) | bucket.mask.where(touched)
        self._watched, self._streams, self._taken = None, {}, []

    def _launch_ready(self, number: int, parameter: Tensor) -> None:
        """This is the gradient hook on the last gradient of a bucket."""
        if torch.is_grad_enabled():  # as it is under create_graph
            with torch.no_grad():
                return self._launch_ready(number, parameter)
        with self._lock:
            self._due.add(number)
            while len(self._launched) in self._due:
                prepared = self._planned[len(self._launched)]
                if self._must_wait(prepared):
                    break
                chosen = self._read(prepared)
                took = TensorVersions.of(chosen)
                if not prepared.model.replica.gradient_state.versions.select(prepared.pick).all_written_by(took):
                    break
                self._before_early_launch()
                self.launched_early = True
                self._launch_unfinished(prepared, chosen, took, is_early=True)

    def _must_wait(self, prepared: PreparedBucket) -> bool:
        """A communication hook's bucket may have to wait for the ranks to meet, or for the bucket before it."""
        return prepared.bucket.comm_hook_index is not None and not self._comm_hooks.may_start_early()

    def _read(self, prepared: PreparedBucket) -> Sequence[Tensor | None]:
        """Return the bucket's gradients as they are now, with None for those that it cannot take."""
        replica = prepared.model.replica
        if self._watched is not None:
            parameters = self._watched.get(replica)
        else:
            parameters = None if replica.changed else replica.scan.parameters()
        return prepared.nothing if parameters is None else gradients(prepared.pick(parameters))

    def _launch_as_it_is(self, prepared: PreparedBucket) -> None:
        chosen = self._read(prepared)
        self._launch_unfinished(prepared, chosen, TensorVersions.of(chosen), is_early=False)

    def _launch_unfinished(
        self, prepared: PreparedBucket, chosen: Sequence[Tensor | None], took: TensorVersions, is_early: bool
    ) -> None:
        """These gradients may still change, and nothing has looked at their layout yet."""
        if prepared.device in self._streams:
            self._streams[prepared.device].wait()
        self._launch(prepared, prepared.model.dense_reducer.regular_only(chosen, prepared.bucket.mask), took, is_early)
        if self._watched is not None:
            touch.start_watching(chosen)
            self._taken.append((prepared.bucket, chosen))

    def _launch(
        self, prepared: PreparedBucket, chosen: Sequence[Tensor | None], took: TensorVersions | None, is_early: bool
    ) -> None:
        assert self._link is not None
        self._link.count_bucket()
        with named_range("instep.launch_bucket"):
            self._launched.append(_Launch(prepared, self._start(prepared, chosen), took, is_early))

    def _start(self, prepared: PreparedBucket, chosen: Sequence[Tensor | None]) -> Finish:
        bucket = prepared.bucket
        if bucket.comm_hook_index is not None:
            model_index = self._agreed.models[bucket.model]
            return self._comm_hooks.start(
                prepared.model, model_index, bucket.comm_hook_index, chosen, self._ranks // self.divisor
            )
        assert self._link is not None
        return prepared.start_mean(self._link, chosen, self.divisor)

    def launch_rest(self, snapshots: Sequence[GradientSnapshot], ready: Mapping[int, ModelMask]) -> None:
        """After backward, launch the next buckets while their gradients are `ready`, and all that a device awaits."""
        rest = self._planned[len(self._launched) :]
        for place, prepared in enumerate(rest):
            bucket = prepared.bucket
            if not bucket.mask - ready.get(bucket.model, NOTHING) and not self._must_wait(prepared):
                self._launch(prepared, prepared.pick(snapshots[bucket.model].gradients), took=None, is_early=False)
            elif bucket.comm_hook_index is None and not all(later.bucket.on_cpu for later in rest[place:]):
                self._launch_as_it_is(prepared)
            else:
                break

    def launch_owed(self) -> None:
        """This runs while the rank waits at a header, of any group."""
        rest = self._agreed.plan.buckets[self.launched :]
        if self._link is not None and any(not bucket.on_cpu or bucket.comm_hook_index is not None for bucket in rest):
            with self._lock:
                self.catch_up(self.launched + self._link.buckets_owed())

    def launch_for_comm_hook(self, model_index: int, now: Sequence[Tensor | None], wanted: ModelMask) -> None:
        """After the header, give a communication hook those of its buckets that have not left."""
        gone = sum(launch.prepared.bucket.model == model_index for launch in self._launched)
        for index in range(gone, len(self._agreed.models[model_index].comm_hook_buckets)):
            prepared = PreparedBucket(
                comm_hook_bucket(self._agreed.models, model_index, index), self._models[model_index]
            )
            chosen = [now[position] if position in wanted else None for position in prepared.bucket.mask.positions()]
            self._launched.append(_Launch(prepared, self._start(prepared, chosen), took=None, is_early=False))

    def catch_up(self, count: int) -> None:
        """Launch buckets, ready or not, until `count` of them have left."""
        with self._lock:
            for prepared in self._planned[len(self._launched) : count]:
                with torch.no_grad():
                    self._launch_as_it_is(prepared)

    def rewritten(self, model_index: int, now: GradientSnapshot) -> ModelMask:
        """Return the gradients that may no longer be what their buckets took."""
        mask = self._touched.get(model_index, NOTHING)
        for prepared, _, took, _ in self._launched:
            if prepared.bucket.model == model_index and took is not None:
                mask |= took.changed_in(TensorVersions.of(prepared.pick(now.gradients)), prepared.bucket.mask)
        return mask

    def launched_of(self, model_index: int) -> ModelMask:
        mask = NOTHING
        for launch in self._launched:
            if launch.prepared.bucket.model == model_index:
                mask |= launch.prepared.bucket.mask
        return mask

    def collect(self, model_index: int, now: Sequence[Tensor | None], wanted: ModelMask) -> None:
        """Write the launched means of the `wanted` gradients."""
        if self.launched_of(model_index) - wanted:
            now = [gradient if position in wanted else None for position, gradient in enumerate(now)]
        launched, self._launched = (
            self._launched,
            [one for one in self._launched if one.prepared.bucket.model != model_index],
        )
        for launch in launched:
            if launch.prepared.bucket.model == model_index:
                self._finish(launch, launch.prepared.pick(now))

    def discard(self) -> None:
        """Wait for all launched buckets, and use none. All ranks do so together, after a header."""
        launched, self._launched, self._touched = self._launched, [], {}
        for launch in launched:
            self._finish(launch, launch.prepared.nothing)

    def _finish(self, launch: _Launch, targets: Sequence[Tensor | None]) -> None:
        launch.finish(targets)
        self._clock.count_bytes(launch.prepared.sent_bytes, overlapped=launch.is_early)

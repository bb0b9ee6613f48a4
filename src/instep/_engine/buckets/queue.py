"""Launches the all-reduce of each bucket of gradients while the backward pass still runs.

As in DDP, gradients are reduced in buckets, so that communication overlaps with computation. Unlike in DDP, a backward
pass may reach other parameters on each rank, and nobody knows which until it has ended. So the buckets are a
prediction, the *plan* (`_protocol/plan.py`), which all ranks share. Three rules make a wrong prediction harmless:

1. Every rank launches the buckets in the plan's order. During the pass, a gradient hook launches the next one once all
   its gradients have been written. These hooks exist only during the pass, and never wait for another rank.
2. Each header says how many buckets its rank has launched. A rank that is behind then catches up, with zeros for the
   gradients that it lacks. So all ranks have launched the same collectives before any other comes.
3. A bucket holds copies, and its result is written to `.grad` only after the header exchange. Autograd or the user may
   change a gradient after its launch. If one has been written or even used since, it is averaged again.

On an accelerator, rule 2 alone could deadlock. A rank that synchronizes its device, as `loss.item()` does, waits there
for its buckets, and so for the other ranks to launch theirs, while they wait for its header. So after a backward pass,
a rank launches all of an accelerator's buckets before it sends its header. While it waits at any header exchange, it
asks how many buckets the others have launched, and catches up.

A communication hook must see each of its buckets once in a backward pass that reaches its model, and never otherwise.
So before the header exchange, one of its buckets is launched only once some rank has all its gradients. A hook may
block the host, so a waiting rank catches up on these buckets too, also on the CPU.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from instep._engine.buckets.comm_hooks import CommHookRunner
from instep._engine.buckets.prepared import PreparedBucket, PreparedBucketCache
from instep._engine.managed_model import ManagedModel
from instep._engine.model.gradient_state import GradientSnapshot, TensorVersions
from instep._engine.model.replica import Replica
from instep._protocol.agreed import AgreedState, Bucket
from instep._protocol.masks import NOTHING, ModelMask
from instep._protocol.plan import comm_hook_bucket
from instep._tensors import access_watch
from instep._torch.autograd import GradientHooks
from instep._torch.gradient_streams import GradientStreams
from instep._torch.tensors import get_gradients
from instep._torch.timings import Clock, profiler_range
from instep._transport.c10d.link import Link
from instep._transport.data import FinishFn

Parameters = Mapping[Replica, Sequence[Tensor | None]]
Gradients = Sequence[Tensor | None]


class _LaunchedBucket(NamedTuple):
    """A bucket whose reduction has been started, and whose result has not been taken."""

    prepared: PreparedBucket
    finish: FinishFn  # takes the gradients in the order of the bucket's mask
    versions: TensorVersions | None  # of its gradients when they were copied. None if they were final by then
    is_early: bool  # a gradient hook launched it


class BucketQueue:
    """The planned and the launched buckets of one group. A rank that runs alone has no `link`, and an empty plan."""

    def __init__(
        self, link: Link | None, world_size: int, clock: Clock, before_early_launch: Callable[[], None]
    ) -> None:
        self.divisor = world_size  # of the gradients' sum over the ranks
        self.launched_early = False  # a gradient hook has launched a bucket in this backward pass
        self.ready_order: list[int] = []  # the order in which this pass wrote its gradients, if the plan asks for that
        self._link, self._world_size, self._clock = link, world_size, clock
        self._before_early_launch = before_early_launch
        self._agreed = AgreedState()
        self._models: Sequence[ManagedModel] = ()
        self._cache, self._comm_hooks = PreparedBucketCache(), CommHookRunner(link)
        self._planned: list[PreparedBucket] = []
        self._launched: list[_LaunchedBucket] = []  # until the header exchange, these are the first of the plan
        self._touched: dict[int, ModelMask] = {}  # by model index: gradients that were used after their launch
        self._lock = threading.RLock()  # autograd has a thread for each device

        # These are in use only during a backward pass.
        self._syncing: Parameters | None = None  # the replicas whose gradients may be launched, with their parameters
        self._gradient_hooks = GradientHooks()
        self._streams: dict[torch.device, GradientStreams] = {}
        self._ready: set[int] = set()  # the indices of the planned buckets whose last gradient has been written
        self._watched: list[tuple[Bucket, Gradients]] = []  # launched gradients, which are watched for a later use

    @property
    def launched(self) -> int:
        return len(self._launched)

    def use_sums(self, sums: bool) -> None:
        """Choose between the gradients' mean over the ranks, and their sum, which a batch's parts need."""
        self.divisor = 1 if sums else self._world_size

    def set_plan(self, agreed: AgreedState, models: Sequence[ManagedModel]) -> None:
        """Use the plan of this agreed state from now on."""
        if len(self._planned) != len(agreed.plan.buckets) or agreed.plan.buckets != self._agreed.plan.buckets:
            self._planned = self._cache.for_plan(agreed, models)
        self._agreed, self._models, self.ready_order = agreed, models, []

    def free_memory(self) -> None:
        """Drop all prepared buckets. `set_plan` must be called next."""
        self._cache.clear()
        self._planned = []

    # During a backward pass

    def begin_backward(self, syncing: Parameters) -> None:
        """Add the gradient hooks that launch the buckets of the `syncing` replicas."""
        self._syncing, self._ready, self.launched_early = syncing, set(), False
        if any(model.comm_hook for model in self._models):
            self._comm_hooks.begin_backward()
        if self._agreed.plan.records_order:
            self._record_ready_order(syncing)
        for index, prepared in enumerate(self._planned):
            bucket, parameters = prepared.bucket, syncing.get(prepared.model.replica)
            if parameters is None:
                continue
            if not bucket.on_cpu:
                if prepared.device not in self._streams:
                    self._streams[prepared.device] = GradientStreams(prepared.device)
                self._gradient_hooks.add(prepared.pick(parameters), self._streams[prepared.device].record)
            if bucket.early:
                self._gradient_hooks.add([parameters[bucket.last]], functools.partial(self._on_bucket_ready, index))

    def _record_ready_order(self, syncing: Parameters) -> None:
        """Add a hook to every parameter, which appends it to `ready_order`. All models' are numbered through."""
        self.ready_order, offset = [], 0
        for model in self._models:
            for index, parameter in enumerate(syncing.get(model.replica, ()), offset):
                self._gradient_hooks.add([parameter], functools.partial(self._on_gradient_ready, index))
            offset += len(model.dense_reducer.specs)

    def _on_gradient_ready(self, index: int, _: Tensor) -> None:
        self.ready_order.append(index)

    def _on_bucket_ready(self, index: int, parameter: Tensor) -> None:
        """Launch all buckets that are ready and next in the plan. This is the hook on a bucket's last gradient."""
        if torch.is_grad_enabled():  # as it is under create_graph
            with torch.no_grad():
                return self._on_bucket_ready(index, parameter)
        with self._lock:
            self._ready.add(index)
            while len(self._launched) in self._ready:
                prepared = self._planned[len(self._launched)]
                if self._is_held_back(prepared):
                    break
                own = self._gradients_of(prepared)
                versions = TensorVersions.of(own)
                before_backward = prepared.model.replica.gradient_state.versions.select(prepared.pick)
                if not before_backward.all_changed_in(versions):
                    break  # the gradients have come in another order than the plan predicted
                self._before_early_launch()
                self.launched_early = True
                self._launch_provisional(prepared, own, versions, is_early=True)

    def end_backward(self) -> None:
        """Remove the gradient hooks, and record which launched gradients have been used since.

        By now autograd has made the caller's stream wait for all streams that wrote gradients.
        """
        self._gradient_hooks.remove_all()
        self._comm_hooks.end_backward()
        for bucket, own in self._watched:
            if any(touched := access_watch.stop_watching(own)):
                self._touched[bucket.model] = self._touched.get(bucket.model, NOTHING) | bucket.mask.where(touched)
        self._syncing, self._streams, self._watched = None, {}, []

    # Around the header exchange

    def launch_rest(self, snapshots: Sequence[GradientSnapshot], ready: Mapping[int, ModelMask]) -> None:
        """Launch the next buckets after a backward pass, for as long as their gradients are `ready`.

        Go on past a bucket that is not ready if an accelerator's bucket remains, since another rank may wait for that.
        """
        rest = self._planned[len(self._launched) :]
        for index, prepared in enumerate(rest):
            bucket = prepared.bucket
            missing = bucket.mask - ready.get(bucket.model, NOTHING)
            if not missing and not self._is_held_back(prepared):
                self._launch(prepared, prepared.pick(snapshots[bucket.model].gradients), versions=None, is_early=False)
            elif bucket.comm_hook_index is None and not all(later.bucket.on_cpu for later in rest[index:]):
                self._launch_ready_or_not(prepared)
            else:
                break

    def launch_awaited(self) -> None:
        """Launch the buckets for which another rank may be blocked. This runs while any group waits for headers."""
        rest = self._agreed.plan.buckets[self.launched :]
        if self._link is not None and any(not bucket.on_cpu or bucket.comm_hook_index is not None for bucket in rest):
            with self._lock:
                self.catch_up(self.launched + self._link.buckets_behind())

    def catch_up(self, count: int) -> None:
        """Launch buckets, ready or not, until `count` of them have been launched."""
        with self._lock:
            for prepared in self._planned[len(self._launched) : count]:
                with torch.no_grad():
                    self._launch_ready_or_not(prepared)

    def rewritten(self, model_index: int, now: GradientSnapshot) -> ModelMask:
        """Return those of a model's gradients that may have changed since their buckets copied them."""
        mask = self._touched.get(model_index, NOTHING)
        for prepared, _, versions, _ in self._launched:
            if prepared.bucket.model == model_index and versions is not None:
                mask |= versions.changed_in(TensorVersions.of(prepared.pick(now.gradients)), prepared.bucket.mask)
        return mask

    # After the header exchange. Here `of_model` has an item for each of the model's parameters.

    def launch_for_comm_hook(self, model_index: int, of_model: Gradients, wanted: ModelMask) -> None:
        """Launch all remaining buckets of a model's communication hook, with zeros for gradients not in `wanted`."""
        model, agreed_models = self._models[model_index], self._agreed.models
        launched = sum(each.prepared.bucket.model == model_index for each in self._launched)
        for index in range(launched, len(agreed_models[model_index].comm_hook_buckets)):
            prepared = PreparedBucket(comm_hook_bucket(agreed_models, model_index, index), model)
            own = [of_model[position] if position in wanted else None for position in prepared.bucket.mask.positions()]
            self._launched.append(_LaunchedBucket(prepared, self._start(prepared, own), versions=None, is_early=False))

    def launched_mask(self, model_index: int) -> ModelMask:
        """Return those of a model's gradients that are in launched buckets."""
        mask = NOTHING
        for each in self._launched:
            if each.prepared.bucket.model == model_index:
                mask |= each.prepared.bucket.mask
        return mask

    def write_results(self, model_index: int, of_model: Gradients, wanted: ModelMask) -> None:
        """Wait for a model's launched buckets, and write their results to the `wanted` gradients."""
        if self.launched_mask(model_index) - wanted:
            of_model = [gradient if position in wanted else None for position, gradient in enumerate(of_model)]
        launched = self._launched
        self._launched = [each for each in launched if each.prepared.bucket.model != model_index]
        for each in launched:
            if each.prepared.bucket.model == model_index:
                self._finish(each, each.prepared.pick(of_model))

    def discard(self) -> None:
        """Wait for all launched buckets, and drop their results. All ranks do so together."""
        launched, self._launched, self._touched = self._launched, [], {}
        for each in launched:
            self._finish(each, each.prepared.no_gradients)

    # One bucket. Here `own` has just that bucket's gradients.

    def _is_held_back(self, prepared: PreparedBucket) -> bool:
        """Say whether this is a communication hook's bucket that must wait for the one before it, or for the header."""
        return prepared.bucket.comm_hook_index is not None and not self._comm_hooks.may_start_early()

    def _gradients_of(self, prepared: PreparedBucket) -> Gradients:
        """Return the bucket's gradients. All are None if its model has changed, or does not sync in this pass."""
        replica = prepared.model.replica
        if self._syncing is not None:
            parameters = self._syncing.get(replica)
        else:
            parameters = None if replica.changed else replica.scan.parameters()
        return prepared.no_gradients if parameters is None else get_gradients(prepared.pick(parameters))

    def _launch_ready_or_not(self, prepared: PreparedBucket) -> None:
        own = self._gradients_of(prepared)
        self._launch_provisional(prepared, own, TensorVersions.of(own), is_early=False)

    def _launch_provisional(
        self, prepared: PreparedBucket, own: Gradients, versions: TensorVersions, is_early: bool
    ) -> None:
        """Launch gradients that may still change. Irregular ones, such as sparse ones, count as zeros."""
        if prepared.device in self._streams:
            self._streams[prepared.device].wait()
        self._launch(prepared, prepared.model.dense_reducer.regular_only(own, prepared.bucket.mask), versions, is_early)
        if self._syncing is not None:
            access_watch.start_watching(own)
            self._watched.append((prepared.bucket, own))

    def _launch(
        self, prepared: PreparedBucket, own: Gradients, versions: TensorVersions | None, is_early: bool
    ) -> None:
        """Launch the next bucket of the plan, in a way that the other ranks can see if they ask."""
        assert self._link is not None
        self._link.record_bucket_launch()
        try:
            with profiler_range("instep.launch_bucket"):
                self._launched.append(_LaunchedBucket(prepared, self._start(prepared, own), versions, is_early))
        except torch.OutOfMemoryError:  # for the bucket's buffer. It is launched again when this rank catches up
            self._link.forget_bucket_launch()
            raise

    def _start(self, prepared: PreparedBucket, own: Gradients) -> FinishFn:
        bucket = prepared.bucket
        if bucket.comm_hook_index is not None:
            agreed_model, factor = self._agreed.models[bucket.model], self._world_size // self.divisor
            return self._comm_hooks.start(prepared.model, agreed_model, bucket.comm_hook_index, own, factor)
        assert self._link is not None
        return prepared.start_all_reduce(self._link, own, self.divisor)

    def _finish(self, launched: _LaunchedBucket, targets: Gradients) -> None:
        launched.finish(targets)
        self._clock.count_bytes(launched.prepared.sent_bytes, overlapped=launched.is_early)

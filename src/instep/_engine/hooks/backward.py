"""Runs around every backward pass, and syncs the gradients after each outermost one that reaches a replica."""

from __future__ import annotations

import contextlib
import enum
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from instep._engine.gradients.request import SyncRequest
from instep._engine.gradients.sync import GradientSync
from instep._engine.group import ReplicaGroup
from instep._engine.hooks.nested_backward import Reached, outer_passes
from instep._engine.model.gradient_state import GradientSnapshot
from instep._engine.model.replica import Replica
from instep._engine.runtime import runtime
from instep._engine.state import TrainingState
from instep._protocol.header import Header
from instep._protocol.masks import ModelMask
from instep._protocol.sync_points import PLAIN_BACKWARD
from instep._torch import autograd
from instep._torch.autograd import Roots
from instep._torch.timings import Activity
from instep._utils.errors import InstepError, RefusalError, first_line, warn

Leaves = Callable[[], Iterable[Tensor | None]]

AFTER_BACKWARD = Header(PLAIN_BACKWARD)
OTHER_BACKWARD_UNDER_BITWISE = (
    "bitwise=True can fix the order of a sum only in batch.backward, and this is another backward pass.\nMove its loss "
    "into the function of batch.backward, or leave out bitwise."
)
_BACKWARD_IN_A_PART = (
    "the function of a part called backward() through a replicated model, so .grad would depend on which parts a rank "
    "has.\nReturn the loss to batch.backward, which weighs it and runs the backward pass. For a gradient that does "
    "not train, use torch.autograd.grad."
)


class _Reach(enum.Enum):
    """Whether a backward pass reaches a replicated parameter."""

    NO = enum.auto()
    MAYBE = enum.auto()  # a reentrant checkpoint hides its parameters from the graph
    YES = enum.auto()


_latest_reach = _Reach.NO  # of the pass that holds the runtime's lock, or held it last


def around_backward(run: Callable[..., Any], roots: Roots, inputs: Roots, retains_graph: bool) -> Any:
    """Take the place of a call to autograd's engine. `run` makes that call."""
    global _latest_reach
    state = runtime.state
    is_nested = state.in_backward and autograd.in_backward()
    if is_nested or not (runtime.replicas() or runtime.dormant):
        return run()

    def leaves() -> Iterator[Tensor | None]:
        if not inputs:
            return autograd.graph_leaves(roots)
        return (one if isinstance(one, Tensor) else getattr(one.node, "variable", None) for one in inputs)

    if state.current is TrainingState.PART_FORWARD:
        if _reach(leaves) is _Reach.YES:
            raise RefusalError(_BACKWARD_IN_A_PART)
        return run()

    if not runtime.lock.acquire(blocking=False):
        if _reach(leaves) is not _Reach.YES:
            return run()
        if state.in_backward and _latest_reach is _Reach.YES:
            raise InstepError(
                "two threads run backward through replicated models at once, so the ranks cannot keep "
                "one order.\nRun these backward passes one after the other."
            )
        runtime.lock.acquire()
    try:
        _wake_dormant(leaves)
        runtime.refresh()
        if (reach := _reach(leaves)) is not _Reach.NO:
            _latest_reach = reach
            if reach is _Reach.YES:
                _check_backward(roots)
            if inputs:  # the collectives that lead to them on other ranks must run here too
                run = functools.partial(run, inputs=(*inputs, *(group.dummy_leaf for group in runtime.groups)))
            with runtime.clock.timed(Activity.BACKWARD, "instep.backward"):
                return _run_and_sync(run, leaves, retains_graph)
    except Exception:
        runtime.counters.failures += 1
        raise
    finally:
        runtime.lock.release()
    return run() if autograd.in_backward() else _run_as_outer(run, retains_graph)


def _reach(leaves: Leaves) -> _Reach:
    # A replicated parameter is usually a few nodes from the loss, so this seldom walks far.
    reach = _Reach.NO
    for leaf in leaves():
        if leaf is None:
            reach = _Reach.MAYBE
        for group in runtime.groups:
            if group.replicates(leaf):
                return _Reach.YES
    return reach


def _check_backward(roots: Roots) -> None:
    """Refuse a backward pass that cannot be synced, and show its loss to the check for equal seeds."""
    autograd.refuse_compiled_autograd()
    for group in runtime.groups:
        group.refuse_capture("backward")
    if runtime.state.loop is None:
        if runtime.state.in_bitwise_batch:
            raise RefusalError(OTHER_BACKWARD_UNDER_BITWISE)
        if not runtime.state.mapped_batch:
            runtime.diagnostics.same_seed.record_backward(roots)


def _wake_dormant(leaves: Leaves) -> None:
    for replica, wake in list(runtime.dormant.items()):
        replica.scan.refresh()
        trains = any(parameter is not None and parameter.requires_grad for parameter in replica.scan.parameters())
        if trains and not replica.scan.ids.isdisjoint(map(id, leaves())):
            replica.update_from_scan({}, 0)
            wake()


def _run_and_sync(run: Callable[[], Any], leaves: Leaves, retains_graph: bool) -> Any:
    in_groups = [_BackwardInGroup(group, leaves, retains_graph) for group in runtime.groups if group.models]
    runtime.counters.training += 1
    if autograd.in_backward() and (outer := outer_passes.enclosing()) is not None:
        try:
            return _run_autograd(run, in_groups, launches_buckets=False)  # the outer pass syncs, when it ends
        finally:
            for each in in_groups:
                if request := each.finish():
                    outer.setdefault(each.group, set()).update(r for r, mask in request.produced.items() if mask)
    try:
        result = _run_autograd(run, in_groups, launches_buckets=True)
    except BaseException as error:
        for each in in_groups:
            each.share_error(error)
        raise
    sync_groups({each.group: request for each in in_groups if (request := each.finish())})
    return result


def _run_autograd(run: Callable[[], Any], in_groups: Sequence[_BackwardInGroup], launches_buckets: bool) -> Any:
    try:
        with runtime.state.backward():
            for each in in_groups:
                each.watch_gradients(launches_buckets)
            return run()
    finally:
        for group in runtime.groups:
            group.buckets.end_backward()


def _run_as_outer(run: Callable[[], Any], retains_graph: bool) -> Any:
    """Run a pass that reaches no replica itself. Any passes inside it are synced once, however many each rank makes."""

    def sync(failure: str) -> None:
        request = SyncRequest("backward", AFTER_BACKWARD, failure, cleared_gradients=True, retains_graph=retains_graph)
        with runtime.lock:
            groups = (group for group in runtime.groups if group in reached)
            pending = {group: {each: each.gradient_state.pending for each in reached[group]} for group in groups}
            sync_groups({group: request._replace(produced=own) for group, own in pending.items()})

    reached: Reached = {}
    try:
        with outer_passes.opened(reached):
            result = run()
    except Exception as error:
        if reached:
            with contextlib.suppress(InstepError):  # this rank's own error says more
                sync(first_line(error))
        raise
    if reached:
        sync("")
    return result


def sync_groups(requests: Mapping[ReplicaGroup, SyncRequest]) -> None:
    """Sync the gradients in each group. Its ranks wait for this one, so an error in another group is raised last."""
    first_error = None
    for group, request in requests.items():
        if len(requests) > 1:  # a sync may replace gradients that another group's models hold too
            request = request._replace(snapshots={})
        if group.closed:
            _drop_destroyed(group)
            continue
        runtime.refuse_if_made_too_early(group)
        try:
            GradientSync(group, request).run()
        except InstepError as error:
            first_error = first_error or error
    runtime.state.mapped_batch = ""
    if first_error is not None:
        try:
            raise first_error
        finally:
            first_error = None  # a cycle through this frame would keep the graph's memory


def _drop_destroyed(group: ReplicaGroup) -> None:
    runtime.drop(group)
    if dist.is_initialized() and dist.get_world_size() > 1:
        raise RefusalError(
            "the process group of this model was destroyed, so it would train apart on each rank.\n"
            "Call instep.replicate on it again. If it is meant to be local now, call instep.release first."
        )
    warn("the process group was destroyed, so its models are local now. Replicate them again if they are not.")


class _BackwardInGroup:
    """Follows one backward pass through the models of one group."""

    def __init__(self, group: ReplicaGroup, leaves: Leaves, retains_graph: bool) -> None:
        self.group, self._leaves, self._retains_graph = group, leaves, retains_graph
        self._shared_errors, self._loop = group.shared_errors, runtime.state.loop
        self._parameters: dict[Replica, Sequence[Tensor | None]] = {}
        self._accumulating: list[Replica] = []  # whose gradients nothing has cleared or edited
        self._under_no_sync: list[Replica] = []
        self._syncing: list[Replica] = []  # whose buckets may be launched
        self._local_ids: frozenset[int] = frozenset()  # the parameters of all others
        is_final = self._loop is None or (self._loop.launches_buckets and self._loop.control is group.control)
        for replica in group.replicas:
            self._parameters[replica] = parameters = replica.scan.parameters()
            if replica.begin_backward(parameters):
                self._accumulating.append(replica)
            # A bitwise sum cannot be put off, so it ignores `no_sync`.
            if is_local := runtime.backward_is_local(replica) and not runtime.state.in_bitwise_batch:
                self._under_no_sync.append(replica)
            if is_final and not is_local:
                self._syncing.append(replica)
            else:
                self._local_ids |= replica.scan.ids

    def watch_gradients(self, launches_buckets: bool) -> None:
        if not self.group.closed:
            syncing = self._syncing if launches_buckets else ()
            self.group.buckets.begin_backward({each: self._parameters[each] for each in syncing if not each.changed})

    def finish(self) -> SyncRequest | None:
        """Record which gradients were written. Return a request if the other ranks expect this one at a sync."""
        produced: dict[Replica, ModelMask] = {}
        snapshots: dict[Replica, GradientSnapshot] = {}
        cleared, loop = False, self._loop
        for replica, parameters in self._parameters.items():
            snapshots[replica] = now = GradientSnapshot(parameters)
            written = replica.end_backward(now, is_local=replica not in self._syncing)
            if loop is None:
                written = written - replica.mask_of_ids(self._local_ids)
            if loop is not None or replica in self._syncing:
                produced[replica] = written
                cleared |= bool(written & replica.owned) and replica not in self._accumulating
        if loop is not None:  # it syncs once, at its end
            loop.reached.update(filter(produced.__getitem__, produced))
            loop.to_sync |= produced.keys() - self._under_no_sync
            loop.under_no_sync |= bool(self._under_no_sync)
            loop.cleared_gradients |= cleared
            return None
        # After an error that all ranks raised inside this pass, they know already that it is void.
        if not self._syncing or self.group.shared_errors != self._shared_errors:
            return None
        if not (self.group.buckets.launched_early or any(produced.values())):
            # The pass may have failed before its first parameter, or given each one no gradient.
            reached = set(map(id, self._leaves())) - self._local_ids
            if id(self.group.dummy_leaf) not in reached and not any(reached & r.scan.ids for r in self._syncing):
                return None
            cleared = not self._accumulating  # a hook may have used up the gradients, and dropped them
        return SyncRequest("backward", AFTER_BACKWARD, "", produced, snapshots, cleared, self._retains_graph)

    def share_error(self, error: BaseException) -> None:
        if (request := self.finish()) is None or self.group.closed:
            return
        if not isinstance(error, Exception):  # Ctrl-C must not wait for anyone
            self.group.abandon(error)
            return
        with contextlib.suppress(InstepError):  # this rank's own error says more
            GradientSync(self.group, request._replace(failure=first_line(error))).run()


def skip() -> None:
    """Take part in the other ranks' sync after their backward pass, with no gradients."""
    expecting = [
        group
        for group in runtime.groups
        if not group.closed and any(group.is_needed(r) and not runtime.backward_is_local(r) for r in group.replicas)
    ]
    for replica in runtime.replicas():
        replica.sync_policy.end_backward()
    runtime.counters.skipped_backwards += 1
    if runtime.state.loop is None:  # a loop syncs at its end anyway
        sync_groups(dict.fromkeys(expecting, SyncRequest("instep.skip", AFTER_BACKWARD)))


def shadow(group: ReplicaGroup) -> None:
    """As a rank that is idle under `Join`, take part in the other ranks' next sync, whatever it is for."""
    GradientSync(group, SyncRequest("join", Header(idle=True))).run()

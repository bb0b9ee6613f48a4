"""Turns each outermost backward that reaches a followed parameter into a round."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from instep._base.errors import InstepError, RefusalError, first_line, warn
from instep._base.timings import Activity
from instep._model.ledger import Reading
from instep._model.replica import Replica
from instep._protocol.header import Header, Kind, point
from instep._protocol.masks import ModelMask
from instep._runtime.nesting import Reached
from instep._runtime.process import Phase, Runtime
from instep._sync.bitwise.conditions import OTHER_BACKWARD
from instep._sync.group import Group
from instep._sync.rounds.ballot import Occasion
from instep._sync.rounds.round import Round
from instep._torch import autograd
from instep._torch.autograd import Roots

Leaves = Callable[[], Iterable[Tensor | None]]
_BACKWARD_IN_A_PART = (
    "the function of a part called backward() through a replicated model, so .grad would depend on which parts a rank "
    "has.\nReturn the loss to batch.backward, which weighs it and runs the backward pass. For a gradient that does "
    "not train, use torch.autograd.grad."
)


def around_backward(runtime: Runtime, run: Callable[..., Any], roots: Roots, inputs: Roots, retains_graph: bool) -> Any:
    is_nested = runtime.phase != Phase.OUTSIDE and autograd.in_backward()
    if is_nested or not (runtime.replicas() or runtime.dormant):
        return run()

    def leaves() -> Iterator[Tensor | None]:
        if not inputs:
            return autograd.graph_leaves(roots)
        return (one if isinstance(one, Tensor) else getattr(one.node, "variable", None) for one in inputs)

    if (loop := runtime.parts.loop) is not None and not loop.is_in_backward:
        if _reach(runtime, leaves) == Phase.CERTAIN:
            raise RefusalError(_BACKWARD_IN_A_PART)
        return run()
    if not runtime.lock.acquire(blocking=False):
        if _reach(runtime, leaves) != Phase.CERTAIN:
            return run()
        if runtime.phase == Phase.CERTAIN:
            raise InstepError(
                "two threads run backward through replicated models at once, so the ranks cannot keep "
                "one order.\nRun these backward passes one after the other."
            )
        runtime.lock.acquire()
    try:
        _wake_dormant(runtime, leaves)
        runtime.refresh()
        if (reach := _reach(runtime, leaves)) != Phase.OUTSIDE:
            _look_at_loss(runtime, roots, reach)
            if inputs:  # the collectives that lead to them on other ranks must run here too
                run = functools.partial(run, inputs=(*inputs, *(group.stand_in for group in runtime.groups)))
            with runtime.clock.doing(Activity.BACKWARD, "instep.backward"):
                return _run_and_close(runtime, run, leaves, reach, retains_graph)
    except Exception:
        runtime.passes.note_failure()
        raise
    finally:
        runtime.lock.release()
    return run() if autograd.in_backward() else _run_as_outer(runtime, run, retains_graph)


def _look_at_loss(runtime: Runtime, roots: Roots, reach: Phase) -> None:
    if reach == Phase.CERTAIN:
        autograd.refuse_compiled_autograd()
        for group in runtime.groups:
            group.refuse_capture("backward")
    if reach == Phase.CERTAIN and runtime.parts.loop is None:
        if runtime.parts.are_bitwise:
            raise RefusalError(OTHER_BACKWARD)
        if not runtime.parts.batch:
            runtime.same_seed.note_backward(roots)


def _run_as_outer(runtime: Runtime, run: Callable[[], Any], retains_graph: bool) -> Any:
    """The passes inside it are one round, however many each rank makes."""

    def close(failure: str) -> None:
        with runtime.lock:
            header = Header(point(Kind.BACKWARD), restarted=True)
            fired = {
                group: {r: r.ledger.pending for r in reached[group]} for group in runtime.groups if group in reached
            }
            occasion = Occasion("backward", header, retains_graph=retains_graph, failure=failure)
            run_rounds(runtime, {group: occasion._replace(fired=own) for group, own in fired.items()})

    reached: Reached = {}
    try:
        with runtime.outer_passes.opened(reached):
            result = run()
    except Exception as error:
        if reached:
            with contextlib.suppress(InstepError):  # this rank's own error says more
                close(first_line(error))
        raise
    if reached:
        close("")
    return result


def _wake_dormant(runtime: Runtime, leaves: Leaves) -> None:
    for replica, wake in list(runtime.dormant.items()):
        replica.scan.refresh()
        trains = any(parameter is not None and parameter.requires_grad for parameter in replica.scan.parameters())
        if trains and not replica.scan.ids.isdisjoint(map(id, leaves())):
            replica.follow_scan({}, 0)
            wake()


def _reach(runtime: Runtime, leaves: Leaves) -> Phase:
    """A followed parameter is usually a few nodes from the loss, so this seldom walks far."""
    reach = Phase.OUTSIDE
    for leaf in leaves():
        if leaf is None:
            reach = Phase.POSSIBLE
        for group in runtime.groups:
            if group.follows(leaf):
                return Phase.CERTAIN
    return reach


def _run_and_close(runtime: Runtime, run: Callable[[], Any], leaves: Leaves, reach: Phase, retains_graph: bool) -> Any:
    sides = [_GroupInBackward(runtime, group, leaves, retains_graph) for group in runtime.groups if group.members]
    runtime.passes.note_training()
    if autograd.in_backward() and (outer := runtime.outer_passes.enclosing()) is not None:
        # The round is put off until the outer pass ends, so no bucket may leave.
        try:
            with runtime.in_backward(reach):
                for side in sides:
                    side.group.queue.open({})
                return run()
        finally:
            for side in sides:
                if occasion := side.close():
                    outer.setdefault(side.group, set()).update(r for r, mask in occasion.fired.items() if mask)
    try:
        with runtime.in_backward(reach):
            for side in sides:
                side.open()
            result = run()
    except BaseException as error:
        for side in sides:
            side.report(error)
        raise
    run_rounds(runtime, {side.group: occasion for side in sides if (occasion := side.close())})
    return result


def run_rounds(runtime: Runtime, occasions: Mapping[Group, Occasion]) -> None:
    """Run a round in each group. Its ranks wait for this one, whatever happens in another group."""
    first_error = None
    for group, occasion in occasions.items():
        if len(occasions) > 1:  # a round may replace gradients that another group's models hold too
            occasion = occasion._replace(readings={})
        if group.closed:
            runtime.drop(group)
            if dist.is_initialized() and dist.get_world_size() > 1:
                raise RefusalError(
                    "the process group of this model was destroyed, so it would train apart on each rank.\n"
                    "Call instep.replicate on it again. If it is meant to be local now, call instep.release first."
                )
            warn("the process group was destroyed, so its models are local now. Replicate them again if they are not.")
            continue
        runtime.refuse_outgrown(group)
        try:
            Round(group, occasion).run()
        except InstepError as error:
            first_error = first_error or error
    runtime.parts.expect_backward_of("")
    if first_error is not None:
        try:
            raise first_error
        finally:
            first_error = None  # a cycle through this frame would keep the graph's memory


class _GroupInBackward:
    """One group's part in a backward."""

    def __init__(self, runtime: Runtime, group: Group, leaves: Leaves, retains_graph: bool) -> None:
        self.group, self._leaves, self._retains_graph = group, leaves, retains_graph
        self._disputes, self._loop = group.disputes, runtime.parts.loop
        self._under_no_sync: list[Replica] = []
        self._parameters: dict[Replica, Sequence[Tensor | None]] = {}
        self._accumulating: list[Replica] = []  # whose gradients nothing has cleared or edited
        self._syncing: list[Replica] = []
        self._local_ids: frozenset[int] = frozenset()  # the parameters of the others
        for replica in group.replicas:
            self._parameters[replica] = parameters = replica.scan.parameters()
            if replica.begin_backward(parameters):
                self._accumulating.append(replica)
            if runtime.backward_is_local(replica) and not runtime.parts.are_bitwise:  # whose sums are never put off
                self._local_ids |= replica.scan.ids
                self._under_no_sync.append(replica)
            elif self._loop is not None and not self._loop.lets_buckets_leave(group):
                self._local_ids |= replica.scan.ids
            else:
                self._syncing.append(replica)

    def open(self) -> None:
        if not self.group.closed:
            self.group.queue.open({r: self._parameters[r] for r in self._syncing if not r.changed})

    def close(self) -> Occasion | None:
        """Note which gradients were written. The result is None unless the other ranks expect this one."""
        fired: dict[Replica, ModelMask] = {}
        readings: dict[Replica, Reading] = {}
        restarted = False
        for replica, parameters in self._parameters.items():
            readings[replica] = now = Reading(parameters)
            written = replica.end_backward(now, is_local=replica not in self._syncing)
            if self._loop is not None:
                restarts = bool(written & replica.owned) and replica not in self._accumulating
                self._loop.note_backward(replica, bool(written), replica in self._under_no_sync, restarts)
            elif replica in self._syncing:
                fired[replica] = written - replica.holding(self._local_ids)
                restarted |= bool(fired[replica] & replica.owned) and replica not in self._accumulating
        if self._loop is not None:  # the ranks meet when it ends
            return None
        # After a dispute inside this backward, all ranks know already that it is void.
        if not self._syncing or self.group.disputes != self._disputes:
            return None
        if not (self.group.queue.launched_early or any(fired.values())):
            # Backward may have failed before its first parameter, or given each one no gradient.
            reached = set(map(id, self._leaves())) - self._local_ids
            if id(self.group.stand_in) not in reached and not any(reached & r.scan.ids for r in self._syncing):
                return None
            restarted = not self._accumulating  # a hook may have used up the gradients, and dropped them
        header = Header(point(Kind.BACKWARD), restarted=restarted)
        return Occasion("backward", header, fired, readings, retains_graph=self._retains_graph)

    def report(self, error: BaseException) -> None:
        if (occasion := self.close()) is None or self.group.closed:
            return
        if not isinstance(error, Exception):  # Ctrl-C must not wait for anyone
            self.group.abandon(error)
            return
        with contextlib.suppress(InstepError):  # this rank's own error says more
            Round(self.group, occasion._replace(failure=first_line(error))).run()


def skip(runtime: Runtime) -> None:
    expecting = [
        group
        for group in runtime.groups
        if not group.closed and any(group.is_needed(r) and not runtime.backward_is_local(r) for r in group.replicas)
    ]
    for replica in runtime.replicas():
        replica.policy.end_backward()
    runtime.passes.note_going_along()
    if runtime.parts.loop is None:  # at a loop's end the ranks meet anyway
        run_rounds(runtime, dict.fromkeys(expecting, Occasion("instep.skip", Header(point(Kind.BACKWARD)))))


def shadow(group: Group) -> None:
    """Go along with one round of the others, whatever it is for."""
    Round(group, Occasion("join", Header(idle=True))).run()

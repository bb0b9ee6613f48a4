"""Turns each outermost backward that reaches a followed parameter into a round."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor

from instep._base.errors import InstepError, first_line, warn
from instep._engine.coordinator import Coordinator
from instep._engine.gradients import Before, Reading
from instep._engine.header import Kind
from instep._engine.model import Model
from instep._engine.registry import registry
from instep._engine.rounds import Round
from instep._torch import autograd
from instep._torch.autograd import Roots


class _Reach(enum.Enum):
    NONE = enum.auto()
    POSSIBLE = enum.auto()  # a reentrant checkpoint hides its parameters from the graph
    CERTAIN = enum.auto()


_open_reach = _Reach.NONE


def around_backward(run: Callable[[], Any], roots: Roots, inputs: Roots, retains_graph: bool) -> Any:
    if not (any(registry.models()) or registry.dormant) or (registry.in_backward and autograd.in_backward()):
        return run()

    def leaves() -> Iterator[Tensor | None]:
        if not inputs:
            return autograd.graph_leaves(roots)
        return (one if isinstance(one, Tensor) else getattr(one.node, "variable", None) for one in inputs)

    if not registry.lock.acquire(blocking=False):
        if _reach(leaves()) != _Reach.CERTAIN:
            return run()
        if _open_reach == _Reach.CERTAIN:
            raise InstepError(
                "two threads run backward through replicated models at once, so the ranks cannot keep "
                "one order.\nRun these backward passes one after the other."
            )
        registry.lock.acquire()
    try:
        _wake_dormant(leaves)
        registry.refresh()
        reach = _reach(leaves())
        if reach != _Reach.NONE:
            return _run_and_close(run, leaves, reach, retains_graph)
    finally:
        registry.lock.release()
    return run()


def _wake_dormant(leaves: Callable[[], Iterable[Tensor | None]]) -> None:
    for model, wake in list(registry.dormant.items()):
        model.tree.refresh()
        trains = any(parameter is not None and parameter.requires_grad for parameter in model.tree.parameters())
        if trains and not model.tree.ids.isdisjoint(map(id, leaves())):
            model.follow_tree({})
            wake()


def _reach(leaves: Iterable[Tensor | None]) -> _Reach:
    """A followed parameter is usually a few nodes from the loss, so this seldom walks far."""
    followed = [model.tree.ids for model in registry.models()]
    followed.append(frozenset(id(coordinator.stand_in) for coordinator in registry.coordinators))
    reach = _Reach.NONE
    for leaf in leaves:
        if leaf is None:
            reach = _Reach.POSSIBLE
        elif any(id(leaf) in ids for ids in followed):
            return _Reach.CERTAIN
    return reach


def _run_and_close(
    run: Callable[[], Any], leaves: Callable[[], Iterable[Tensor | None]], reach: _Reach, retains_graph: bool
) -> Any:
    global _open_reach
    if reach == _Reach.CERTAIN:
        autograd.refuse_compiled_autograd()
        for coordinator in registry.coordinators:
            coordinator.refuse_capture("backward")
    shares = [_Share(coordinator) for coordinator in registry.coordinators if coordinator.models]
    registry.in_backward, _open_reach = True, reach
    try:
        try:
            for share in shares:
                share.open()
            result = run()
        finally:
            registry.in_backward, _open_reach = False, _Reach.NONE
            for share in shares:
                share.coordinator.overlap.unhook()
    except BaseException as error:
        for share in shares:
            if share.takes_part(leaves):
                share.report(error)
        raise
    closing = [share for share in shares if share.takes_part(leaves)]
    # A round may replace gradients that another group's models hold too, so only the first is spared a reading.
    readings = closing[0].after if closing else {}
    _close_all([share.coordinator for share in closing], "backward", retains_graph, readings)
    return result


def _close_all(
    coordinators: list[Coordinator], doing: str, retains_graph: bool, readings: dict[Model, Reading]
) -> None:
    """Each group's members wait for this rank, whatever happens in another group."""
    first_error = None
    for coordinator in coordinators:
        if coordinator.closed:
            registry.drop(coordinator)
            warn("the process group was destroyed, so its models are local now. Replicate them again if they are not.")
            continue
        registry.refuse_outgrown(coordinator)
        try:
            Round(coordinator, Kind.BACKWARD, doing, retains_graph, readings).run()
        except InstepError as error:
            first_error = first_error or error
    if first_error is not None:
        try:
            raise first_error
        finally:
            first_error = None  # a cycle through this frame would keep the graph's memory


def _is_local(model: Model) -> bool:
    return bool(registry.pauses) or model.backward_is_local


class _Share:
    """One coordinator's part in a backward."""

    def __init__(self, coordinator: Coordinator) -> None:
        self.coordinator = coordinator
        self._disputes = coordinator.disputes
        models = [model for model in coordinator.models if not model.released]
        self._parameters = {model: model.tree.parameters() for model in models}
        self._before = {model: Before(Reading(own)) for model, own in self._parameters.items()}
        self.after: dict[Model, Reading] = {}
        self._shared = [model for model in models if not _is_local(model)]
        self._local_ids = frozenset[int]().union(*(m.tree.ids for m in models if self._shared and _is_local(m)))

    def open(self) -> None:
        if not self.coordinator.closed:
            self.coordinator.overlap.open({m: self._before[m] for m in self._shared if not m.changed})

    def takes_part(self, leaves: Callable[[], Iterable[Tensor | None]]) -> bool:
        """Note which gradients were written, and say whether the other ranks expect this one."""
        for model, before in self._before.items():
            now = self.after[model] = Reading(self._parameters[model])
            written = before.written(now.gradients, now.present)
            if not written:
                continue
            model.syncs_next_backward = None
            if model in self._shared:
                model.fired = written & ~model.holding(self._local_ids)
            model.pending |= written & ~model.fired
        if self.coordinator.disputes != self._disputes:
            # An exchange inside this backward has already told all ranks that it is void.
            for model in self._shared:
                model.pending, model.fired = model.pending | model.fired, 0
            return False
        if not self._shared:
            return False
        if self.coordinator.overlap.launched_early or any(model.fired for model in self._shared):
            return True
        # Backward may have failed before its first parameter, or given each one no gradient.
        reached = set(map(id, leaves())) - self._local_ids
        return id(self.coordinator.stand_in) in reached or any(reached & model.tree.ids for model in self._shared)

    def report(self, error: BaseException) -> None:
        if self.coordinator.closed:
            return
        if not isinstance(error, Exception):  # Ctrl-C must not wait for anyone
            self.coordinator.transport.abandon(error)
            return
        failure = first_line(error)
        with contextlib.suppress(InstepError):  # this rank's own error says more
            Round(self.coordinator, Kind.BACKWARD, "backward").run(failure)


def skip() -> None:
    expecting = [
        coordinator
        for coordinator in registry.coordinators
        if not coordinator.closed and any(coordinator.is_needed(m) and not _is_local(m) for m in coordinator.models)
    ]
    for model in registry.models():
        model.syncs_next_backward = None
    _close_all(expecting, "instep.skip", False, {})

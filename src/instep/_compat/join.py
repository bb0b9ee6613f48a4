"""Uneven inputs under torch's `Join`.

`Join` wakes the ranks that have run out once for each notice that the others give. So the others
give one notice for each operation of the engine, and a woken rank shadows just one, whatever it is.
A forward through the wrapper gives its notice early, as stock DDP does, for the sake of other joinables.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

from torch.distributed.algorithms.join import Join, JoinHook

from instep._base.errors import PeerError
from instep._engine import optimizers, replicas
from instep._engine.coordinator import Coordinator
from instep._engine.header import Header, Kind
from instep._engine.model import Model
from instep._engine.registry import registry
from instep._engine.rounds import Round


class Notices:
    """One for each coordinator. `Join` does not tell when it ends, so a hook counts while it lives."""

    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = weakref.proxy(coordinator)
        self._hooks: list[weakref.ref[Hook]] = []
        self._given_early = False
        self._muted = False
        coordinator.before_operation = self._before_operation
        coordinator.before_early_launch = self._before_early_launch

    def add(self, hook: Hook) -> None:
        self._hooks = [weakref.ref(hook), *(reference for reference in self._hooks if reference())]
        self._given_early = False

    def leader(self) -> Hook | None:
        """The hook that shadows for all wrappers on the group."""
        alive = [hook for reference in self._hooks if (hook := reference()) and hook.wrapper._join_config.enable]
        return min(alive, key=lambda hook: not hook.wrapper._join_config.is_first_joinable, default=None)

    def on_forward(self, wrapper: Any, backward_follows: bool) -> None:
        if (leader := self.leader()) is not None and leader.wrapper is wrapper:
            self.withdraw()
            Join.notify_join_context(wrapper)
            self._given_early = True
            if not backward_follows:
                self.withdraw()

    def withdraw(self) -> None:
        """Let the woken ranks go, if no operation has followed the notice."""
        if self._given_early:
            with self._coordinator.operation():
                self._coordinator.meet(Kind.PASS, "a forward pass under join")

    def _before_early_launch(self) -> None:
        """An idle rank must be awake to launch its side, for which this rank's device may wait."""
        if not self._muted and not self._given_early and (leader := self.leader()) is not None:
            Join.notify_join_context(leader.wrapper)
            self._given_early = True

    def _before_operation(self) -> None:
        self._before_early_launch()
        self._given_early = False

    @contextlib.contextmanager
    def muted(self) -> Iterator[None]:
        self._muted = True
        try:
            with registry.between_backwards("join"):
                yield
        finally:
            self._muted = False


_notices: weakref.WeakKeyDictionary[Coordinator, Notices] = weakref.WeakKeyDictionary()


def notices_of(coordinator: Coordinator) -> Notices:
    if coordinator not in _notices:
        _notices[coordinator] = Notices(coordinator)
    return _notices[coordinator]


class Hook(JoinHook):
    def __init__(self, wrapper: Any, coordinator: Coordinator, model: Model, idle_ranks_count: bool) -> None:
        self.wrapper, self._coordinator, self._model = wrapper, coordinator, model
        self._notices = notices_of(coordinator)
        self._notices.add(self)
        coordinator.idle_ranks_count = idle_ranks_count
        coordinator.transport.use_users_group(wrapper.device)

    def main_hook(self) -> None:
        coordinator = self._coordinator
        if self._notices.leader() is not self:
            return
        with self._notices.muted():
            # As under stock DDP, a rank that has run out brings nothing, and keeps its last gradients.
            kept = [(p, p.grad) for model in coordinator.models for p in model.named_parameters().values()]
            for parameter, _ in kept:
                parameter.grad = None
            disputes = coordinator.disputes
            try:
                Round(coordinator, None, "join").run()
            except PeerError:
                # A failed backward is for the ranks that train to handle. A dead rank is not.
                if coordinator.disputes == disputes:
                    raise
            finally:
                for parameter, gradient in reversed(kept):
                    parameter.grad = gradient

    def post_hook(self, is_last_joiner: bool) -> None:
        coordinator, model = self._coordinator, self._model
        with self._notices.muted(), coordinator.operation():
            coordinator.exchange(Header(None), "the end of join")
            reports = coordinator.transport.gather([is_last_joiner, coordinator.steps])
            source = max(rank for rank, (is_last, _) in enumerate(reports) if is_last)
            self.wrapper._authoritative_rank, coordinator.steps = source, reports[source][1]
            coordinator.refresh(thoroughly=True)
            replicas.copy(coordinator, model, source, model.options.syncs_buffers)
            optimizers.copy_state(coordinator.transport, [model], source)


class SoleJoin(Join):
    """What `wrapper.join()` returns. It may end on a forward that no backward followed."""

    def __init__(self, wrapper: Any, notices: Notices, *args: Any, **kwargs: Any) -> None:
        super().__init__([wrapper], *args, **kwargs)
        self._notices = notices

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        if kind is None:
            self._notices.withdraw()
        else:
            self._join_hooks = []  # the traceback keeps this object alive
        super().__exit__(kind, error, traceback)

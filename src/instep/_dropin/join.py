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

from instep._engine.broadcast.whole_models import end_join
from instep._engine.group import ReplicaGroup
from instep._engine.hooks.backward import shadow
from instep._engine.model.replica import Replica
from instep._engine.runtime import runtime
from instep._protocol.sync_points import SyncReason
from instep._utils.errors import PeerError


class Notices:
    """One for each group. `Join` does not tell when it ends, so a hook counts while it lives."""

    def __init__(self, group: ReplicaGroup) -> None:
        self._group = weakref.proxy(group)
        self._hooks: list[weakref.ref[Hook]] = []
        self._sole_hooks: weakref.WeakSet[JoinHook] = weakref.WeakSet()
        self._given_early = False
        self._muted = False

    def add(self, hook: Hook) -> None:
        self._hooks = [weakref.ref(hook), *(reference for reference in self._hooks if reference())]
        self._given_early = False

    def note_sole(self, hook: JoinHook) -> None:
        self._sole_hooks.add(hook)

    def leader(self) -> Hook | None:
        """Give the hook that shadows for all wrappers on the group."""
        alive = [hook for reference in self._hooks if (hook := reference()) and hook.wrapper._join_config.enable]
        return min(alive, key=lambda hook: not hook.wrapper._join_config.is_first_joinable, default=None)

    @property
    def count_in_the_mean(self) -> bool:
        return (leader := self.leader()) is None or leader.idle_ranks_count

    @property
    def follow_steps(self) -> bool:
        """A notice runs the hooks of all joinables, and the others expect just one for each iteration."""
        return (leader := self.leader()) is None or leader in self._sole_hooks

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
            with self._group.collective_scope():
                self._group.barrier(SyncReason.NO_OP, "a forward pass under join")

    def wake(self) -> None:
        """An idle rank must be awake to launch its side, for which this rank's device may wait."""
        if not self._muted and not self._given_early and (leader := self.leader()) is not None:
            Join.notify_join_context(leader.wrapper)
            self._given_early = True

    def begin_operation(self) -> None:
        self.wake()
        self._given_early = False

    @contextlib.contextmanager
    def muted(self) -> Iterator[None]:
        self._muted = True
        try:
            with runtime.outside_backward("join"):
                yield
        finally:
            self._muted = False


def notices_of(group: ReplicaGroup) -> Notices:
    if not isinstance(notices := group.join, Notices):
        group.join = notices = Notices(group)
    return notices


class Hook(JoinHook):
    def __init__(self, wrapper: Any, group: ReplicaGroup, replica: Replica, idle_ranks_count: bool) -> None:
        self.wrapper, self.idle_ranks_count = wrapper, idle_ranks_count
        self._group, self._replica, self._notices = group, replica, notices_of(group)
        self._notices.add(self)

    def main_hook(self) -> None:
        if self._notices.leader() is not self:
            return
        # As under stock DDP, a rank that has run out brings nothing, and keeps its last gradients.
        kept = [(p, p.grad) for replica in self._group.replicas for p in replica.named_parameters().values()]
        for parameter, _ in kept:
            parameter.grad = None
        try:
            with self._notices.muted():
                shadow(self._group)
        except PeerError as error:
            if not error.recoverable:  # a failed backward is for the ranks that train to handle
                raise
        finally:
            for parameter, gradient in reversed(kept):
                parameter.grad = gradient

    def post_hook(self, is_last_joiner: bool) -> None:
        with self._notices.muted():
            self.wrapper._authoritative_rank = end_join(self._group, self._replica, is_last_joiner, runtime.scalers())


class SoleJoin(Join):
    """What `wrapper.join()` returns. It may end on a forward that no backward followed."""

    def __init__(self, wrapper: Any, notices: Notices, *args: Any, **kwargs: Any) -> None:
        super().__init__([wrapper], *args, **kwargs)
        self._notices = notices
        notices.note_sole(self._join_hooks[0])

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        if kind is None:
            self._notices.withdraw()
        else:
            self._join_hooks = []  # the traceback keeps this object alive
        super().__exit__(kind, error, traceback)

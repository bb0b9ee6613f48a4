"""Uneven inputs under torch's `Join`.

A rank that has run out of inputs is idle. `Join` wakes it once for each notification (`Join.notify_join_context`) of
the ranks that still train. So those notify once for each of the engine's operations, and a woken rank shadows exactly
one operation, whatever it is. A forward pass through the wrapper notifies early, for the operation that will follow
it, because stock DDP does so and other joinables rely on that.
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


class JoinNotifier:
    """Wakes the idle ranks of one group for each operation. It is the engine's `JoinContext`.

    `Join` does not report when it ends, so a hook counts for as long as it is alive.
    """

    def __init__(self, group: ReplicaGroup) -> None:
        self._group = weakref.proxy(group)
        self._hooks: list[weakref.ref[ShadowHook]] = []  # the newest first
        self.sole_hooks: weakref.WeakSet[JoinHook] = weakref.WeakSet()  # whose `Join` has no other joinable
        self._has_notified = False  # for an operation that has not begun yet
        self._muted = False

    def add(self, hook: ShadowHook) -> None:
        self._hooks = [weakref.ref(hook), *(reference for reference in self._hooks if reference())]
        self._has_notified = False

    def leader(self) -> ShadowHook | None:
        """Return the one hook that shadows the operations of all wrappers on the group."""
        alive = [hook for reference in self._hooks if (hook := reference()) and hook.wrapper._join_config.enable]
        return min(alive, key=lambda hook: not hook.wrapper._join_config.is_first_joinable, default=None)

    @property
    def divides_by_world_size(self) -> bool:
        return (leader := self.leader()) is None or leader.divide_by_initial_world_size

    @property
    def shadows_steps(self) -> bool:
        # A notification runs the hooks of all joinables, and any other joinable expects just one in each iteration.
        return (leader := self.leader()) is None or leader in self.sole_hooks

    def on_forward(self, wrapper: Any, backward_follows: bool) -> None:
        """Notify early, if this is the leader's wrapper."""
        if (leader := self.leader()) is not None and leader.wrapper is wrapper:
            self.cancel_notification()
            Join.notify_join_context(wrapper)
            self._has_notified = True
            if not backward_follows:
                self.cancel_notification()

    def cancel_notification(self) -> None:
        """If no operation has followed the last notification, give the woken ranks an empty one to shadow."""
        if self._has_notified:
            with self._group.collective_scope():
                self._group.barrier(SyncReason.NO_OP, "a forward pass under join")

    def wake(self) -> None:
        # An idle rank must be awake to launch its side of a collective, for which this rank's device may wait.
        if not self._muted and not self._has_notified and (leader := self.leader()) is not None:
            Join.notify_join_context(leader.wrapper)
            self._has_notified = True

    def begin_operation(self) -> None:
        self.wake()
        self._has_notified = False

    @contextlib.contextmanager
    def muted(self) -> Iterator[None]:
        """Surround operations that `Join`'s own hooks run, for which nobody needs to be woken."""
        self._muted = True
        try:
            with runtime.outside_backward("join"):
                yield
        finally:
            self._muted = False


def notifier_of(group: ReplicaGroup) -> JoinNotifier:
    if not isinstance(notifier := group.join, JoinNotifier):
        group.join = notifier = JoinNotifier(group)
    return notifier


class ShadowHook(JoinHook):
    """The drop-in's `JoinHook`. It shadows operations on an idle rank, and makes the ranks equal again at the end."""

    def __init__(self, wrapper: Any, group: ReplicaGroup, replica: Replica, divide_by_initial_world_size: bool) -> None:
        self.wrapper, self.divide_by_initial_world_size = wrapper, divide_by_initial_world_size
        self._group, self._replica, self._notifier = group, replica, notifier_of(group)
        self._notifier.add(self)

    def main_hook(self) -> None:
        if self._notifier.leader() is not self:
            return
        # As under stock DDP, an idle rank adds nothing to the sum, and keeps its last gradients.
        kept = [(p, p.grad) for replica in self._group.replicas for p in replica.named_parameters().values()]
        for parameter, _ in kept:
            parameter.grad = None
        try:
            with self._notifier.muted():
                shadow(self._group)
        except PeerError as error:
            if not error.recoverable:  # a failed backward is for the ranks that train to handle
                raise
        finally:
            for parameter, gradient in reversed(kept):
                parameter.grad = gradient

    def post_hook(self, is_last_joiner: bool) -> None:
        with self._notifier.muted():
            self.wrapper._authoritative_rank = end_join(self._group, self._replica, is_last_joiner, runtime.scalers())


class SingleWrapperJoin(Join):
    """What `wrapper.join()` returns. Unlike a plain `Join`, it may end after a forward pass that had no backward."""

    def __init__(self, wrapper: Any, notifier: JoinNotifier, *args: Any, **kwargs: Any) -> None:
        super().__init__([wrapper], *args, **kwargs)
        self._notifier = notifier
        notifier.sole_hooks.add(self._join_hooks[0])

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        if kind is None:
            self._notifier.cancel_notification()
        else:
            self._join_hooks = []  # the traceback keeps this object alive, and a live hook would still count
        super().__exit__(kind, error, traceback)

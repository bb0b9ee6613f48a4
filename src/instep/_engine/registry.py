"""What this process follows: a coordinator for each process group in use."""

from __future__ import annotations

import atexit
import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Iterator

import torch.distributed as dist
from torch import nn

from instep._base.errors import InstepError
from instep._engine.coordinator import Coordinator
from instep._engine.model import Model
from instep._torch.distributed import is_registered
from instep._transport import default_group
from instep._transport.connect import connect


class Registry:
    def __init__(self) -> None:
        # In the order of their making, which is collective, and so the same wherever two groups meet.
        self.coordinators: list[Coordinator] = []
        self.lock = threading.RLock()
        self.in_backward = False
        self.pauses = 0  # depth of no_sync() for all models
        self.owns_default_group = False
        # Models that nobody follows yet, each with the call to make once a backward reaches it.
        self.dormant: weakref.WeakKeyDictionary[Model, Callable[[], object]] = weakref.WeakKeyDictionary()
        self._groups: dict[Coordinator, weakref.ref[dist.ProcessGroup] | None] = {}

    def models(self) -> Iterator[Model]:
        return (model for coordinator in self.coordinators for model in coordinator.models if not model.released)

    def find(self, module: nn.Module) -> tuple[Coordinator, Model] | None:
        for coordinator in self.coordinators:
            for model in coordinator.models:
                if not model.released and model.tree.root() is module:
                    return coordinator, model
        return None

    def coordinator_for(self, group: dist.ProcessGroup | None, timeout: float | None = None) -> Coordinator:
        """Collective the first time. With no group, it is one for this process alone."""
        for coordinator, reference in self._groups.items():
            if not coordinator.closed and (reference() if reference else None) is group:
                if timeout is not None:
                    coordinator.transport.set_timeout(timeout)
                return coordinator
        coordinator = Coordinator(connect(group, timeout), self._launch_owed)
        # A strong reference would keep the user's store alive, and with it the keys of a destroyed group.
        self._groups[coordinator] = None if group is None else weakref.ref(group, lambda _: coordinator.close())
        self.coordinators.append(coordinator)
        return coordinator

    def _launch_owed(self) -> None:
        for coordinator in self.coordinators:
            if not coordinator.closed:
                coordinator.overlap.launch_owed()

    def refresh(self) -> None:
        """Catch up with the user's changes, unless a backward is using the present view."""
        if self.in_backward:
            return
        for coordinator, reference in list(self._groups.items()):
            if reference is not None and not ((group := reference()) is not None and is_registered(group)):
                coordinator.close()
            if coordinator.closed and not any(map(coordinator.is_needed, coordinator.models)):
                self.drop(coordinator)
            else:
                coordinator.refresh()

    def drop(self, coordinator: Coordinator) -> None:
        coordinator.remove(list(coordinator.models))
        self.coordinators = [other for other in self.coordinators if other is not coordinator]
        del self._groups[coordinator]

    def refuse_outgrown(self, coordinator: Coordinator) -> None:
        if self._groups[coordinator] is None and dist.is_initialized() and dist.get_world_size() > 1:
            raise InstepError(
                "a model was replicated before the process group existed, so it would train alone.\n"
                "Call instep.replicate after torch.distributed.init_process_group."
            )

    @contextlib.contextmanager
    def between_backwards(self, name: str) -> Iterator[None]:
        if self.in_backward:
            raise InstepError(f"instep.{name} was called during a backward pass.\nCall it before or after.")
        with self.lock:
            self.refresh()
            yield

    def _close_at_exit(self) -> None:
        for coordinator in self.coordinators:
            coordinator.close()
        broken, self.coordinators = any(coordinator.transport.broken for coordinator in self.coordinators), []
        if self.owns_default_group:
            default_group.stop(broken)

    def _forget_in_child(self) -> None:
        """A forked worker is no rank, so its models are local."""
        for coordinator in self.coordinators:
            coordinator.transport.disown()
            coordinator.closed = True
        self.__init__()  # type: ignore[misc]


registry = Registry()
atexit.register(registry._close_at_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=registry._forget_in_child)

"""Tracks backward passes that reach no parameter themselves, but may run others that do, as GradCache's does."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator

from instep._engine.group import ReplicaGroup
from instep._engine.model.replica import Replica

# The groups that expect a sync when the outer pass ends, with the replicas that the inner passes have reached.
Reached = dict[ReplicaGroup, set[Replica]]


class OuterPasses:
    def __init__(self) -> None:
        self._open: dict[int, Reached] = {}  # by thread
        os.register_at_fork(after_in_child=self._open.clear)

    @contextlib.contextmanager
    def opened(self, reached: Reached) -> Iterator[None]:
        self._open[threading.get_ident()] = reached
        try:
            yield
        finally:
            self._open.pop(threading.get_ident(), None)

    def enclosing(self) -> Reached | None:
        """Find the outer pass from inside an inner one, which on an accelerator runs on a thread of autograd's own."""
        passes = dict(self._open)
        if threading.get_ident() not in passes:
            return passes.get(threading.main_thread().ident or 0, next(iter(passes.values()), None))
        return passes[threading.get_ident()]


outer_passes = OuterPasses()

"""Backward passes that reach no parameter themselves, but may run others that do, as GradCache's does."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

from instep._model.replica import Replica
from instep._sync.group import Group

# The groups that expect a round when the outer pass ends, with the replicas that were reached.
Reached = dict[Group, set[Replica]]


class OuterPasses:
    def __init__(self) -> None:
        self._open: dict[int, Reached] = {}  # by thread

    @contextlib.contextmanager
    def opened(self, reached: Reached) -> Iterator[None]:
        self._open[threading.get_ident()] = reached
        try:
            yield
        finally:
            del self._open[threading.get_ident()]

    def enclosing(self) -> Reached | None:
        """Find the outer pass, from inside a backward, which on an accelerator has a thread of autograd's own."""
        passes = dict(self._open)
        if threading.get_ident() not in passes:
            return passes.get(threading.main_thread().ident or 0, next(iter(passes.values()), None))
        return passes[threading.get_ident()]

"""Heartbeats in a store: each process raises a counter of its own, and the others watch for counters that stop."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch.distributed as dist


class HeartbeatStatus(NamedTuple):
    """What one check has found out about one process."""

    beats: int  # zero if the process has not started beating, or has signed out
    missed: int  # how many checks in a row have found no new beat


class Heartbeats:
    """Writes and watches the heartbeat counters of named processes.

    Silence is measured in checks, and not in seconds, so a watcher that was frozen itself does not blame the others.
    The caller decides how often to check, and what a silence means: the rendezvous raises an error, and
    `_survive.lease` drops the process from the job.
    """

    def __init__(self, store: dist.Store) -> None:
        self._store = dist.PrefixStore("beats", store)
        self._last_check: dict[str, HeartbeatStatus] = {}

    def beat(self, name: str) -> None:
        self._store.add(name, 1)

    def sign_out(self, name: str) -> None:
        """Tell the watchers that this process stops beating on purpose."""
        self._store.set(name, "0")

    def beats(self, name: str) -> int:
        """Return a process's counter, and create it if it is missing."""
        return self._store.add(name, 0)

    def check(self, names: Sequence[str]) -> dict[str, HeartbeatStatus]:
        """Read these processes' counters, and compare them with those of the previous check."""
        for name in names:
            if name not in self._last_check:
                self.beats(name)  # `multi_get` would wait for a missing key
        counters = self._store.multi_get(list(names)) if names else []
        statuses = {}
        for name, beats in zip(names, map(int, counters), strict=True):
            last = self._last_check.get(name)
            missed = last.missed + 1 if last is not None and 0 < beats == last.beats else 0
            statuses[name] = HeartbeatStatus(beats, missed)
        self._last_check = statuses
        return statuses

"""Finds a rank that is lost while the ranks first meet, when nobody knows yet where its liveness port is."""

from __future__ import annotations

import os
import threading
import time
from typing import Any

import torch.distributed as dist

from instep._transport.peers import ring

_BEAT_S = 0.5
_SILENT_BEATS = 12
_WATCHED = 3  # of the ranks after this one, beside rank 0


class Heartbeat:
    """Each rank counts up a key in the store. Zero means that it has not come, or is done."""

    def __init__(self, store: dist.Store, rank: int, size: int, needs_own_connection: bool) -> None:
        self.lost: int | None = None
        self.heard_at = time.monotonic()  # from the store
        self._store: Any = store
        self._needs_own_connection = needs_own_connection
        self._rank, self._watched = rank, {0, *ring.following(rank, size)[:_WATCHED]} - {rank}
        # Torchrun may keep its store across a restart, with the last counts of the ranks that died.
        self._prefix = f"instep/beats/{size}/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '')}"
        self._stopped, self._signs_out = threading.Event(), False
        self._thread = threading.Thread(target=self._run, name="instep-heartbeat", daemon=True)
        self._thread.start()

    def stop(self, signs_out: bool) -> None:
        """Sign out. A rank that does not sign out counts as lost."""
        self._signs_out = signs_out
        self._stopped.set()
        self._thread.join(1)

    def _run(self) -> None:
        try:
            # A TCPStore serves one call at a time, and Gloo waits in it.
            store = dist.PrefixStore(self._prefix, self._store.clone() if self._needs_own_connection else self._store)
            self._beat(store)
            if self._signs_out:
                store.set(str(self._rank), "0")
        except dist.DistError:
            pass  # the meeting's own calls report a lost store

    def _beat(self, store: dist.Store) -> None:
        counts, silences = dict.fromkeys(self._watched, 0), dict.fromkeys(self._watched, 0)
        while True:
            store.add(str(self._rank), 1)
            self.heard_at = time.monotonic()
            if self._stopped.wait(_BEAT_S):
                return
            for rank in self._watched:
                count = store.add(str(rank), 0)
                silences[rank] = silences[rank] + 1 if 0 < count == counts[rank] else 0
                counts[rank] = count
                if silences[rank] == _SILENT_BEATS:
                    store.set("lost", f"{rank} {count}")
            if store.check(["lost"]):
                lost, last_count = map(int, store.get("lost").split())
                if store.add(str(lost), 0) == last_count:  # or the news is from an earlier meeting
                    self.lost = lost

"""Drops processes that have fallen silent, and ends this one when it no longer belongs to the job."""

from __future__ import annotations

import atexit
import contextlib
import logging
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import NoReturn

import torch.distributed as dist

from instep._survive.roster import Board, Roster, Settings
from instep._transport.peers.heartbeat import Heartbeats

log = logging.getLogger("instep")
_BEATS_IN_A_LEASE = 10
_LONGEST_BEAT_S = 3.0
_LEASE_WHEN_STOPPING_S = 9.0  # torchrun kills 30 s after its SIGTERM, and the survivors must save before that
_WATCHED = 16
_LOOKS_A_SECOND = 200  # at the roster, by all ranks together
_SHORTEST_PAUSE_S = 0.05
DROPPED, REFUSED = os.EX_TEMPFAIL, os.EX_CONFIG  # exit statuses: through no fault of its own; and for good


def leave(why: str = "") -> NoReturn:
    """End this process at once. Its `finally` clauses and exit handlers must not save a state that is outdated."""
    if why:
        log.warning("instep: %s", why)
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    os._exit(DROPPED)


class Watch:
    """Watches the heartbeats of some processes on the roster, and drops those that have fallen silent."""

    def __init__(self, board: Board, lease_s: float) -> None:
        self._board, self._lease_s, self._next_look = board, lease_s, 0.0
        self.pause_s = min(lease_s / _BEATS_IN_A_LEASE, _LONGEST_BEAT_S)
        self._heartbeats = Heartbeats(board.store)

    def look_if_due(self, roster: Roster, own: str | None) -> None:
        """Beat for this process, and drop those after it that have not beaten for a lease."""
        if time.monotonic() < self._next_look:
            return
        self._next_look = time.monotonic() + self.pause_s
        names = roster.having("member", "guest", "waiting")
        if own is not None:
            self._heartbeats.beat(own)
        if own in names:
            names = names[names.index(own) + 1 :] + names[: names.index(own)]
        statuses = self._heartbeats.check(names[:_WATCHED])
        lease_s = min(self._lease_s, _LEASE_WHEN_STOPPING_S) if roster.is_stopping else self._lease_s
        most = round(lease_s / self.pause_s)
        if silent := [name for name, status in statuses.items() if status.missed >= most]:
            self._board.change(lambda roster: roster.drop_silent(silent))


class Lease:
    """This process's place on the roster, which two threads keep."""

    def __init__(self, settings: Settings, name: str) -> None:
        self.settings, self.name, self._board = settings, name, Board(settings)
        self.store = self._board.store
        self.on_look: Callable[[Roster], None] = lambda roster: None  # called on another thread
        Heartbeats(self.store).beat(name)
        self.latest = self._board.change(lambda roster: roster.enlist(name))
        self._heard_at = time.monotonic()
        self._is_exiting = threading.Event()
        self._looking = threading.Thread(target=self._keep_looking, name="instep-lease", daemon=True)
        self._looking.start()
        threading.Thread(target=self._leave_when_cut_off, name="instep-lease", daemon=True).start()
        atexit.register(self._stop_looking)

    def _stop_looking(self) -> None:
        """A thread that comes back from the store while the interpreter ends would abort the process."""
        self._is_exiting.set()
        self._looking.join()

    def change(self, edit: Callable[[Roster], object] = lambda roster: None) -> Roster:
        """Read the roster, perhaps with an edit. This returns only if the process is still on it."""
        try:
            roster = self._board.change(lambda roster: edit(roster) if self.name in roster.states else None)
        except dist.DistError:
            leave("this rank has lost the job's store, and ends.")
        if self.name not in roster.states:
            leave()
        self.latest, self._heard_at = roster, time.monotonic()
        return roster

    def confirm_if_stale(self) -> None:
        """A lone rank has no meetings, at which it would learn that it was dropped while it was frozen."""
        if time.monotonic() - self._heard_at > self.settings.lease_s / 2:
            self.change()

    def _keep_looking(self) -> None:
        watch = Watch(self._board, self.settings.lease_s)
        while not self._is_exiting.is_set():
            roster = self.change()
            self.on_look(roster)
            with contextlib.suppress(dist.DistError):  # the next change ends the process
                watch.look_if_due(roster, self.name)
            pause = max(_SHORTEST_PAUSE_S, len(roster.states) / _LOOKS_A_SECOND)
            self._is_exiting.wait(min(pause, watch.pause_s))

    def _leave_when_cut_off(self) -> None:
        """A call of the store may block for a quarter of an hour when the network is down."""
        silences = 0
        while silences < _BEATS_IN_A_LEASE:
            heard_at = self._heard_at
            time.sleep(self.settings.lease_s / _BEATS_IN_A_LEASE)
            silences = silences + 1 if self._heard_at == heard_at else 0
        leave(f"this rank has not heard from the job's store for {self.settings.lease_s:g} s, and ends.")

"""Removes silent processes from the roster, and ends this process when it is no longer listed.

A process's lease is the time for which it may send no heartbeat. It is also how long the process itself runs on
without an answer from the store, since by then the others may have continued without it.
"""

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

from instep._survive.roster import HostSettings, Roster, RosterStore
from instep._transport.peers.heartbeat import Heartbeats

log = logging.getLogger("instep")

# A rank's exit statuses, for its supervisor.
EXIT_DROPPED = os.EX_TEMPFAIL  # the fault was not this rank's, so it does not count towards --max-restarts
EXIT_REFUSED = os.EX_CONFIG  # a restart would fail again

_HEARTBEATS_PER_LEASE = 10
_MAX_HEARTBEAT_INTERVAL_S = 3.0
_LEASE_WHEN_STOPPING_S = 9.0  # torchrun kills 30 s after its SIGTERM, and the survivors must save before that
_MAX_MONITORED = 16  # processes, by each monitor
_POLLS_PER_SECOND = 200  # of the roster, by all ranks together
_MIN_POLL_INTERVAL_S = 0.05


def exit_as_dropped(why: str = "") -> NoReturn:
    """End this process at once. Its `finally` clauses and exit handlers must not save a state that is outdated."""
    if why:
        log.warning("instep: %s", why)
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    os._exit(EXIT_DROPPED)


class HeartbeatMonitor:
    """Checks the heartbeats of some processes on the roster, and removes those whose leases have expired."""

    def __init__(self, roster_store: RosterStore, lease_s: float) -> None:
        self._roster_store, self._lease_s, self._next_check = roster_store, lease_s, 0.0
        self.interval_s = min(lease_s / _HEARTBEATS_PER_LEASE, _MAX_HEARTBEAT_INTERVAL_S)
        self._heartbeats = Heartbeats(roster_store.store)

    def check_if_due(self, roster: Roster, own_name: str | None = None) -> None:
        """Send this process's heartbeat, if it is a rank, and check the processes that follow it on the roster."""
        if time.monotonic() < self._next_check:
            return
        self._next_check = time.monotonic() + self.interval_s
        names = roster.in_state("member", "receiving", "waiting")
        if own_name is not None:
            self._heartbeats.beat(own_name)
        if own_name in names:
            index = names.index(own_name)
            names = names[index + 1 :] + names[:index]
        statuses = self._heartbeats.check(names[:_MAX_MONITORED])
        lease_s = min(self._lease_s, _LEASE_WHEN_STOPPING_S) if roster.is_stopping else self._lease_s
        max_missed = round(lease_s / self.interval_s)
        if silent := [name for name, status in statuses.items() if status.missed >= max_missed]:
            self._roster_store.update(lambda roster: roster.remove_silent(silent))


class Lease:
    """Lists this process on the roster, keeps it there with heartbeats, and polls the roster in the background."""

    def __init__(self, settings: HostSettings, name: str) -> None:
        self.settings, self.name, self._roster_store = settings, name, RosterStore(settings)
        self.store = self._roster_store.store
        self.on_poll: Callable[[Roster], None] = lambda roster: None  # called on the polling thread
        Heartbeats(self.store).beat(name)
        self.cached_roster = self._roster_store.update(lambda roster: roster.add(name))
        self._last_reply_at = time.monotonic()
        self._is_exiting = threading.Event()
        self._polling_thread = threading.Thread(target=self._poll, name="instep-lease", daemon=True)
        self._polling_thread.start()
        threading.Thread(target=self._exit_when_cut_off, name="instep-lease", daemon=True).start()
        atexit.register(self._stop_polling)

    def update_roster(self, edit: Callable[[Roster], object]) -> Roster:
        """Edit the roster, and return the result. If this process is no longer listed, end it instead."""
        try:
            roster = self._roster_store.update(lambda roster: edit(roster) if self.name in roster.states else None)
        except dist.DistError:
            exit_as_dropped("this rank has lost the job's store, and ends.")
        if self.name not in roster.states:
            exit_as_dropped()
        self.cached_roster, self._last_reply_at = roster, time.monotonic()
        return roster

    def read_roster(self) -> Roster:
        """Fetch the roster from the store. If this process is no longer listed, end it instead."""
        return self.update_roster(lambda roster: None)

    def confirm_if_stale(self) -> None:
        """Check that this process is still listed, if it has not heard from the store for half a lease.

        A lone rank has no header exchanges, at which it would learn that it was dropped while it was frozen.
        """
        if time.monotonic() - self._last_reply_at > self.settings.lease_s / 2:
            self.read_roster()

    def _poll(self) -> None:
        monitor = HeartbeatMonitor(self._roster_store, self.settings.lease_s)
        while not self._is_exiting.is_set():
            roster = self.read_roster()
            self.on_poll(roster)
            with contextlib.suppress(dist.DistError):  # the next read ends the process
                monitor.check_if_due(roster, self.name)
            interval_s = max(_MIN_POLL_INTERVAL_S, len(roster.states) / _POLLS_PER_SECOND)
            self._is_exiting.wait(min(interval_s, monitor.interval_s))

    def _stop_polling(self) -> None:
        # A thread that comes back from the store while the interpreter ends would abort the process.
        self._is_exiting.set()
        self._polling_thread.join()

    def _exit_when_cut_off(self) -> None:
        """End this process once the store has not replied for a whole lease.

        This needs its own thread, since a call of the store may block for 15 minutes when the network is down.
        """
        silent_intervals = 0
        while silent_intervals < _HEARTBEATS_PER_LEASE:
            last_reply_at = self._last_reply_at
            time.sleep(self.settings.lease_s / _HEARTBEATS_PER_LEASE)
            silent_intervals = silent_intervals + 1 if self._last_reply_at == last_reply_at else 0
        exit_as_dropped(f"this rank has not heard from the job's store for {self.settings.lease_s:g} s, and ends.")

"""The program that torchrun runs for each local rank. It forks the rank, and forks it again when it fails.

Torchrun must not see a rank fail, since it would stop all the others. The supervisor has imported torch, so a
replacement starts quickly. It never touches an accelerator, which no fork could then use.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import itertools
import json
import os
import secrets
import signal
import socket
import sys
import time
from collections.abc import Callable

import torch.distributed as dist

from instep._survive.lease import EXIT_DROPPED, EXIT_REFUSED, HeartbeatMonitor, log
from instep._survive.rank_main import run_rank
from instep._survive.restart_policy import RestartPolicy
from instep._survive.roster import SETTINGS_VARIABLE, HostSettings, Roster, RosterStore, slot_of
from instep._torch.optim import import_dynamo

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
_POLL_INTERVAL_S = 0.02
_ROSTER_INTERVAL_S = 1.0
_MAX_RESTART_DELAY_S = 1.0


class Supervisor:
    """Runs one rank at a time in its slot, and reports each one's end on the roster."""

    def __init__(self, settings: HostSettings) -> None:
        self._settings, self._roster_store = settings, RosterStore(settings)
        self._local_rank = int(os.environ["RANK"])  # of this host's torchrun. LOCAL_RANK may be 0 in all
        self._slot = f"{settings.host}/{self._local_rank:04}"
        self.restart_policy = RestartPolicy(settings.max_restarts)
        self._is_stopping = False
        # Torchrun and schedulers signal the rank too, and this process must outlive it.
        self._original_handlers = {number: signal.signal(number, self._on_stop_signal) for number in _STOP_SIGNALS}
        self._original_handlers[signal.SIGUSR1] = signal.signal(signal.SIGUSR1, signal.SIG_IGN)

    def _on_stop_signal(self, *_: object) -> None:
        self._is_stopping = True

    def fork_ranks(self) -> str | None:
        """Fork one rank after another. Return its name in each child, and None in the supervisor after the last."""
        for restarts in itertools.count(int(os.environ["TORCHELASTIC_RESTART_COUNT"])):
            if not self._job_needs_ranks(self._update_roster(self._claim_slot)):
                break
            name = f"{self._slot}/{secrets.token_hex(3)}"
            if (child := os.fork()) == 0:
                for number, handler in self._original_handlers.items():
                    signal.signal(number, handler)
                os.environ["TORCHELASTIC_RESTART_COUNT"] = str(restarts)
                return name
            if not self._handle_exit(name, self._wait_for_rank(child, name)):
                break
            self._let_survivors_regroup()
        self._update_roster(lambda roster: roster.remove_slot(self._slot))
        return None

    def _job_needs_ranks(self, roster: Roster | None) -> bool:
        if roster is None or self._is_stopping:
            return False
        return not roster.starts or roster.must_restart or bool(roster.members)

    def _claim_slot(self, roster: Roster) -> None:
        # Torchrun may have restarted this supervisor, whose former rank is then still listed.
        former = [name for name, state in roster.states.items() if slot_of(name) == self._slot and state != "finished"]
        roster.remove(former)
        roster.add_slot(self._slot)

    def _wait_for_rank(self, child: int, name: str) -> int:
        """Return the rank's exit status. Kill the rank if it is taken off the roster, or the job finishes."""
        listed_in_start, all_restart, next_read = None, False, 0.0

        def report_stop_signal(roster: Roster) -> None:
            if self._is_stopping:
                roster.mark_signalled(name)

        while not (ended := os.waitpid(child, os.WNOHANG))[0]:
            if time.monotonic() >= next_read and (roster := self._update_roster(report_stop_signal)) is not None:
                if roster.starts and name in roster.states:
                    listed_in_start = roster.starts
                if roster.is_finished or (listed_in_start is not None and name not in roster.states):
                    all_restart = roster.must_restart or roster.starts != listed_in_start
                    os.kill(child, signal.SIGKILL)
                next_read = time.monotonic() + _ROSTER_INTERVAL_S
            time.sleep(_POLL_INTERVAL_S)
        return EXIT_DROPPED if all_restart else os.waitstatus_to_exitcode(ended[1])

    def _handle_exit(self, name: str, status: int) -> bool:
        """Report the rank's end on the roster and in the log, and return whether to restart it."""
        # A script that has saved and left on a signal has not finished the job.
        if status == 0 and not self._is_stopping:
            self._update_roster(functools.partial(Roster.move, names=[name], state="finished"))
            return self._wait_for_other_ranks(name)

        roster = self._update_roster(lambda roster: roster.remove([name]))
        if not self._job_needs_ranks(roster) or status == EXIT_REFUSED:
            return False
        restarts, decision = self.restart_policy.decide(has_failed=status != EXIT_DROPPED)
        if status != EXIT_DROPPED or not restarts:
            how = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
            host = socket.gethostname()
            log.warning("instep: local rank %d of %s %s, and %s.", self._local_rank, host, how, decision)
        return restarts

    def _wait_for_other_ranks(self, name: str) -> bool:
        """Wait for the job's end. Return True if a rank fails in the script's last lines, so that all must restart."""
        monitor = HeartbeatMonitor(self._roster_store, self._settings.lease_s)  # no rank monitors the last member
        while self._job_needs_ranks(roster := self._read_roster()):
            assert roster is not None
            if roster.must_restart or name not in roster.states:
                restarts, _ = self.restart_policy.decide(has_failed=False)
                return restarts
            with contextlib.suppress(dist.DistError):
                monitor.check_if_due(roster)
            time.sleep(5 * _POLL_INTERVAL_S)
        return False

    def _let_survivors_regroup(self) -> None:
        """Delay the restart briefly, since a rank that starts takes cores and the store's time from the survivors."""
        deadline = time.monotonic() + _MAX_RESTART_DELAY_S
        while time.monotonic() < deadline:
            roster = self._read_roster()
            if roster is None or not (roster.needs_recovery and roster.members):
                return
            time.sleep(_POLL_INTERVAL_S)

    def _read_roster(self) -> Roster | None:
        return self._update_roster(lambda roster: None)

    def _update_roster(self, edit: Callable[[Roster], object]) -> Roster | None:
        """Edit the roster, and return the result. Wait out a network outage, and return None if the store is gone."""
        with contextlib.suppress(dist.DistError):
            return self._roster_store.update(edit)
        deadline = time.monotonic() + dist.default_pg_timeout.total_seconds()
        while time.monotonic() < deadline and not self._is_stopping:
            try:
                socket.create_connection((self._settings.store_host, self._settings.store_port), timeout=5).close()
                self._roster_store = RosterStore(self._settings)
                return self._roster_store.update(edit)
            except ConnectionRefusedError:
                break
            except (OSError, dist.DistError):
                time.sleep(1)
        return None


def main() -> None:
    settings = HostSettings(*json.loads(os.environ.pop(SETTINGS_VARIABLE)))
    import_dynamo()
    gc.freeze()  # or each rank's garbage collector would walk, and so copy, all of torch
    supervisor = Supervisor(settings)
    if (name := supervisor.fork_ranks()) is not None:
        run_rank(settings, name, supervisor.restart_policy, sys.argv[1:])


if __name__ == "__main__":
    main()

"""Torchrun's worker. It forks the rank, and forks it again when it fails, since torchrun would stop all the others.

It has imported torch, so a replacement starts warm. It never touches an accelerator, which no fork could then use.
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

from instep._survive.budget import Budget
from instep._survive.lease import DROPPED, REFUSED, Watch, log
from instep._survive.roster import SETTINGS, Board, Roster, Settings, place_of
from instep._survive.script import run_rank
from instep._torch.optim import import_dynamo

_STOPS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
_POLL_S, _LOOK_EVERY_S = 0.02, 1.0


class Supervisor:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._board = settings, Board(settings)
        self._local_rank = int(os.environ["RANK"])  # of this host's torchrun. LOCAL_RANK may be 0 in all
        self._place, self.budget = f"{settings.host}/{self._local_rank:04}", Budget(settings.max_restarts)
        self._is_stopping = False
        # Torchrun and schedulers signal the rank too, and this process must outlive it.
        self._handlers = {number: signal.signal(number, self._note_stop) for number in _STOPS}
        self._handlers[signal.SIGUSR1] = signal.signal(signal.SIGUSR1, signal.SIG_IGN)

    def _note_stop(self, *_: object) -> None:
        self._is_stopping = True

    def fork_ranks(self) -> str | None:
        """Give a rank's name, in that rank's process. In the supervisor, give None once it starts no more."""
        for restarts in itertools.count(int(os.environ["TORCHELASTIC_RESTART_COUNT"])):
            if not self._is_wanted(self._change(self._take_place)):
                break
            name = f"{self._place}/{secrets.token_hex(3)}"
            if (child := os.fork()) == 0:
                for number, handler in self._handlers.items():
                    signal.signal(number, handler)
                os.environ["TORCHELASTIC_RESTART_COUNT"] = str(restarts)
                return name
            if not self._starts_again(name, self._wait_for(child, name)):
                break
            self._let_survivors_regroup()
        self._change(lambda roster: roster.keep_place(self._place, False))
        return None

    def _is_wanted(self, roster: Roster | None) -> bool:
        if roster is None or self._is_stopping:
            return False
        return not roster.starts or roster.must_restart or bool(roster.having("member"))

    def _take_place(self, roster: Roster) -> None:
        """Torchrun may have restarted this very process, whose former rank is then still listed."""
        own = [name for name, state in roster.states.items() if place_of(name) == self._place and state != "ended"]
        roster.move(own, None)
        roster.keep_place(self._place, True)

    def _starts_again(self, name: str, status: int) -> bool:
        # A script that has saved and left on a signal has not finished the job.
        if status == 0 and not self._is_stopping:
            self._change(functools.partial(Roster.move, names=[name], state="ended"))
            return self._wait_for_the_others(name)

        if not self._is_wanted(self._change(lambda roster: roster.move([name], None))) or status == REFUSED:
            return False
        starts_again, plan = self.budget.spend(has_failed=status != DROPPED)
        if status != DROPPED or not starts_again:
            fate = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
            log.warning("instep: local rank %d of %s %s, and %s.", self._local_rank, socket.gethostname(), fate, plan)
        return starts_again

    def _wait_for_the_others(self, name: str) -> bool:
        """Say whether all restart, since one has failed in the script's last lines."""
        watch = Watch(self._board, self._settings.lease_s)  # the last member has no other to watch it
        while self._is_wanted(roster := self._change()):
            assert roster is not None
            if roster.must_restart or name not in roster.states:
                return self.budget.spend(has_failed=False)[0]
            with contextlib.suppress(dist.DistError):
                watch.look_if_due(roster, None)
            time.sleep(5 * _POLL_S)
        return False

    def _wait_for(self, child: int, name: str) -> int:
        """Give the rank's status. One that the others have dropped, or no longer need, is ended here."""
        listed_in, is_in_restart, next_look = None, False, 0.0

        def tell_of_a_stop(roster: Roster) -> None:
            if self._is_stopping:
                roster.add_signalled(name)

        while not (ended := os.waitpid(child, os.WNOHANG))[0]:
            if time.monotonic() >= next_look and (roster := self._change(tell_of_a_stop)) is not None:
                if roster.starts and name in roster.states:
                    listed_in = roster.starts
                if roster.is_finished or (listed_in is not None and name not in roster.states):
                    is_in_restart = roster.must_restart or roster.starts != listed_in
                    os.kill(child, signal.SIGKILL)
                next_look = time.monotonic() + _LOOK_EVERY_S
            time.sleep(_POLL_S)
        return DROPPED if is_in_restart else os.waitstatus_to_exitcode(ended[1])

    def _let_survivors_regroup(self) -> None:
        """A rank that starts would take cores and the store's time from them."""
        deadline = time.monotonic() + _LOOK_EVERY_S
        while time.monotonic() < deadline and (roster := self._change()) and roster.has_gap and roster.having("member"):
            time.sleep(_POLL_S)

    def _change(self, edit: Callable[[Roster], object] = lambda roster: None) -> Roster | None:
        """Read the roster, perhaps with an edit. Wait out a cut network, and give None if the store is gone."""
        with contextlib.suppress(dist.DistError):
            return self._board.change(edit)
        deadline = time.monotonic() + dist.default_pg_timeout.total_seconds()
        while time.monotonic() < deadline and not self._is_stopping:
            try:
                socket.create_connection((self._settings.store_host, self._settings.store_port), timeout=5).close()
                self._board = Board(self._settings)
                return self._board.change(edit)
            except ConnectionRefusedError:
                break
            except (OSError, dist.DistError):
                time.sleep(1)
        return None


def main() -> None:
    settings = Settings(*json.loads(os.environ.pop(SETTINGS)))
    import_dynamo()
    gc.freeze()  # or each rank's collector would walk, and so copy, all of torch
    supervisor = Supervisor(settings)
    if (name := supervisor.fork_ranks()) is not None:
        run_rank(settings, name, supervisor.budget, sys.argv[1:])


if __name__ == "__main__":
    main()

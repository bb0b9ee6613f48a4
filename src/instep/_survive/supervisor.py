"""Torchrun's worker. It forks the rank, and forks it again when it fails, since torchrun would stop all the others.

It has imported torch, so a replacement starts warm. It never touches an accelerator, which no fork could then use.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import json
import os
import secrets
import signal
import socket
import sys
import time
from collections.abc import Callable

import torch.distributed as dist

from instep._survive.lease import log
from instep._survive.roster import SETTINGS, Board, Roster, Settings
from instep._survive.script import REFUSED, run_rank
from instep._torch.optim import import_what_optimizers_need

_STOPS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
_POLL_S, _LOOK_EVERY_S = 0.02, 1.0


class Supervisor:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._board = settings, Board(settings)
        self._place = f"{settings.host}/{int(os.environ['LOCAL_RANK']):04}/"
        self._is_stopping = False
        # Torchrun and schedulers signal the rank too, and this process must outlive it.
        self._handlers = {number: signal.signal(number, self._note_stop) for number in _STOPS}
        self._handlers[signal.SIGUSR1] = signal.signal(signal.SIGUSR1, signal.SIG_IGN)

    def _note_stop(self, *_: object) -> None:
        self._is_stopping = True

    def fork_ranks(self) -> str | None:
        """Give a rank's name, in that rank's process. In the supervisor, give None once it starts no more."""
        for restarts in range(self._settings.max_restarts + 1):
            roster = self._change(self._drop_own)  # torchrun may have restarted this very process
            if roster is None or roster.is_finished or self._is_stopping:
                break
            name = self._place + secrets.token_hex(3)
            if (child := os.fork()) == 0:
                for number, handler in self._handlers.items():
                    signal.signal(number, handler)
                earlier = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
                os.environ["TORCHELASTIC_RESTART_COUNT"] = str(earlier + restarts)
                return name
            status = self._wait_for(child, name)
            # A script that has saved and left on a signal has not finished the job.
            if status == 0 and not self._is_stopping:
                self._change(functools.partial(Roster.move, names=[name], state="ended"))
                break
            roster = self._change(self._drop_own)
            if roster is None or roster.is_finished or self._is_stopping or status == REFUSED:
                break
            self._report(status, restarts)
            self._let_survivors_regroup()
        return None

    def _drop_own(self, roster: Roster) -> None:
        own = [name for name, state in roster.states.items() if name.startswith(self._place) and state != "ended"]
        roster.move(own, None)

    def _wait_for(self, child: int, name: str) -> int:
        """Give the rank's status. One that the others have dropped, or no longer need, is ended here."""
        was_listed, next_look = False, 0.0
        while not (ended := os.waitpid(child, os.WNOHANG))[0]:
            time.sleep(_POLL_S)
            if time.monotonic() >= next_look and (roster := self._change()) is not None:
                if roster.is_finished or (was_listed and name not in roster.states):
                    os.kill(child, signal.SIGKILL)
                was_listed, next_look = name in roster.states, time.monotonic() + _LOOK_EVERY_S
        return os.waitstatus_to_exitcode(ended[1])

    def _let_survivors_regroup(self) -> None:
        """A rank that starts would take cores and the store's time from them."""
        deadline = time.monotonic() + _LOOK_EVERY_S
        while time.monotonic() < deadline and (roster := self._change()) and roster.has_gap and roster.having("member"):
            time.sleep(_POLL_S)

    def _report(self, status: int, restarts: int) -> None:
        fate = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
        most, who = self._settings.max_restarts, f"local rank {os.environ['LOCAL_RANK']} of {socket.gethostname()}"
        plan = f"starts again ({restarts + 1} of {most})" if restarts < most else "has no restart left"
        log.warning("instep: %s %s, and %s.", who, fate, plan)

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
    import_what_optimizers_need()
    gc.freeze()  # or each rank's collector would walk, and so copy, all of torch
    if (name := Supervisor(settings).fork_ranks()) is not None:
        run_rank(settings, name, sys.argv[1:])


if __name__ == "__main__":
    main()

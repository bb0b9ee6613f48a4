"""Lets `instep run` restart, as a single process, a script that turns out to spawn its own ranks."""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Callable

import psutil

from instep._cli.ranks import kill_together

_COMMAND, _SIGNAL = "INSTEP_RUN", signal.SIGURG  # the variable has its process id. Nothing else sends that signal


def signal_if_ranks_are_spawned() -> None:
    """Signal the command if this interpreter spawns ranks. Call this in each of the script's interpreters."""
    from instep._checker.probe.script import spawning  # here, so that the command does not import the probe

    if command := os.environ.get(_COMMAND):
        spawning.install(lambda: os.kill(int(command), _SIGNAL), _COMMAND)


def restart_on_signal(start_again: Callable[[], object]) -> None:
    """In the command: on that signal, kill all its children and call `start_again`."""

    def end_the_ranks(*_: object) -> None:
        signal.signal(_SIGNAL, signal.SIG_IGN)
        started = psutil.Process().children(recursive=True)
        kill_together(started)
        psutil.wait_procs(started, timeout=1)
        sys.stderr.flush()
        start_again()

    os.environ[_COMMAND] = str(os.getpid())
    signal.signal(_SIGNAL, end_the_ranks)

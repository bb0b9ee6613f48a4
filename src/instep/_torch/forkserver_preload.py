"""Keeps multiprocessing's fork server, and the DataLoader workers that it starts, alive through a stop signal.

Only that server imports this module. If the server ended, its workers would end too.
"""

from __future__ import annotations

import os
import signal

from instep._torch.loaders import call_after_worker_signal_setup
from instep._utils.stop_signals import WorkerSignalGuard

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)  # the server ignores Ctrl-C by itself
_guard, _server_pid = WorkerSignalGuard(rank=os.getppid()), os.getpid()


def _in_child() -> None:
    if os.getppid() == _server_pid:
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        call_after_worker_signal_setup(_guard.install_in_worker)


for _number in _STOP_SIGNALS:
    signal.signal(_number, signal.SIG_IGN)  # the server ends by itself, once the rank and its workers have
os.register_at_fork(after_in_child=_in_child)

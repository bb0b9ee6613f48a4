"""Runs in multiprocessing's fork server, which imports it. If that server ends, so do the workers that it started."""

from __future__ import annotations

import os
import signal

from instep._torch.loaders import after_worker_signals
from instep._utils.stop_signals import Shield

_ENDING = (signal.SIGTERM, signal.SIGUSR1)  # the server ignores Ctrl-C by itself
_shield, _server = Shield(rank=os.getppid()), os.getpid()


def _in_child() -> None:
    if os.getppid() == _server:
        for number in _ENDING:
            signal.signal(number, signal.SIG_DFL)
        after_worker_signals(_shield.raise_in_worker)


for _number in _ENDING:
    signal.signal(_number, signal.SIG_IGN)  # it ends by itself, once the rank and its workers have
os.register_at_fork(after_in_child=_in_child)

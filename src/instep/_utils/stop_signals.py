"""Turns SIGTERM, SIGUSR1 and a first Ctrl-C into a request to stop, so that a job can save before it leaves."""

from __future__ import annotations

import contextlib
import multiprocessing
import multiprocessing.util
import os
import signal
import tempfile
import threading
from pathlib import Path
from types import FrameType
from typing import Any

from instep._utils.errors import InstepError
from instep._utils.orphans import exit_with_parent

_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)


class WorkerSignalGuard:
    """Makes a rank's DataLoader workers ignore stop signals for as long as the rank itself listens for them.

    Terminals, torchrun and schedulers signal the workers along with their rank, which still needs them until it stops.
    The guard is active while a flag file exists, which forked and spawned workers alike can see.
    """

    def __init__(self, rank: int) -> None:
        """`rank` is the process id of the rank."""
        self._rank_pid, self._flag_file = rank, Path(tempfile.gettempdir(), f"instep-shield-{os.getuid()}-{rank}")

    def set_active(self, is_active: bool) -> None:
        if is_active:
            self._flag_file.touch()
        else:
            self._flag_file.unlink(missing_ok=True)

    def install_in_worker(self) -> None:
        """Set the signal handlers of this process, which is a worker, and have it end when its rank does."""
        exit_with_parent(self._rank_pid)
        for number in _SIGNALS:
            signal.signal(number, self._on_signal)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if not self._flag_file.exists():
            os._exit(0)  # as torch's own handler does when the rank ends its workers


class StopListener:
    """Listens for stop signals in a rank, and records them in `is_requested`."""

    def __init__(self) -> None:
        self.is_requested = False
        self.is_known_to_all = False  # `job.stop_requested()` has returned true
        self.worker_guard = WorkerSignalGuard(rank=os.getpid())
        self._previous_handlers: dict[int, Any] = {}

    def listen(self) -> None:
        """Install the signal handlers, unless they are installed already."""
        if self._previous_handlers:
            return
        if threading.current_thread() is not threading.main_thread():
            raise InstepError("only the main thread can listen for signals.\nCall job.stop_requested() there first.")
        self._previous_handlers = {number: signal.getsignal(number) for number in _SIGNALS}
        for number in _SIGNALS:
            signal.signal(number, self._on_signal)
        self.worker_guard.set_active(True)
        # At exit, multiprocessing runs this, sends its children SIGTERM, and waits for them.
        multiprocessing.util.Finalize(None, self.worker_guard.set_active, [False], exitpriority=0)

    def stop_listening(self) -> None:
        """Restore the previous handlers, except where the script has set another since."""
        for number, handler in self._previous_handlers.items():
            if signal.getsignal(number) == self._on_signal:
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
        self._previous_handlers = {}

    def reset(self) -> None:
        self.stop_listening()
        self.worker_guard.set_active(False)
        self.is_requested = self.is_known_to_all = False

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        previous = self._previous_handlers[number]
        is_first, self.is_requested = not self.is_requested, True
        if callable(previous) and previous is not signal.default_int_handler:
            previous(number, frame)
        elif number == signal.SIGINT and not is_first:
            raise KeyboardInterrupt
        elif number == signal.SIGINT:
            with contextlib.suppress(OSError):  # Ctrl-C may have ended the `tee` that reads this
                os.write(2, b"instep: asked the job to stop. Ctrl-C again ends it at once.\n")

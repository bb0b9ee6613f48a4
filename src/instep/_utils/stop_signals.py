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
from instep._utils.orphans import end_after

_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)


class Shield:
    """Keeps a loader's workers alive. Terminals, torchrun and schedulers signal them along with their rank."""

    def __init__(self, rank: int) -> None:
        """`rank` is the id of its process. The shield is up while a file exists, which any kind of worker can see."""
        self._rank, self._mark = rank, Path(tempfile.gettempdir(), f"instep-shield-{os.getuid()}-{rank}")

    def set(self, is_up: bool) -> None:
        if is_up:
            self._mark.touch()
        else:
            self._mark.unlink(missing_ok=True)

    def raise_in_worker(self) -> None:
        end_after(self._rank)
        for number in _SIGNALS:
            signal.signal(number, self._on_signal)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if not self._mark.exists():
            os._exit(0)  # as torch's own handler does when the rank ends its workers


class Stopping:
    def __init__(self) -> None:
        self.is_requested = False
        self.shield = Shield(rank=os.getpid())
        self._former: dict[int, Any] = {}

    def listen(self) -> None:
        if self._former:
            return
        if threading.current_thread() is not threading.main_thread():
            raise InstepError("only the main thread can listen for signals.\nCall job.stop_requested() there first.")
        self._former = {number: signal.getsignal(number) for number in _SIGNALS}
        for number in _SIGNALS:
            signal.signal(number, self._on_signal)
        self.shield.set(True)
        # At exit, multiprocessing runs this, sends its children SIGTERM, and waits for them.
        multiprocessing.util.Finalize(None, self.shield.set, [False], exitpriority=0)

    def stop_listening(self) -> None:
        for number, handler in self._former.items():
            if signal.getsignal(number) == self._on_signal:
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
        self._former = {}

    def start_afresh(self) -> None:
        self.stop_listening()
        self.shield.set(False)
        self.is_requested = False

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        former, is_first, self.is_requested = self._former[number], not self.is_requested, True
        if callable(former) and former is not signal.default_int_handler:
            former(number, frame)
        elif number == signal.SIGINT and not is_first:
            raise KeyboardInterrupt
        elif number == signal.SIGINT:
            with contextlib.suppress(OSError):  # Ctrl-C may have ended the `tee` that reads this
                os.write(2, b"instep: asked the job to stop. Ctrl-C again ends it at once.\n")

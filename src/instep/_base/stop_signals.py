"""Turns SIGTERM and a first Ctrl-C into a request to stop, so that a job can save before it leaves."""

from __future__ import annotations

import contextlib
import multiprocessing
import multiprocessing.util
import os
import signal
import threading
from types import FrameType
from typing import Any

from instep._base.errors import InstepError

_SIGNALS = (signal.SIGTERM, signal.SIGINT)


class Shield:
    """Keeps a loader's workers alive. Terminals, torchrun and schedulers signal them along with their rank."""

    def __init__(self) -> None:
        self._is_up = multiprocessing.RawValue("b", False)  # shared with workers that have started already

    def set(self, is_up: bool) -> None:
        self._is_up.value = is_up

    def raise_in_worker(self) -> None:
        for number in _SIGNALS:
            signal.signal(number, self._on_signal)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if not self._is_up.value:
            os._exit(0)  # as torch's own handler does when the rank ends its workers


class Stopping:
    def __init__(self) -> None:
        self.is_requested = False
        self.shield = Shield()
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

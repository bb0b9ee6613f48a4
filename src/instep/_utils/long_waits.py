"""Breaks the silence of a wait for other ranks or hosts at the start of a job."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator

LOG_START_AFTER_S = 15.0


@contextlib.contextmanager
def logged_if_long(describe: Callable[[], str]) -> Iterator[None]:
    """`describe` says whom this waits for, and where. It gives nothing if the wait has ended."""

    def log() -> None:
        if text := describe():
            logging.getLogger("instep").warning("instep: waiting for %s", text)

    timer = threading.Timer(LOG_START_AFTER_S, log)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()

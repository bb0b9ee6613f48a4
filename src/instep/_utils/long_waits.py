"""Logs a warning when the start of a job waits long for other ranks or hosts."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator

LOG_START_AFTER_S = 15.0


@contextlib.contextmanager
def logged_if_long(describe: Callable[[], str]) -> Iterator[None]:
    """Log once if the block takes longer than `LOG_START_AFTER_S`.

    `describe` returns what the block is waiting for, or "" if there is nothing to report.
    """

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

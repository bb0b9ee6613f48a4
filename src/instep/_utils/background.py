"""Runs a call on another thread, so that the caller can time out or take Ctrl-C while the call blocks."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

Result = TypeVar("Result")


def in_background(call: Callable[[], Result]) -> Future[Result]:
    """Start the call on a daemon thread. An executor's thread would keep the process from exiting."""
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="instep-background", daemon=True).start()
    return future


def finishes_within(future: Future[Any], seconds: float) -> bool:
    return bool(wait([future], seconds).done)

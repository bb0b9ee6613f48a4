"""Ends a worker or a rank whose parent was killed, and so could not end it."""

from __future__ import annotations

import contextlib
import os
import threading
import time

import psutil


def exit_with_parent(parent: int) -> None:
    """Start a thread that ends this process within a second after the process with the id `parent` has ended."""

    def watch() -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            process = psutil.Process(parent)
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(1)
        os._exit(1)

    threading.Thread(target=watch, name="instep-parent", daemon=True).start()

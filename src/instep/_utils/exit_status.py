"""Changes the status with which the process ends, which Python lets no exit handler do."""

from __future__ import annotations

import ctypes


def override_exit_status(status: int) -> None:
    """Make the process end with this status, whenever it exits."""
    # C's `exit` will call `_exit(status)`, after Python has run its own handlers and closed its files.
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(status), None)

"""Finds the user's own code on the call stack, so that errors and warnings can name the user's line."""

from __future__ import annotations

import functools
import importlib.util
import os
import sys
import sysconfig
import threading
from collections.abc import Iterator
from types import FrameType

_PACKAGES = filter(None, map(importlib.util.find_spec, ("instep", "torch")))
_INTERNAL_FOLDERS = tuple(os.path.dirname(str(package.origin)) + os.sep for package in _PACKAGES)
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_USER, _LIBRARY, _INTERNAL = range(3)


@functools.cache
def _distance_from_user(filename: str) -> int:
    """Classify a file as the user's, another library's, or internal (instep, torch and the standard library)."""
    if filename.startswith(_INTERNAL_FOLDERS) or filename.startswith("<frozen"):
        return _INTERNAL
    if "site-packages" in filename or "dist-packages" in filename:
        return _LIBRARY
    return _INTERNAL if filename.startswith(_STANDARD_LIBRARY) else _USER


def is_user_file(filename: str) -> bool:
    return _distance_from_user(filename) == _USER


def is_user_frame(frame: FrameType) -> bool:
    return is_user_file(frame.f_code.co_filename)


def frames_outward(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield a frame, and then each of its callers."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def user_frame(start: FrameType | None = None) -> FrameType:
    """Return the innermost frame of the user's code; failing that, of a library other than torch and instep."""
    frame: FrameType | None = start or sys._getframe(1)
    nearest, least = sys._getframe(), _INTERNAL + 1
    while frame is not None and least != _USER:
        if (distance := _distance_from_user(frame.f_code.co_filename)) < least:
            nearest, least = frame, distance
        frame = frame.f_back
    return nearest


def _line(frame: FrameType) -> str:
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


def user_line() -> str:
    """Return the user's line that led to this call, such as `train.py:88`."""
    # On an accelerator, backward runs in threads that hold none of the user's frames.
    frame = user_frame()
    return _line(
        user_frame(main_thread_frame()) if _distance_from_user(frame.f_code.co_filename) == _INTERNAL else frame
    )


def main_thread_frame() -> FrameType | None:
    return sys._current_frames().get(threading.main_thread().ident or 0)


def describe_stack(start: FrameType | None, most: int = 4) -> str:
    """Describe the innermost call, and the user's calls that led to it."""
    frames = list(frames_outward(start))
    own = [frame for frame in frames[1:] if is_user_frame(frame)]
    shown = (frames[:1] + (own or frames[1:]))[:most]
    return " < ".join(f"{frame.f_code.co_name} ({_line(frame)})" for frame in shown)

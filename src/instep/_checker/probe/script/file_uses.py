"""Records which files the script reads and writes, and where it waits for something other than a collective."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from typing import Any

import torch
import torch.distributed as dist

from instep._checker.probe.recorder import here, recorder
from instep._utils.monkey_patching import AfterImport, monkey_patch
from instep._utils.user_code import frames_outward, is_user_frame, user_frame

_MOST_USES = 200  # of one line, which may be a dataset's
_uses: dict[object, int] = {}


def _record_use(use: str, path: object = "") -> None:
    if threading.current_thread() is not threading.main_thread() or torch.utils.data.get_worker_info() is not None:
        return
    if isinstance(path, str | os.PathLike) and dist.is_initialized() and not str(path).startswith(("/dev/", "/proc/")):
        _uses[line, use] = count = _uses.get((line := here(), use), 0) + 1
        if count <= _MOST_USES:
            path = path and os.path.realpath(path)
            recorder.write("file", use=use, path=path, line=line, exists=os.path.exists(path))


def _is_the_scripts_own() -> bool:
    """Say whether the script itself uses the file, perhaps through a thin library such as numpy.

    Other libraries see to their own caches and logs, and so does an import.
    """
    for frame in frames_outward(sys._getframe(2)):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if is_user_frame(frame) or package not in (
            "pathlib",
            "shutil",
            "gzip",
            "zipfile",
            "numpy",
            "pandas",
            "logging",
        ):
            return is_user_frame(frame)
    return False


def _audit_hook(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and isinstance(flags := arguments[2], int) and _is_the_scripts_own():
        if not flags & (os.O_WRONLY | os.O_RDWR):
            _record_use("read", arguments[0])
        elif flags & os.O_TRUNC:
            _record_use(
                "write" if sys._getframe(1).f_globals.get("__name__", "").startswith("numpy") else "open", arguments[0]
            )
    elif event == "os.rename" and _is_the_scripts_own():
        _record_use("rename", arguments[1])
    elif event in ("fcntl.flock", "fcntl.lockf"):
        _record_use("lock")


def _watch(module: Any, name: str, use: str, position: int, keyword: str) -> None:
    """Record each call of a function as a `use` of the path that it takes at `position`, or by `keyword`."""

    @monkey_patch(module, name)
    def call(original: Any, *args: Any, **kwargs: Any) -> Any:
        path = args[position] if len(args) > position else kwargs.get(keyword)
        if is_user_frame(user_frame()):
            with contextlib.suppress(OSError, ValueError):  # the call itself will say what is wrong
                _record_use(use, getattr(path, "name", None) if hasattr(path, "seek") else path)
        return original(*args, **kwargs)


def install(after_import: AfterImport) -> None:
    def watch_safetensors(module: Any) -> None:
        _watch(module, "save_file", "write", 1, "filename")
        _watch(module, "load_file", "read", 0, "filename")

    sys.addaudithook(_audit_hook)
    _watch(torch, "save", "write", 1, "f")
    _watch(torch, "load", "read", 0, "f")
    after_import("safetensors.torch", watch_safetensors)

    @monkey_patch(time, "sleep")
    def sleep(original: Any, seconds: float) -> None:
        if is_user_frame(sys._getframe(2)):
            _record_use("sleep")
        original(seconds)

"""Refuses the script's writes to a folder that autofs mounts during the check, since that folder has no overlay."""

from __future__ import annotations

import errno
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from instep._checker.sandbox import kernel
from instep._utils.monkey_patching import AfterImport, monkey_patch

_CHANGED_PATHS = {"os.rename": (0, 1), "os.remove": (0,), "os.rmdir": (0,), "os.mkdir": (0,), "os.truncate": (0,)}
_CHANGED_PATHS |= {"shutil.rmtree": (0,), "os.symlink": (1,), "os.link": (1,)}


def install(after_import: AfterImport, journals: str) -> None:
    if not (on_demand := {path for path, kind in kernel.mounts().items() if kind == "autofs"}):
        return

    def refuse_if_real(name: object) -> None:
        if not isinstance(name, str | bytes | os.PathLike):
            return
        path = Path(os.path.realpath(os.fsdecode(name)))  # which also has it mounted
        if on_demand.isdisjoint(path.parents) or Path(journals).resolve() in path.parents:
            return
        mounts = kernel.mounts()
        if mounts[folder := next(each for each in path.parents if each in mounts)] != "overlay":
            fix = f"instep check has no private copy of {folder}. Name that folder in an environment variable"
            raise OSError(errno.EROFS, fix, str(path))

    def audit_hook(event: str, arguments: tuple[Any, ...]) -> None:
        opens_to_write = event == "open" and isinstance(arguments[2], int) and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        for position in (0,) if opens_to_write else _CHANGED_PATHS.get(event, ()):
            refuse_if_real(arguments[position])

    def guard(module: Any, function: str, keyword: str) -> None:
        """Guard a function that opens its file in C++ or Rust, where no audit hook sees it."""

        @monkey_patch(module, function)
        def _(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            refuse_if_real(args[1] if len(args) > 1 else kwargs.get(keyword))
            return original(*args, **kwargs)

    sys.addaudithook(audit_hook)
    guard(torch, "save", "f")
    after_import("safetensors.torch", lambda module: guard(module, "save_file", "filename"))

"""Notices a script that reads its local rank, and so may act differently on two hosts. Nothing here imports torch."""

from __future__ import annotations

import contextlib
import json
import os
import sys
from typing import Any

from instep._checker import journal
from instep._utils.monkey_patching import monkey_patch

_PER_HOST = ("LOCAL_RANK", "LOCAL_WORLD_SIZE")


def post_notice() -> None:
    if settings := os.environ.get(journal.SETTINGS):
        with contextlib.suppress(OSError):  # a helper process may outlive the check
            journal.post(json.loads(settings)["folder"], journal.READS_LOCAL_RANK)


def _is_asked_for() -> bool:
    """Say whether the script or a framework asks for the variable, and not torch, or a copy of the environment."""
    frame = sys._getframe(3)  # beyond this function, `read` and its wrapper
    while frame.f_back and frame.f_code in (os.getenv.__code__, type(os.environ).get.__code__):
        frame = frame.f_back
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return package not in {"torch", "instep", *sys.stdlib_module_names} or frame.f_code.co_name == "get_node_local_rank"


def install() -> None:
    @monkey_patch(type(os.environ), "__getitem__")
    def read(original: Any, environment: object, name: object) -> Any:
        value = original(environment, name)
        if isinstance(name, str) and name in _PER_HOST and _is_asked_for():
            post_notice()
        return value

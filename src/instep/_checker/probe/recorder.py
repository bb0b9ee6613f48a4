"""Writes this process's journal, and finds the line of the script that is running."""

from __future__ import annotations

import atexit
import contextlib
import functools
import gc
import json
import multiprocessing.process
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any, NoReturn

import psutil
import torch
import torch.distributed as dist

from instep._checker import journal
from instep._checker.journal import Branch, Line, Symptom
from instep._torch.introspection import without_overrides
from instep._utils.monkey_patching import monkey_patch
from instep._utils.user_code import frames_outward, is_user_frame, main_thread_frame, user_frame

_HEARTBEAT_S = 0.25
_MOST_BRANCHES = 2000  # between two entries
_MISTAKES = (ArithmeticError, AttributeError, LookupError, NameError, TypeError)  # which no file system brings about


def here(start: FrameType | None = None) -> Line:
    """Return the file and line of the innermost frame of the user's code."""
    frame = user_frame(start or sys._getframe(1))
    return os.path.abspath(frame.f_code.co_filename), frame.f_lineno


def users_frames() -> list[FrameType]:
    """Return the running frames of the user's code, innermost first."""
    return [frame for frame in frames_outward(sys._getframe()) if is_user_frame(frame)]


def users_stack() -> list[Line]:
    return [(os.path.abspath(frame.f_code.co_filename), frame.f_lineno) for frame in users_frames()]


class Recorder:
    """Writes this process's entries, including a heartbeat and how the process ends."""

    seeded_at: Line | None = None

    def __init__(self) -> None:
        self._writer: journal.JournalWriter | None = None
        self._rank = int(os.environ.get("RANK", 0))
        self._reported: set[Symptom] = set()
        self._branches_taken: list[tuple[Branch, int]] = []

    @functools.cached_property
    def settings(self) -> journal.ProbeSettings:
        settings: journal.ProbeSettings = json.loads(os.environ[journal.SETTINGS])
        return settings

    def install(self) -> None:
        self.settings  # noqa: B018 - read it before the script can change its environment
        os.register_at_fork(after_in_child=self.__init__)  # type: ignore[misc]
        atexit.register(lambda: self._end(hasattr(sys, "last_value")))
        atexit.register(self._post_own_mistake)

        @monkey_patch(multiprocessing.process.BaseProcess, "_bootstrap")
        def run_process(original: Any, *args: Any, **kwargs: Any) -> Any:
            status = original(*args, **kwargs)
            self._end(status != 0)
            return status

    def write(self, kind: str, **fields: Any) -> None:
        if dist.is_initialized():
            self._rank = dist.get_rank()
        if self._writer is None:
            self._writer = journal.JournalWriter(self.settings["folder"])
            threading.Thread(target=self._heartbeat, name="instep-check", daemon=True).start()
        taken, self._branches_taken = self._branches_taken, []
        self._writer.write({"kind": kind, "rank": self._rank, "branches": taken, **fields})

    def add_branch_taken(self, branch: Branch, next_line: int) -> None:
        """Keep the way that a branch went, to be written with the next entry."""
        if len(self._branches_taken) < _MOST_BRANCHES or branch.kind == "stop":
            self._branches_taken.append((branch, next_line))

    def report(self, cause: str, line: Line, parameters: list[str], detail: str = "") -> None:
        """Write, once, a finding that needs no comparison with another rank."""
        if (symptom := Symptom(cause, line, tuple(parameters), detail)) not in self._reported:
            self._reported.add(symptom)
            self.write("finding", symptom=symptom)

    @contextlib.contextmanager
    def probing(self) -> Iterator[None]:
        """Run the probe's own work without gradients. An error in it spoils the check, and not the script."""
        was_collecting = gc.isenabled()
        gc.disable()  # its many short-lived tuples would set off full collections
        try:
            with torch.no_grad(), without_overrides():
                yield
        except Exception:
            self.write("error", text=traceback.format_exc())
        finally:
            if was_collecting:
                gc.enable()

    def park(self) -> NoReturn:
        """Stop the script here, and wait for the command to end this process."""
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        self.write("parked")
        while True:
            time.sleep(1)

    def _post_own_mistake(self) -> None:
        if isinstance(error := getattr(sys, "last_value", None), _MISTAKES) and error.__context__ is None:
            journal.post(self.settings["folder"], journal.OWN_MISTAKE)

    def _end(self, failed: bool) -> None:
        if self._writer is not None:
            self.write("ended", failed=failed)
            self._writer = None
            time.sleep(0.1)  # a Gloo thread that is still at work when Python ends aborts the process

    def _heartbeat(self) -> None:
        """Keep writing where the main thread is, in case it hangs there. Exit if the command has died."""
        last, writer = None, self._writer
        while writer is not None and writer is self._writer:
            if not psutil.pid_exists(self.settings["supervisor"]):
                os._exit(1)
            if (
                (frame := main_thread_frame()) is not None
                and is_user_frame(user_frame(frame))
                and (line := here(frame)) != last
            ):
                writer.write({"kind": "at", "rank": self._rank, "line": (last := line)})
            del frame
            time.sleep(_HEARTBEAT_S)


recorder = Recorder()

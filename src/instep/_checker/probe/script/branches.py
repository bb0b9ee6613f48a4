"""Records which way the script goes at each `if`, `for` and `while` of the functions that drive its training."""

from __future__ import annotations

import ast
import functools
import os
import sys
import threading
from types import FrameType
from typing import Any

from instep._checker.journal import Branch
from instep._checker.probe.recorder import recorder, users_frames
from instep._checker.probe.script import early_stopping, syntax


@functools.cache
def _branches_in(filename: str) -> dict[int, Branch]:
    """Return a file's branches, by each line of their conditions."""
    found = {}
    for node in syntax.statements_in(filename):
        if isinstance(node, ast.If | ast.While | ast.For):
            head = node.iter if isinstance(node, ast.For) else node.test
            branch = _describe(node, filename)
            found.update(dict.fromkeys(range(node.lineno, (head.end_lineno or 0) + 1), branch))
    return found


def _describe(node: ast.If | ast.While | ast.For, filename: str) -> Branch:
    line, own = (os.path.abspath(filename), node.lineno), syntax.lines_of(node)
    if not isinstance(node, ast.If):
        return Branch(line, "loop", own)
    jump = syntax.jump_in(node)
    outer = syntax.statements_around((filename, node.lineno))
    loops = [syntax.lines_of(each) for each in outer if isinstance(each, ast.For | ast.While)]
    if jump == "skip" and loops:
        return Branch(line, "skip", range(node.lineno, loops[-1].stop))
    if jump == "stop" and loops:
        return Branch(line, "stop", loops[-1])
    # Outside a loop, a `return` leaves out the rest of its function, such as one that makes a step.
    return Branch(line, "skip", range(node.lineno, syntax.end_of_function(line))) if jump else Branch(line, "if", own)


class _BranchTracer:
    """The trace function of one frame."""

    def __init__(self, frame: FrameType) -> None:
        self._branches = _branches_in(frame.f_code.co_filename)
        self._open: Branch | None = None  # whose head is running

    def __call__(self, frame: FrameType, event: str, _: object) -> Any:
        if event in ("line", "return"):
            number = frame.f_lineno if event == "line" else 0
            branch = self._branches.get(number)
            if self._open is not None and branch is not self._open:
                recorder.add_branch_taken(self._open, number)
            if branch is not None and branch is not self._open:
                early_stopping.record_tested_values(frame)
            self._open = branch
        return self


def trace_the_scripts_frames() -> None:
    """Trace the script's frames that are on the stack now. A debugger or a coverage tool keeps its place."""
    if threading.current_thread() is not threading.main_thread() or sys.gettrace() not in (None, getattr):
        return
    # Called for each new frame as `getattr(frame, "call", None)`, this traces none, and torch.compile cannot see it.
    sys.settrace(getattr)
    for frame in users_frames():
        if frame.f_trace is None:
            frame.f_trace = _BranchTracer(frame)

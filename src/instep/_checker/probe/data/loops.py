"""Reads, from the script's source, how the loop that now draws a batch comes to its end."""

from __future__ import annotations

import ast
import contextlib
import re
from collections.abc import Iterator

from instep._checker.probe.recorder import users_frames
from instep._checker.probe.script import syntax

_A_COUNT = re.compile(r"step|iter|\bit?\b|idx|index|batches|count|token|seen|update", re.I)


def is_drawn_by_a_for() -> bool:
    return _drawing_loop() is not None


def _drawing_loop() -> ast.For | None:
    for frame in users_frames()[:1]:
        for node in syntax.statements_around(syntax.line_of(frame)):
            if isinstance(node, ast.For) and frame.f_lineno <= (node.iter.end_lineno or 0):
                return node
    return None


def _exits(loop: ast.stmt) -> Iterator[ast.Compare]:
    """Give the comparisons on which the script leaves this loop."""
    for node in ast.walk(loop):
        if isinstance(node, ast.If) and syntax.jump_in(node) == "stop":
            yield from (part for part in ast.walk(node.test) if isinstance(part, ast.Compare))


def _is_sliced(loop: ast.For) -> bool:
    return bool(re.search(r"\b(islice|range|takewhile|cycle)\(", ast.unparse(loop.iter)))


def may_stop_between(first: int, last: int) -> bool:
    """Say whether the script may itself end the loop after so many batches, as it does to even out the ranks."""
    loop, frame = _drawing_loop(), users_frames()[0]
    assert loop is not None
    if _is_sliced(loop):
        return True
    for side in (side for test in _exits(loop) for side in (test.left, *test.comparators)):
        if any(isinstance(node, ast.Call) for node in ast.walk(side)):  # running it could change something
            if re.search(r"len\(|min\(", text := ast.unparse(side)) or _A_COUNT.search(text):
                return True
            continue
        with contextlib.suppress(Exception):
            if first - 1 <= eval(ast.unparse(side), frame.f_globals, frame.f_locals) <= last:
                return True
    return False


def may_be_bounded_by_steps() -> bool:
    """Say whether training may end at a count of steps. Then the ranks need not be in one epoch at one time."""
    loop = _drawing_loop()
    if loop is None or _is_sliced(loop) or any(isinstance(node, ast.Yield) for node in ast.walk(loop)):
        return True
    around = [node for frame in users_frames() for node in syntax.statements_around(syntax.line_of(frame))]
    if any(isinstance(node, ast.While) for node in around):
        return True
    tests = (test for node in around if isinstance(node, ast.For) for test in _exits(node))
    return any(_A_COUNT.search(ast.unparse(test)) for test in tests)

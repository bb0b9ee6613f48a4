"""Tells how the script's loop over a DataLoader may end, other than by running out of batches."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from instep._checker.probe.recorder import users_frames
from instep._checker.probe.script import script_numbers, syntax

_SLICERS = {"islice", "range", "takewhile", "cycle"}


def drawing_loop() -> ast.For | None:
    """Return the script's `for` loop that is now drawing a batch. There is none if `next` or a framework draws it."""
    frames = users_frames()
    return syntax.advancing_loop(frames[0]) if frames else None


def exit_tests(loop: ast.For) -> Iterator[ast.Compare]:
    """Yield the comparisons on which the script leaves this loop."""
    for node in ast.walk(loop):
        if isinstance(node, ast.If) and syntax.jump_in(node) == "stop":
            yield from (each for each in ast.walk(node.test) if isinstance(each, ast.Compare))


def is_sliced(loop: ast.For) -> bool:
    return bool(syntax.callees_in(loop.iter) & _SLICERS)


def is_in_a_loop_over_epochs() -> bool:
    """Say whether only `for` loops drive the draw. A `while`, a slice or a generator may end at any step."""
    loop = drawing_loop()
    if loop is None or is_sliced(loop) or any(isinstance(node, ast.Yield) for node in ast.walk(loop)):
        return False
    return not any(isinstance(each, ast.While) for frame in users_frames() for each in syntax.loops_around(frame))


def tested_numbers() -> list[float]:
    """Return the numbers that are now in the variables on which the script leaves the drawing loop."""
    if (loop := drawing_loop()) is None:
        return []
    frame = users_frames()[0]
    variables = frame.f_globals | frame.f_locals
    names = sorted({name for test in exit_tests(loop) for name in syntax.names_in(test)})
    return [number for name in names for number in script_numbers.numbers_under(variables.get(name))]


def has_a_counter(earlier: list[float], later: list[float]) -> bool:
    """Say whether a whole number has grown between two results of `tested_numbers`."""
    return any(new > old and new % 1 == old % 1 == 0 for old, new in zip(earlier, later, strict=False))

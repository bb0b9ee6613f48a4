"""Parses the structure of the script's statements: which lines form a loop or a branch, and how those are left.

This is the checker's one exception to observing. It serves the questions about code that has not run, such as whether
a `break` that no rank has reached yet would end training. Nothing is evaluated, and no variable's name has a meaning.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import linecache
import sys
from types import FrameType

from instep._checker.journal import Line

_EXITS = {"exit", "_exit"}
# Calls by which a script gives up, or starts its ranks.
_GUARDED_CALLS = {*_EXITS, "quit", "error", "device_count", "spawn", "init_process_group"}


@functools.cache
def statements_in(filename: str) -> list[ast.stmt]:
    """Return all statements of a file, the outer ones before those within them."""
    with contextlib.suppress(SyntaxError, ValueError):
        return [
            node for node in ast.walk(ast.parse("".join(linecache.getlines(filename)))) if isinstance(node, ast.stmt)
        ]
    return []


def lines_of(node: ast.stmt) -> range:
    return range(node.lineno, (node.end_lineno or node.lineno) + 1)


def statements_around(line: Line) -> list[ast.stmt]:
    """Return the statements that hold this line, within its own function, innermost last."""
    found: list[ast.stmt] = []
    for node in statements_in(line[0]):
        if line[1] in lines_of(node):
            found = [] if isinstance(node, ast.FunctionDef | ast.ClassDef) else [*found, node]
    return found


def line_of(frame: FrameType) -> Line:
    return frame.f_code.co_filename, frame.f_lineno


@functools.cache
def is_a_guard(line: Line) -> bool:
    """Say whether the script gives up, or starts no ranks, if the call on this line returns False."""
    statements = statements_around(line)
    # On one line, `if not cuda: exit()` is two statements.
    asking = [node for node in statements if node.lineno == statements[-1].lineno][:1]
    for assignment in [node for node in asking if isinstance(node, ast.Assign)]:
        target = ast.unparse(assignment.targets[0])
        tests = (node for node in statements_in(line[0]) if isinstance(node, ast.If | ast.Assert))
        asking += [node for node in tests if _reads(node.test, target)]
    return any(isinstance(node, ast.Assert) or _gives_up(node) or callees_in(node) & _GUARDED_CALLS for node in asking)


def _reads(test: ast.expr, target: str) -> bool:
    return any(ast.unparse(node) == target for node in ast.walk(test))


def _gives_up(statement: ast.stmt) -> bool:
    """Say whether the statement holds a `raise`, or a `return` of nothing."""
    exits = (node for node in ast.walk(statement) if isinstance(node, ast.Raise | ast.Return))
    return any(isinstance(node, ast.Raise) or not node.value or ast.unparse(node.value) == "None" for node in exits)


def loops_around(frame: FrameType) -> list[ast.For | ast.While]:
    """Return the loops that hold the frame's current line, innermost last."""
    return [node for node in statements_around(line_of(frame)) if isinstance(node, ast.For | ast.While)]


def advancing_loop(frame: FrameType) -> ast.For | None:
    """Return the `for` loop for which the frame is now fetching an item, if there is one."""
    loops = (loop for loop in loops_around(frame) if isinstance(loop, ast.For))
    return next((loop for loop in loops if frame.f_lineno <= (loop.iter.end_lineno or 0)), None)


def may_count_epochs(loop: ast.For | ast.While) -> bool:
    """Say whether a loop is a `while`, or runs over a `range` or a `count`, and not over a list of loaders, say."""
    return isinstance(loop, ast.While) or any(name.endswith(("range", "count")) for name in callees_in(loop.iter))


def names_in(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}


def callees_in(node: ast.AST) -> set[str]:
    """Return the names of the functions and methods that a node calls."""
    callees = (each.func for each in ast.walk(node) if isinstance(each, ast.Call))
    return {getattr(callee, "id", None) or getattr(callee, "attr", "") for callee in callees}


def jump_in(branch: ast.If) -> str:
    """Return what an `if` can do to the loop around it: "stop" it, "skip" the rest of an iteration, or ""."""
    for node in (*branch.body, *branch.orelse):
        if isinstance(node, ast.Continue):
            return "skip"
        if isinstance(node, ast.Break | ast.Return) or (isinstance(node, ast.Expr) and callees_in(node) & _EXITS):
            return "stop"
    return ""


def end_of_function(line: Line) -> int:
    """Return the line after the function that holds this one, or after its file."""
    functions = [node for node in statements_in(line[0]) if isinstance(node, ast.FunctionDef)]
    return min((lines_of(node).stop for node in functions if line[1] in lines_of(node)), default=sys.maxsize)

"""Reads the script's source round a running line, for what the run itself does not show."""

from __future__ import annotations

import ast
import contextlib
import functools
import linecache
import re
import sys
from collections.abc import Iterator
from types import FrameType

from instep._checker.journal import Line
from instep._utils.user_code import is_users_file

_GIVES_UP = re.compile(r"^\s*(raise\b|return$|return None$|.*\b(_?exit|quit|error)\()", re.M)
_NEEDS_GPUS = re.compile(r"\b(device_count|spawn|init_process_group)\(")
_BY_RANKS = r"(?i:/=? [\w.]*(world|n_?procs?|num_(ranks|replicas|processes|gpus))\w*(\(\))?)"


@functools.cache
def statements_in(filename: str) -> list[ast.stmt]:
    """Outer ones come before those within them."""
    with contextlib.suppress(SyntaxError, ValueError):
        return [
            node for node in ast.walk(ast.parse("".join(linecache.getlines(filename)))) if isinstance(node, ast.stmt)
        ]
    return []


def lines_of(node: ast.stmt) -> range:
    return range(node.lineno, (node.end_lineno or node.lineno) + 1)


def statements_around(line: Line) -> list[ast.stmt]:
    """Give the statements that hold this line, within its own function, innermost last."""
    found: list[ast.stmt] = []
    for node in statements_in(line[0]):
        if line[1] in lines_of(node):
            found = [] if isinstance(node, ast.FunctionDef | ast.ClassDef) else [*found, node]
    return found


def line_of(frame: FrameType) -> Line:
    return frame.f_code.co_filename, frame.f_lineno


@functools.cache
def is_a_guard(line: Line) -> bool:
    """Say whether the script gives up, or starts no ranks, if the question on this line gets a no."""
    statements = statements_around(line)
    # On one line, `if not cuda: exit()` is two statements.
    asking = [node for node in statements if node.lineno == statements[-1].lineno][:1]
    for assignment in [node for node in asking if isinstance(node, ast.Assign)]:
        name = re.compile(rf"(?<![\w.]){re.escape(ast.unparse(assignment.targets[0]))}\b")
        tests = (node for node in statements_in(line[0]) if isinstance(node, ast.If | ast.Assert))
        asking += [node for node in tests if name.search(ast.unparse(node.test))]
    texts = [ast.unparse(node) for node in asking]
    return any(text.startswith("assert") or _GIVES_UP.search(text) or _NEEDS_GPUS.search(text) for text in texts)


def is_at_a_for(frame: FrameType) -> bool:
    repeating = list(repeating_loops(frame))
    loops = [node for node in statements_around(line_of(frame)) if isinstance(node, ast.For) and node not in repeating]
    return any(frame.f_lineno <= (loop.iter.end_lineno or 0) for loop in loops)


def repeating_loops(frame: FrameType) -> Iterator[ast.While | ast.For]:
    """Give the loops whose body the frame is in, and that may count epochs."""
    for node in statements_around(line_of(frame)):
        if not isinstance(node, ast.While | ast.For) or frame.f_lineno < node.body[0].lineno:
            continue
        if isinstance(node, ast.While) or _counts_past_one(node.iter, frame):
            yield node


def _counts_past_one(iterable: ast.expr, frame: FrameType) -> bool:
    for call in (node for node in ast.walk(iterable) if isinstance(node, ast.Call)):
        if ast.unparse(call.func).endswith(("range", "count")):
            bounds = ast.Tuple(call.args, ast.Load())
            if ast.unparse(call.func).endswith("range") and not any(isinstance(n, ast.Call) for n in ast.walk(bounds)):
                with contextlib.suppress(Exception):
                    return len(range(*eval(ast.unparse(bounds), frame.f_globals, frame.f_locals))) > 1
            return True
    return False


def may_run(loop: ast.stmt, filename: str, pattern: str) -> bool:
    """Say whether the loop holds such text, or names one of the user's functions that does, at any remove."""
    files = {vars(module).get("__file__") for module in list(sys.modules.values()) if type(module) is type(sys)}
    own = [file for file in files if isinstance(file, str) and is_users_file(file)]
    read = {filename, *(file for file in own if re.search(pattern, "".join(linecache.getlines(file))))}
    functions = [
        (node.name, ast.unparse(node))
        for file in read
        for node in statements_in(file)
        if isinstance(node, ast.FunctionDef)
    ]
    while callers := {name for name, text in functions if re.search(pattern, text)}:
        functions = [(name, text) for name, text in functions if name not in callers]
        pattern += rf"|\b({'|'.join(callers)})\b"
    return bool(re.search(pattern, ast.unparse(loop)))


@functools.cache
def division_by_ranks(line: Line) -> Line | None:
    """Given a call of `backward`: where the source divides its loss by what it calls the number of ranks."""
    filename, number = line
    statements = [node for node in statements_in(filename) if isinstance(node, ast.Expr | ast.Assign | ast.AugAssign)]
    call = "".join(ast.unparse(node) for node in statements if number in lines_of(node))
    if re.search(_BY_RANKS + r"\)+\.backward\(", call):
        return line
    names = "|".join(re.findall(r"\w+", call)) or "$^"
    division = re.compile(rf"({names}) (= .*)?{_BY_RANKS}")
    earlier = [node.lineno for node in statements if node.lineno < number and division.fullmatch(ast.unparse(node))]
    return (filename, max(earlier)) if earlier else None


def jump_in(branch: ast.If) -> str:
    """Say what its statements do to the loop round it: "stop" it, "skip" the rest of a turn, or neither."""
    for node in (*branch.body, *branch.orelse):
        if isinstance(node, ast.Continue):
            return "skip"
        if isinstance(node, ast.Break | ast.Return) or re.match(r"(\w+\.)?_?exit\(", ast.unparse(node)):
            return "stop"
    return ""


def end_of_function(line: Line) -> int:
    """Give the line after the function that holds this one, or after its file."""
    functions = [node for node in statements_in(line[0]) if isinstance(node, ast.FunctionDef)]
    return min((lines_of(node).stop for node in functions if line[1] in lines_of(node)), default=sys.maxsize)


@functools.cache
def source_of_loss(line: Line) -> Line:
    """Given a call of `backward`: where the loss that it names was last computed anew."""
    filename, number = line
    names = set(re.findall(r"\w+", linecache.getline(*line)))
    for node in sorted(statements_in(filename), key=lambda node: -node.lineno):
        if isinstance(node, ast.Assign) and node.lineno < number and (name := ast.unparse(node.targets[0])) in names:
            is_near = end_of_function((filename, node.lineno)) == end_of_function(line)
            if is_near and "loss" in name and not re.match(rf"{name}\b", ast.unparse(node.value)):
                return filename, node.lineno
    return line

"""Records the values by which a script decides to stop early, since the ranks may agree for many epochs by luck."""

from __future__ import annotations

import ast
import functools
import os
from types import FrameType
from typing import NamedTuple

from torch import Tensor

from instep._checker.journal import Line
from instep._checker.probe.recorder import recorder
from instep._checker.probe.script import syntax

# Where the script has trained, and the `for` loops that draw batches from a DataLoader.
training_lines: set[Line] = set()
batch_loops: set[Line] = set()


def _names_set(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name) and type(each.ctx) is ast.Store}


def _is_plain(test: ast.expr) -> bool:
    """Say whether the test calls nothing that might reach the other ranks."""
    return syntax.callees_in(test) <= {"item", "abs", "float"}


def _deciders(stop: ast.If, loop: ast.For | ast.While) -> list[ast.If]:
    """Return the `if` that stops, and those that set what it tests, such as a count of epochs without progress."""
    asked, deciders = syntax.names_in(stop.test), [stop]
    for node in ast.walk(loop):
        if isinstance(node, ast.If) and node is not stop:
            deciders += [node] if _names_set(node) & asked else []
    calls = (node for node in ast.walk(loop) if isinstance(node, ast.Call) and node.lineno < stop.lineno)
    after = max((node.lineno for node in deciders[1:]), default=stop.lineno)
    # What is passed to a function after it was set may be made equal there. Settings, such as `args`, are not set.
    state = asked & set[str]().union(*map(_names_set, loop.body))
    later = (call for call in calls if call.lineno > after and "print" not in ast.unparse(call.func))
    if any(syntax.names_in(call) & state for call in later):
        return []
    return [node for node in deciders if _is_plain(node.test)] if _is_plain(stop.test) else []


class _StopRule(NamedTuple):
    """An `if` that leaves a loop."""

    line: int
    loop: ast.For | ast.While
    has_state: bool  # whether another `if` sets what it tests, as with a count of epochs without progress


@functools.cache
def _deciders_in(filename: str) -> dict[int, tuple[_StopRule, list[str]]]:
    """Return, by the line of each decider, the rule that it belongs to and the variables that it tests."""
    found: dict[int, tuple[_StopRule, list[str]]] = {}
    for stop in syntax.statements_in(filename):
        if isinstance(stop, ast.If) and any(isinstance(node, ast.Break | ast.Return) for node in stop.body):
            around = syntax.statements_around((filename, stop.lineno))
            if loops := [node for node in around if isinstance(node, ast.For | ast.While)]:
                deciders = _deciders(stop, loops[-1])
                rule = _StopRule(stop.lineno, loops[-1], has_state=len(deciders) > 1)
                found |= {node.lineno: (rule, sorted(syntax.names_in(node.test))) for node in deciders}
    return found


def _is_early_stopping(rule: _StopRule, file: str) -> bool:
    """Say whether the rule ends a loop in which the script has trained.

    A plain test in a loop over batches does not count, since that is mostly a guard against a loss that blows up.
    """
    has_trained = any((file, number) in training_lines for number in syntax.lines_of(rule.loop))
    return has_trained and (rule.has_state or (file, rule.loop.lineno) not in batch_loops)


def record_tested_values(frame: FrameType) -> None:
    """Record the floats that the frame is about to test, if its line decides when training stops."""
    if decider := _deciders_in(frame.f_code.co_filename).get(frame.f_lineno):
        (rule, names), file = decider, os.path.abspath(frame.f_code.co_filename)
        if _is_early_stopping(rule, file):
            with recorder.probing():
                variables = frame.f_globals | frame.f_locals
                numbers = {name: float(variables[name]) for name in names if _is_a_measure(variables.get(name))}
                recorder.write("decision", stops_at=(file, rule.line), asked_at=frame.f_lineno, values=numbers)


def _is_a_measure(value: object) -> bool:
    """Say whether a value is a single float, as a loss or an accuracy is."""
    return isinstance(value, float) or (isinstance(value, Tensor) and value.numel() == 1 and value.is_floating_point())

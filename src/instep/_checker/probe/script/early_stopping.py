"""Finds the values by which a script decides to stop early. It may be many epochs until the ranks decide apart."""

from __future__ import annotations

import ast
import functools
import os
import re
from types import FrameType

from torch import Tensor

from instep._checker.probe.recorder import recorder
from instep._checker.probe.script import syntax


def _names(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}


def _names_set(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name) and type(each.ctx) is ast.Store}


def _is_plain(test: ast.expr) -> bool:
    """Say whether the test calls nothing that might reach the other ranks."""
    calls = [ast.unparse(node.func) for node in ast.walk(test) if isinstance(node, ast.Call)]
    return all(re.search(r"(\.item|^abs|^float)$", call) for call in calls)


def _deciders(stop: ast.If, loop: ast.For | ast.While) -> list[ast.If]:
    """The `if` that stops, and those that set what it asks, such as a count of epochs without progress."""
    asked, deciders = _names(stop.test), [stop]
    for node in ast.walk(loop):
        if isinstance(node, ast.If) and node is not stop:
            deciders += [node] if _names_set(node) & asked else []
    calls = (node for node in ast.walk(loop) if isinstance(node, ast.Call) and node.lineno < stop.lineno)
    after = max((node.lineno for node in deciders[1:]), default=stop.lineno)
    # What is passed to a function after it was set may be made equal there. Settings, such as `args`, are not set.
    state = asked & set[str]().union(*map(_names_set, loop.body))
    if any(call.lineno > after and _names(call) & state and "print" not in ast.unparse(call.func) for call in calls):
        return []
    return [node for node in deciders if _is_plain(node.test)] if _is_plain(stop.test) else []


@functools.cache
def _decisions_in(filename: str) -> dict[int, tuple[int, list[str]]]:
    """Give, by the line of a decider: the line that stops, and the names that the decider asks."""
    found: dict[int, tuple[int, list[str]]] = {}
    for stop in syntax.statements_in(filename):
        if isinstance(stop, ast.If) and any(isinstance(node, ast.Break | ast.Return) for node in stop.body):
            around = syntax.statements_around((filename, stop.lineno))
            loops = [node for node in around if isinstance(node, ast.For | ast.While)]
            if loops and "epoch" in ast.unparse(loops[-1]).partition("\n")[0].lower():
                found |= {node.lineno: (stop.lineno, sorted(_names(node.test))) for node in _deciders(stop, loops[-1])}
    return found


def note_values(frame: FrameType) -> None:
    """If the frame is about to run a decider."""
    if decision := _decisions_in(frame.f_code.co_filename).get(frame.f_lineno):
        with recorder.aside():
            values = {name: (frame.f_globals | frame.f_locals).get(name, "") for name in decision[1]}
            numbers = {name: float(value) for name, value in values.items() if _is_a_measure(value)}
            line = os.path.abspath(frame.f_code.co_filename), decision[0]
            recorder.write("decision", stops_at=line, asked_at=frame.f_lineno, values=numbers)


def _is_a_measure(value: object) -> bool:
    return isinstance(value, float) or (isinstance(value, Tensor) and value.numel() == 1 and value.is_floating_point())

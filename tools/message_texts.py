"""Finds the texts of instep's errors, warnings and log lines in its source, without importing it.

A message is the first argument of an error's class, or of a call that warns or logs. A variable in it is followed to
its assignment, and a parameter to the function's callers. Some messages get there by longer ways, so any other string
that has the form of one counts too: a sentence that begins in lower case, and ends in a full stop.
"""

from __future__ import annotations

import ast
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

VARIES = "…"
_REPORTS = re.compile(r"(Error|\bSystemExit|\bwarn|\.warn_afterwards|\.warning|(log|parser)\.error)$")
_SENTENCE = re.compile(r"[a-z…]((\S* ){4}.*\.(\s|$)|.* .*\.\n)", re.S)
_FORMAT_FIELD = re.compile(r"%[.\d]*[sdfg]|\{\w*\}")
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)

# The expression that has been chosen for each variable, by the variable's scope and name. None is an unknown value.
Choices = dict[tuple[ast.AST, str], ast.expr | None]


class Message(NamedTuple):
    file: str  # relative to the package
    line: int
    text: str


class Source:
    """The syntax trees of a package's modules."""

    def __init__(self, package: Path) -> None:
        self._files = {
            ast.parse(path.read_text("utf-8")): path.relative_to(package).as_posix()
            for path in sorted(package.rglob("*.py"))
        }
        self._parents = {
            child: node for tree in self._files for node in ast.walk(tree) for child in ast.iter_child_nodes(node)
        }
        self._calls: dict[str, list[ast.Call]] = defaultdict(list)
        self._assignments: dict[tuple[ast.AST, str], list[ast.expr]] = defaultdict(list)
        for node in self._parents:
            if isinstance(node, ast.Call) and isinstance(node.func, ast.Name | ast.Attribute):
                self._calls[getattr(node.func, "id", None) or node.func.attr].append(node)
            elif isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
                self._assignments[self._scopes(node)[0], node.targets[0].id].append(node.value)
        self._used: set[ast.AST] = set()

    def messages(self) -> list[Message]:
        """List each form that each message can take, with `VARIES` for what is known only when it is raised."""
        found = []
        for call in (call for calls in self._calls.values() for call in calls):
            name = ast.unparse(call.func)
            is_internal = name == "AssertionError" or re.fullmatch(r"_\w+Error", name)
            if call.args and _REPORTS.search(name) and not is_internal:
                is_errno = "errno" in ast.unparse(call.args[0])
                found += self._forms_of(call.args[1] if is_errno else call.args[0])
        for node in self._parents:
            if self._is_loose_string(node) and _SENTENCE.match(_outline(node)):
                found += [each._replace(text=each.text + self._fix_beside(node)) for each in self._forms_of(node)]
        return sorted(found, key=lambda message: message[:2])

    def _forms_of(self, node: ast.expr) -> list[Message]:
        file = self._files[self._scopes(node)[-1]]
        return [Message(file, node.lineno, _FORMAT_FIELD.sub(VARIES, text)) for text, _ in self._texts(node, {})]

    def _is_loose_string(self, node: ast.AST) -> bool:
        """Say whether a node is a whole string that no message has used, and neither a docstring nor a finding."""
        is_string = isinstance(node, ast.JoinedStr) or isinstance(getattr(node, "value", None), str)
        if (
            not is_string
            or node in self._used
            or isinstance(self._parents[node], ast.Expr | ast.JoinedStr | ast.keyword)
        ):
            return False
        return not self._files[self._scopes(node)[-1]].startswith("_checker/")

    def _fix_beside(self, node: ast.AST) -> str:
        """Return the fix of a cause that stands in a pair `(cause, fix)`."""
        pair = self._parents[node]
        is_pair = isinstance(pair, ast.Tuple) and len(pair.elts) == 2 and pair.elts[0] is node
        return f"\n{_outline(pair.elts[1])}" if is_pair else ""

    def _scopes(self, node: ast.AST) -> list[ast.AST]:
        """List the functions around a node from the inside out, and then its module."""
        scopes = []
        while node := self._parents.get(node):
            if isinstance(node, (*_FUNCTIONS, ast.Module)):
                scopes.append(node)
        return scopes

    def _texts(self, node: ast.expr | None, chosen: Choices) -> Iterator[tuple[str, Choices]]:
        """Yield each text that an expression can have, with the choices that lead to it."""
        match node:
            case ast.Constant(value=str(text)):
                self._used.add(node)
                yield text, chosen
            case ast.JoinedStr(values=pieces):
                self._used.add(node)
                yield from self._joined(pieces, chosen)
            case ast.BinOp(op=ast.Add()) if isinstance(node.left, ast.Constant | ast.JoinedStr):
                yield from self._joined([node.left, node.right], chosen)
            case ast.FormattedValue(value=value, conversion=-1, format_spec=None):
                yield from self._texts(value, chosen)
            case ast.IfExp():
                yield from self._texts(node.body, chosen)
                yield from self._texts(node.orelse, chosen)
            case ast.Attribute():
                yield from self._texts(self._constant(node.attr), chosen)
            case ast.Name():
                for key, choice in self._definitions(node, chosen):
                    # While it is being followed, a variable is unknown, so that a cycle ends.
                    for text, further in self._texts(choice[key], chosen | choice | {key: None}):
                        yield text or VARIES, further | {key: choice[key]}
            case _:
                yield VARIES, chosen

    def _joined(self, pieces: list[ast.expr], chosen: Choices) -> Iterator[tuple[str, Choices]]:
        if not pieces:
            yield "", chosen
            return
        for first, so_far in self._texts(pieces[0], chosen):
            for rest, finally_chosen in self._joined(pieces[1:], so_far):
                yield first + rest, finally_chosen

    def _definitions(self, name: ast.Name, chosen: Choices) -> list[tuple[tuple[ast.AST, str], Choices]]:
        """List what a variable can stand for. A caller gives all of a function's parameters their values together."""
        for scope in self._scopes(name):
            if (key := (scope, name.id)) in chosen:
                return [(key, {key: chosen[key]})]
            if key in self._assignments:
                return [(key, {key: value}) for value in self._assignments[key]]
            if isinstance(scope, _FUNCTIONS) and name.id in (each.arg for each in scope.args.args):
                calls = [self._arguments(scope, call) for call in self._callers(scope)]
                return [(key, {key: None} | arguments) for arguments in calls or [{}]]
        return [(key, {key: self._constant(name.id)})]

    def _constant(self, name: str) -> ast.expr | None:
        """Find a constant of another module."""
        values = (value for tree in self._files for value in self._assignments.get((tree, name), ()))
        return next(values, None) if name.isupper() else None

    def _callers(self, function: ast.FunctionDef) -> list[ast.Call]:
        """List a function's calls. Those of a method count only on `self`, since other objects' classes are unknown."""
        home = self._scopes(function)[-1]
        module = Path(self._files[home]).stem

        def is_of_this_function(call: ast.Call) -> bool:
            tree = self._scopes(call)[-1]
            imports = [each for each in tree.body if isinstance(each, ast.ImportFrom)]
            if isinstance(call.func, ast.Name):
                return tree is home or any(each.module.endswith(f".{module}") for each in imports)
            aliases = [alias.asname or module for each in imports for alias in each.names if alias.name == module]
            return ast.unparse(call.func.value) in (["self"] if tree is home else aliases)

        calls = [] if _REPORTS.search(function.name) else self._calls.get(function.name, [])
        return list(filter(is_of_this_function, calls))

    @staticmethod
    def _arguments(function: ast.FunctionDef, call: ast.Call) -> Choices:
        names = [each.arg for each in function.args.args if each.arg != "self"]
        given = dict(zip(names, call.args, strict=False)) | {each.arg: each.value for each in call.keywords}
        return {(function, name): given.get(name) for name in names}


def _outline(node: ast.AST) -> str:
    """Return a string's own text, without following its variables."""
    if isinstance(node, ast.JoinedStr):
        return "".join(map(_outline, node.values))
    return _FORMAT_FIELD.sub(VARIES, node.value) if isinstance(getattr(node, "value", None), str) else VARIES

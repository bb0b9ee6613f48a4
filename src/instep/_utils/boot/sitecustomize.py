"""Prepares every interpreter that `instep run` or `instep check` starts, directly or through other processes.

Python imports this at start-up, since the command puts its folder on PYTHONPATH. Most of the work
waits for the script to import torch: the script may set variables first, and a helper may never need torch.
This file runs before anything else, even where instep is not installed, so it imports only the standard library.
"""

from __future__ import annotations

import importlib
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any


class _AfterImportFinder:
    """An import hook that calls a function once a given module has been imported.

    It stays in `sys.meta_path` until the module has really run, since `find_spec` alone imports nothing.
    """

    def __init__(self, name: str, call: Callable[[Any], None]) -> None:
        self._name, self._call = name, call

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if name != self._name:
            return None
        others = (finder.find_spec(name, path, target) for finder in sys.meta_path[sys.meta_path.index(self) + 1 :])
        spec = next(filter(None, others), None)
        if spec is not None and spec.loader is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_call(module: ModuleType) -> None:
                loader.exec_module = execute
                execute(module)
                sys.meta_path.remove(self)
                self._call(module)

            loader.exec_module = execute_and_call
        return spec


def after_import(name: str, call: Callable[[Any], None]) -> None:
    """Pass the module of this name to `call`: now if it is imported already, or else as soon as it is."""
    if name in sys.modules:
        call(sys.modules[name])
    else:
        sys.meta_path.insert(0, _AfterImportFinder(name, call))


def _call(variable: str) -> None:
    """Call the function that an environment variable names as `module:name`."""
    module, _, function = os.environ[variable].partition(":")
    getattr(importlib.import_module(module), function)()


def _prepare(_: ModuleType) -> None:
    if importlib.util.find_spec("instep") is None:
        print(f"instep: not installed for {sys.executable}, so that process runs plain torch.", file=sys.stderr)
    else:
        _call("INSTEP_PREPARE")


def _run_shadowed_sitecustomize() -> None:
    """Run the environment's own `sitecustomize`, if it has one, which this file shadows."""
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec is not None and spec.loader is not None:
        module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    if os.environ.get("INSTEP_AT_START") and importlib.util.find_spec("instep"):
        _call("INSTEP_AT_START")
    if os.environ.get("INSTEP_PREPARE"):
        after_import("torch", _prepare)
    _run_shadowed_sitecustomize()

"""Prepares every interpreter that `instep run` or `instep check` starts, however deep.

Python imports this at start-up, since the command puts its folder on PYTHONPATH. It waits for the
script to import torch: the script may set variables first, and a helper may never need torch.
"""

from __future__ import annotations

import importlib
import importlib.machinery
import importlib.util
import os
import sys
from types import ModuleType
from typing import Any


def _prepare() -> None:
    if importlib.util.find_spec("instep") is None:
        print(f"instep: not installed for {sys.executable}, so that process runs plain torch.", file=sys.stderr)
        return
    module, _, function = os.environ["INSTEP_PREPARE"].partition(":")
    getattr(importlib.import_module(module), function)()


class _AfterTorch:
    """A finder that stays until torch has really run, since `find_spec` alone imports nothing."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if name != "torch":
            return None
        others = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, others), None)
        if spec is not None and spec.loader is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_prepare(module: ModuleType) -> None:
                del loader.exec_module
                execute(module)
                sys.meta_path.remove(self)
                _prepare()

            loader.exec_module = execute_and_prepare
        return spec


def _run_hidden_sitecustomize() -> None:
    """This file stands in front of any that the environment has."""
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec is not None and spec.loader is not None:
        module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    if os.environ.get("INSTEP_PREPARE"):
        if "torch" in sys.modules:
            _prepare()
        else:
            sys.meta_path.insert(0, _AfterTorch())
    _run_hidden_sitecustomize()

"""Announces the files that are written from C++ or Rust, of which Python's audit events say nothing."""

from __future__ import annotations

import sys
from typing import Any

from instep._base.wrapping import AfterImport, around
from instep._check.files.listening import WILL_OVERWRITE


def _announce(owner: Any, name: str, keyword: str) -> None:
    """The path is the second argument."""

    @around(owner, name)
    def save(original: Any, *args: Any, **kwargs: Any) -> Any:
        sys.audit(WILL_OVERWRITE, args[1] if args[1:] else kwargs.get(keyword))
        return original(*args, **kwargs)


def _announce_torch(torch: Any) -> None:
    for owner in (torch, torch.serialization, torch.jit.ScriptModule, torch.jit.RecursiveScriptModule, torch.export):
        _announce(owner, "save", "f")


def install(after_import: AfterImport) -> None:
    after_import("torch", _announce_torch)
    for name in ("safetensors", "safetensors.torch", "safetensors.numpy"):
        after_import(name, lambda module: _announce(module, "serialize_file", "filename"))

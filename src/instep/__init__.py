"""Data-parallel PyTorch training that is right on many ranks, or says why not."""

import importlib as _importlib
import sys as _sys
import typing as _typing

if _sys.platform == "win32":
    raise ImportError(
        "instep needs Linux or macOS, and this is Windows.\n"
        "Run it in the Windows Subsystem for Linux (WSL 2), or in a Linux container."
    )

if _typing.TYPE_CHECKING:
    from instep._public import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        """Import the public names at their first use, so that the `instep` command need not wait for torch to load."""
        if name == "__all__" or not name.startswith("_"):
            public = _importlib.import_module("instep._public")
            globals().update({each: getattr(public, each) for each in ("__all__", *public.__all__)})
        if name not in globals():
            raise AttributeError(f"module 'instep' has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*__getattr__("__all__"), *globals()})

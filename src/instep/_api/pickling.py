"""Pickles functions and classes by value, so that those of a notebook can be sent to the ranks that `launch` starts."""

from __future__ import annotations

import io
import marshal
from types import CodeType
from typing import Any

import cloudpickle

from instep._utils.errors import ArgumentTypeError, first_line


class _CodePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Keeps the file name of a code object, which cloudpickle leaves out. A traceback finds the source by it."""

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def pickled(value: object, title: str) -> bytes:
    """Pickle a value. `title` names it in the error, if that fails."""
    try:
        _CodePickler(file := io.BytesIO()).dump(value)
    except Exception as error:
        raise ArgumentTypeError(
            f"{title} cannot go to another process ({first_line(error)}).\n"
            "Open files, make locks and build loaders inside the function, and return plain values or tensors."
        ) from error
    return file.getvalue()

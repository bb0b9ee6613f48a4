"""Pickles what a notebook's cell has defined, for the ranks that `launch` starts."""

from __future__ import annotations

import io
import marshal
from types import CodeType
from typing import Any

import cloudpickle

from instep._utils.errors import ArgumentTypeError, first_line


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Cloudpickle leaves out the file name, by which a traceback finds its source."""

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def pickled(value: object, title: str) -> bytes:
    try:
        _Pickler(file := io.BytesIO()).dump(value)
    except Exception as error:
        raise ArgumentTypeError(
            f"{title} cannot go to another process ({first_line(error)}).\n"
            "Open files, make locks and build loaders inside the function, and return plain values or tensors."
        ) from error
    return file.getvalue()

"""The error classes, and the parts that their messages share."""

from __future__ import annotations

import builtins
import sys
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypedDict

from instep._utils.classes import name_of
from instep._utils.user_code import user_frame

_QUOTED_LENGTH = 2000
EXCEPTION_GROUP: Any = getattr(builtins, "BaseExceptionGroup", ())  # Python 3.10 has none


class Description(TypedDict):
    """An exception in a form that fits in JSON, from which another rank can make one like it."""

    text: str
    classes: list[str]  # its own first, and then its bases
    attributes: dict[str, Any]
    members: list[Description]  # of an ExceptionGroup


def describe(error: BaseException) -> Description:
    names = ("errno", "strerror", "filename") if isinstance(error, OSError) else ()
    attributes = {name: value for name in names if (value := getattr(error, name)) is not None}
    return Description(
        text=str(error)[:_QUOTED_LENGTH],
        classes=list(map(name_of, type(error).__mro__)),
        attributes={name: value if isinstance(value, int) else str(value) for name, value in attributes.items()},
        members=list(map(describe, error.exceptions)) if isinstance(error, EXCEPTION_GROUP) else [],
    )


class InstepError(RuntimeError):
    """The base of every error that instep raises."""


class MismatchError(InstepError):
    """The ranks disagree on the model, or on the point that training has reached."""


class DriftError(InstepError):
    """The ranks' weights differ."""


class PeerError(InstepError):
    """Another rank failed or is gone.

    Attributes:
        ranks: Those that are known to have failed or left, numbered as in the whole job.
        recoverable: Whether training can go on, if all ranks call `zero_grad()` and leave out the step.
    """

    def __init__(
        self, *args: object, ranks: Iterable[int] = (), recoverable: bool = False, original: Description | None = None
    ) -> None:
        """`original` is the first such rank's exception."""
        super().__init__(*args)
        self.ranks, self.recoverable, self.original = tuple(sorted(ranks)), recoverable, original


class StallError(InstepError):
    """Another rank did not arrive within the timeout."""


class RefusalError(InstepError):
    """The script does something that instep does not allow, so no restart would get past this."""


class InstepWarning(UserWarning):
    """Training goes on, but something needs attention."""


class ArgumentError(InstepError, ValueError):
    """An argument or setting has a value that instep cannot use."""


class ArgumentTypeError(InstepError, TypeError):
    """An argument is of the wrong type."""


for _public in (InstepError, MismatchError, DriftError, PeerError, StallError, InstepWarning):
    _public.__module__ = "instep"


def warn(message: str, category: type[Warning] = InstepWarning) -> None:
    """Warn at the user's line, however deep in torch or instep this call is."""
    target, frame, level = user_frame(), sys._getframe(), 1
    while frame is not target and frame.f_back is not None:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def first_line(error: BaseException) -> str:
    """Enough of an error to quote it to the other ranks."""
    return f"{type(error).__name__}: {error}".splitlines()[0][:300]


def name_ranks(ranks: Iterable[int]) -> str:
    """`rank 3`, or `ranks 0-2, 5`."""
    ordered = sorted(ranks)
    runs: list[list[int]] = []
    for rank in ordered:
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    spans = [str(first) if first == last else f"{first}-{last}" for first, last in runs]
    return f"{'rank' if len(ordered) == 1 else 'ranks'} {name_some(spans)}"


def name_some(names: Sequence[str], most: int = 6) -> str:
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def rank_table(rows: Mapping[int, Sequence[str]], most: int = 8) -> str:
    """One aligned line for each distinct row, so that a message is as short at 512 ranks as at 2."""
    sayers: dict[tuple[str, ...], list[int]] = {}
    for rank, row in sorted(rows.items()):
        sayers.setdefault(tuple(row), []).append(rank)
    lines = [(name_ranks(ranks), *row) for row, ranks in sayers.items()]
    widths = [max(map(len, column)) for column in zip(*lines[:most], strict=True)]
    text = ["  " + "   ".join(map(str.ljust, line, widths)).rstrip() for line in lines[:most]]
    if len(lines) > most:
        text.append(f"  and {len(lines) - most} more")
    return "\n".join(text)

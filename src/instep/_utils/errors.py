"""The error classes, and helpers that format their messages."""

from __future__ import annotations

import builtins
import sys
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypedDict

from instep._utils.classes import qualified_name
from instep._utils.user_code import user_frame

_QUOTED_LENGTH = 2000
_EXCEPTION_GROUP: Any = getattr(builtins, "BaseExceptionGroup", ())  # Python 3.10 has none


class ErrorDescription(TypedDict):
    """An exception in a form that fits in JSON, from which another rank can build one like it."""

    text: str
    classes: list[str]  # the full names of its class, and then of that class's bases
    attributes: dict[str, Any]  # of an OSError
    members: list[ErrorDescription]  # of an ExceptionGroup


def describe_error(error: BaseException) -> ErrorDescription:
    names = ("errno", "strerror", "filename") if isinstance(error, OSError) else ()
    attributes = {name: value for name in names if (value := getattr(error, name)) is not None}
    return ErrorDescription(
        text=str(error)[:_QUOTED_LENGTH],
        classes=list(map(qualified_name, type(error).__mro__)),
        attributes={name: value if isinstance(value, int) else str(value) for name, value in attributes.items()},
        members=list(map(describe_error, error.exceptions)) if isinstance(error, _EXCEPTION_GROUP) else [],
    )


class InstepError(RuntimeError):
    """The base class of instep's errors. One for a wrong argument is also a `ValueError` or a `TypeError`.

    Each message gives the cause, and then the fix. [Errors and warnings](errors.md) lists them all.

    Examples:
        ```python
        import instep

        job = instep.init()
        try:
            instep.Batches(range(8), batch_size=2, parts=4)
        except instep.InstepError as error:
            job.print(str(error).splitlines()[0])  # prints: parts is 4, but a batch has 2 samples.
        ```
    """


class MismatchError(InstepError):
    """The ranks disagree on the model, or on the point that training has reached. It is raised on every rank.

    No optimizer has stepped on a wrong gradient. See [its usual causes](errors.md#mismatcherror).

    Examples:
        ```python
        import instep
        import torch

        job = instep.init()
        try:
            instep.replicate(torch.nn.Linear(4, 1 + job.rank).to(job.device))
        except instep.MismatchError:
            job.print("the models differ")  # prints: the models differ
        ```
    """


class DriftError(InstepError):
    """The ranks' weights differ. It is raised on every rank.

    Training can go on after `instep.sync`. See [its usual causes](errors.md#drifterror).

    Examples:
        ```python
        import instep
        import torch

        job = instep.init()
        model = instep.replicate(torch.nn.Linear(4, 1).to(job.device))
        torch.nn.init.constant_(model.bias, job.rank)
        try:
            instep.verify(model)
        except instep.DriftError:
            instep.sync(model)
            job.print("all have rank 0's weights")  # prints: all have rank 0's weights
        ```
    """


class PeerError(InstepError):
    """Another rank has failed or is gone. See [what to do then](errors.md#peererror).

    Attributes:
        ranks (tuple[int, ...]): The ranks that are known to have failed or left, numbered as in the whole job.
        recoverable (bool): Whether training can go on, if all ranks call `zero_grad()` and leave out the step.

    Examples:
        ```python
        import instep

        job = instep.init()
        for batch in instep.Batches([1, 0], batch_size=2, parts=2):
            try:
                batch.map(lambda x: 1 / x.item())  # the second part divides by zero
            except instep.PeerError as error:
                job.print(error.ranks, error.recoverable)  # prints: (1,) True
            except ZeroDivisionError:  # the rank that has failed gets its own exception
                pass
        ```
    """

    def __init__(
        self,
        *args: object,
        ranks: Iterable[int] = (),
        recoverable: bool = False,
        original: ErrorDescription | None = None,
    ) -> None:
        """`original` describes the exception of the first rank that failed."""
        super().__init__(*args)
        self.ranks, self.recoverable, self.original = tuple(sorted(ranks)), recoverable, original


class StallError(InstepError):
    """Another rank did not arrive within the timeout. Restart the job from a checkpoint.

    The message says where the absent ranks are. See [its usual causes](errors.md#stallerror).

    Examples:
        ```python
        import instep
        import torch

        job = instep.init()
        model = instep.replicate(torch.nn.Linear(4, 1).to(job.device), timeout=600)
        try:
            job.barrier()  # this waits for ten minutes at most
        except instep.StallError as error:
            raise SystemExit(f"restart the job: {error}") from error
        job.print("all have arrived")  # prints: all have arrived
        ```
    """


class RefusalError(InstepError):
    """The script does something that instep does not allow, so no restart would get past this."""


class InstepWarning(UserWarning):
    """Training goes on, but something needs attention. The message names its fix.

    Examples:
        ```python
        import warnings
        import instep

        job = instep.init()
        warnings.simplefilter("error", instep.InstepWarning)  # as you might in a test
        job.print("a warning now raises")  # prints: a warning now raises
        ```
    """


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
    """Return an error's class and the first line of its text, short enough to quote in another message."""
    return f"{type(error).__name__}: {error}".splitlines()[0][:300]


def format_ranks(ranks: Iterable[int]) -> str:
    """Format ranks for a message, as `rank 3` or `ranks 0-2, 5`."""
    ordered = sorted(ranks)
    runs: list[list[int]] = []
    for rank in ordered:
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    spans = [str(first) if first == last else f"{first}-{last}" for first, last in runs]
    return f"{'rank' if len(ordered) == 1 else 'ranks'} {format_list(spans)}"


def format_list(names: Sequence[str], most: int = 6) -> str:
    """Join names with commas, and cut a long list short with `and 3 more`."""
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def pluralise(count: int, noun: str) -> str:
    """Return `1 step` or `2 steps`."""
    return f"{count} {noun}{'' if count == 1 else 's'}"


def rank_table(rows: Mapping[int, Sequence[str]], most: int = 8) -> str:
    """Format the ranks' rows as a table. Equal rows share a line, so that it is as short at 512 ranks as at 2."""
    ranks_by_row: dict[tuple[str, ...], list[int]] = {}
    for rank, row in sorted(rows.items()):
        ranks_by_row.setdefault(tuple(row), []).append(rank)
    lines = [(format_ranks(ranks), *row) for row, ranks in ranks_by_row.items()]
    widths = [max(map(len, column)) for column in zip(*lines[:most], strict=True)]
    text = ["  " + "   ".join(map(str.ljust, line, widths)).rstrip() for line in lines[:most]]
    if len(lines) > most:
        text.append(f"  and {len(lines) - most} more")
    return "\n".join(text)

"""Raises one rank's error on all ranks, so that the script's `except` clauses act alike everywhere.

The rank that has failed says so in its next header, whatever the others are waiting for. That exchange raises a
`PeerError` on every rank, which describes the original exception. If several ranks fail, the lowest one counts, as its
error would have come first in one process.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NoReturn

from instep._engine.group import ReplicaGroup
from instep._protocol.sync_points import SyncReason
from instep._utils.classes import find_class, qualified_name
from instep._utils.errors import ErrorDescription, InstepError, PeerError


def raise_on_all(group: ReplicaGroup, doing: str, error: Exception) -> NoReturn:
    """Tell the other ranks of the `error` that is being handled, and raise it again.

    If a lower rank has failed with another class of error, raise the `PeerError` instead.
    """
    try:
        group.share_failure(doing, error)
    except InstepError as shared:
        if isinstance(error, InstepError):
            pass  # instep's own error says more than any that the exchange ends in
        elif not isinstance(shared, PeerError):
            raise
        elif shared.original and shared.original["classes"][0] != qualified_name(type(error)):
            raise shared from error
    raise error


def first_error(group: ReplicaGroup, doing: str, error: InstepError | None) -> InstepError:
    """Return a copy of the lowest failed rank's error, with its class and text. Collective.

    This is for instep's own errors, once all ranks know that at least one of them has an `error`.
    """
    try:
        if error is None:
            with group.collective_scope():
                group.barrier(SyncReason.NO_OP, doing)
        else:
            try:
                raise error
            except InstepError:  # `share_failure` describes the exception that is being handled
                group.share_failure(doing, error)
    except PeerError as shared:
        if shared.original is None:  # a rank is gone
            raise
        cls = find_class(shared.original["classes"][0], InstepError) or InstepError
        return cls(shared.original["text"])
    raise AssertionError("no rank had an error")


@contextlib.contextmanager
def with_original_class() -> Iterator[None]:
    """Turn a `PeerError` into one that is also an instance of the class of the other rank's exception."""
    try:
        yield
    except PeerError as error:
        if (original := error.original) is None or type(error) is not PeerError:
            raise
        text = f"{error}\nIt said: {original['text']}" if "\n" in original["text"] else str(error)
        raise _add_original_class(error, original, text) from error.__cause__


def _add_original_class(error: PeerError, original: ErrorDescription, text: str) -> PeerError:
    """Copy `error` into a subclass of the original's class, or of its nearest base that this rank can subclass."""
    members = [_add_original_class(error, member, member["text"]) for member in original["members"]]
    arguments = [text, members] if members else []  # an ExceptionGroup needs these
    for cls in filter(None, (find_class(name, Exception) for name in original["classes"])):
        with contextlib.suppress(TypeError):  # some classes allow no subclass
            bases = (PeerError,) if issubclass(PeerError, cls) else (PeerError, cls)
            attributes = {"__module__": "instep", "__str__": BaseException.__str__, "__reduce__": _reduce_to_peer_error}
            # The class's own constructor may need arguments that only the other rank has.
            builtin_base: Any = next(base for base in cls.__mro__ if base.__module__ == "builtins")
            result: PeerError = builtin_base.__new__(type("PeerError", bases, attributes), *arguments)
            vars(result).update(vars(error))
            for name, value in original["attributes"].items():
                setattr(result, name, value)
            result.args = (text,)
            return result
    return error


def _reduce_to_peer_error(error: PeerError) -> tuple[object, ...]:
    """Pickle as a plain `PeerError`, since the generated class cannot be imported."""
    return PeerError, error.args, vars(error)

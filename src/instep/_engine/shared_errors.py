"""Raises on every rank what a part has raised on one, so that the script's `except` clauses act alike on all."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NoReturn

from instep._engine.group import ReplicaGroup
from instep._utils.classes import name_of, subclass_named
from instep._utils.errors import Description, InstepError, PeerError


def raise_on_all(group: ReplicaGroup, doing: str, error: Exception) -> NoReturn:
    """Call this while `error` is handled. If several ranks fail, the first counts, as it would in one process."""
    try:
        with contextlib.suppress(InstepError) if isinstance(error, InstepError) else contextlib.nullcontext():
            group.share_failure(doing, error)
    except PeerError as shared:
        if shared.original and shared.original["classes"][0] != name_of(type(error)):
            raise shared from error
    raise error


@contextlib.contextmanager
def like_the_original() -> Iterator[None]:
    """Turn a `PeerError` into one that is also of the class of the other rank's exception."""
    try:
        yield
    except PeerError as error:
        if (original := error.original) is None or type(error) is not PeerError:
            raise
        text = f"{error}\nIt said: {original['text']}" if "\n" in original["text"] else str(error)
        raise _imitation(error, original, text) from error.__cause__


def _imitation(error: PeerError, original: Description, text: str) -> PeerError:
    members = [_imitation(error, member, member["text"]) for member in original["members"]]
    for kind in filter(None, (subclass_named(Exception, name) for name in original["classes"])):
        with contextlib.suppress(TypeError):  # some classes allow no subclass
            bases = (PeerError,) if issubclass(PeerError, kind) or kind is PeerError else (PeerError, kind)
            attributes = {"__module__": "instep", "__str__": BaseException.__str__, "__reduce__": _as_a_peer_error}
            # The class's own constructor may need arguments that only the other rank has.
            built_in: Any = next(base for base in kind.__mro__ if base.__module__ == "builtins")
            both: PeerError = built_in.__new__(
                type("PeerError", bases, attributes), *([text, members] if members else [])
            )
            vars(both).update(vars(error))
            for name, value in original["attributes"].items():
                setattr(both, name, value)
            both.args = (text,)
            return both
    return error


def _as_a_peer_error(error: PeerError) -> tuple[object, ...]:
    return PeerError, error.args, vars(error)

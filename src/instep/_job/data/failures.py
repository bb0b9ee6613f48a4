"""Raises on every rank what a part has raised on one, so that the script's `except` clauses act alike on all."""

from __future__ import annotations

import contextlib
from typing import NoReturn

from instep._base.classes import name_of, subclass_named
from instep._base.errors import InstepError, PeerError
from instep._runtime import Visit, runtime


def raise_on_all(visit: Visit, error: Exception) -> NoReturn:
    """Call this while `error` is handled. If several parts fail, the first counts, as it would in one process."""
    runtime.passes.note_failure()
    try:
        with contextlib.suppress(InstepError) if isinstance(error, InstepError) else contextlib.nullcontext():
            visit.share_failure(error)
    except PeerError as shared:
        if shared.original and shared.original[1] != name_of(type(error)):
            raise shared from error
    raise error


def like_the_original(error: PeerError) -> PeerError:
    """Give an error that is both a `PeerError` and of the class of the other rank's exception."""
    text, *names = error.original or [""]
    for kind in filter(None, (subclass_named(Exception, name) for name in names)):
        if isinstance(error, kind):
            break
        with contextlib.suppress(TypeError):  # some classes allow no such subclass
            members = {"__module__": "instep", "__str__": BaseException.__str__, "__reduce__": _as_a_peer_error}
            both: PeerError = Exception.__new__(type("PeerError", (PeerError, kind), members))
            vars(both).update(vars(error))
            both.args = (f"{error}\nIt said: {text}" if "\n" in text else str(error),)
            return both
    return error


def _as_a_peer_error(error: PeerError) -> tuple[object, ...]:
    return PeerError, error.args, vars(error)

"""Finds the pieces in which one rank's state differs from rank 0's, so that only those are stored for it."""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from instep._tensors import checksum, nests

Path = tuple[Any, ...]
_DEPTH = 2  # a piece is one tensor of a model, or one parameter's state in an optimizer


def pieces(state: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if isinstance(state, dict) and state and len(path) < _DEPTH:
        for key, value in state.items():
            yield from pieces(value, (*path, key))
    else:
        yield path, state


def digests(state: Any) -> dict[Path, str]:
    def summary(value: Any) -> Any:
        if isinstance(value, Tensor):
            return list(value.shape), value.dtype, checksum.of_whole(value)
        return sorted(map(repr, value)) if isinstance(value, set) else value  # a set's order differs by process

    texts = {path: repr(nests.mapped(summary, piece)) for path, piece in pieces(state)}
    return {path: hashlib.blake2b(text.encode(), digest_size=8).hexdigest() for path, text in texts.items()}


def changes(state: Any, own: dict[Path, str], first: dict[Path, str]) -> dict[Path, Any]:
    """Give the pieces that differ. A state with other keys than rank 0's, or in another order, is one piece."""
    if list(own) != list(first):
        return {(): state}
    return {path: piece for path, piece in pieces(state) if own[path] != first[path]}


def applied(state: Any, changed: dict[Path, Any]) -> Any:
    for path, piece in changed.items():
        state = _with_piece(state, path, piece)
    return state


def _with_piece(state: Any, path: Path, piece: Any) -> Any:
    if not path:
        return piece
    state = copy.copy(state)
    state[path[0]] = _with_piece(state[path[0]], path[1:], piece)
    return state


def at(state: Any, path: Path) -> Any:
    """Give the piece in this place, or None."""
    for key in path:
        state = state.get(key) if isinstance(state, dict) else None
    return state

"""Finds the pieces in which one rank's state differs from rank 0's, so that only those are stored for that rank.

A piece is a subtree at a key path, such as one tensor of a model, or one parameter's state in an optimizer.
"""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from instep._tensors import checksum
from instep._tensors.pytree import tree_map
from instep._torch.tensors import is_dtensor

KeyPath = tuple[Any, ...]
_PIECE_DEPTH = 2


def _pieces(state: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    if isinstance(state, dict) and state and len(path) < _PIECE_DEPTH:
        for key, value in state.items():
            yield from _pieces(value, (*path, key))
    else:
        yield path, state


def digests(state: Any) -> dict[KeyPath, str]:
    """Return a hash of each piece."""

    def summary(value: Any) -> Any:
        if is_dtensor(value):  # each rank has another shard of the same value
            return list(value.shape), value.dtype
        if isinstance(value, Tensor):
            return list(value.shape), value.dtype, checksum.of_tensor(value)
        return sorted(map(repr, value)) if isinstance(value, set) else value  # a set's order differs by process

    texts = {path: repr(tree_map(summary, piece)) for path, piece in _pieces(state)}
    return {path: hashlib.blake2b(text.encode(), digest_size=8).hexdigest() for path, text in texts.items()}


def differing_pieces(state: Any, own: dict[KeyPath, str], rank0: dict[KeyPath, str]) -> dict[KeyPath, Any]:
    """Return the pieces whose digests differ. A state with other keys, or in another order, differs as one piece."""
    if list(own) != list(rank0):
        return {(): state}
    return {path: piece for path, piece in _pieces(state) if own[path] != rank0[path]}


def with_pieces(state: Any, pieces: dict[KeyPath, Any]) -> Any:
    """Return the state with these pieces replaced. The original stays as it is."""
    for path, piece in pieces.items():
        state = _with_piece(state, path, piece)
    return state


def _with_piece(state: Any, path: KeyPath, piece: Any) -> Any:
    if not path:
        return piece
    state = copy.copy(state)
    state[path[0]] = _with_piece(state[path[0]], path[1:], piece)
    return state


def piece_at(state: Any, path: KeyPath) -> Any:
    """Return the piece at this path, or None."""
    for key in path:
        state = state.get(key) if isinstance(state, dict) else None
    return state

"""Tells a joining rank the positions of the `Batches` that `instep.load` did not get, such as those for validation.

After a restart these may begin afresh, since they do so on all ranks. But a joining rank must be where the others are.
These `Batches` have no names, so each is identified by the call stack that made it.
"""

from __future__ import annotations

import contextlib
import os
import sys
import weakref
from collections.abc import Collection
from typing import Any

from instep._data.batches import Batches
from instep._utils.errors import InstepError
from instep._utils.user_code import frames_outward

# For each call stack, the states of the `Batches` that it made, oldest first. None stands for one that is left out.
Positions = dict[str, list[dict[str, Any] | None]]


class BatchPositions:
    """Tracks every `Batches` that the script makes, without keeping it alive."""

    def __init__(self) -> None:
        self._by_call_stack: dict[str, list[weakref.ref[Batches]]] = {}

    def add(self, batches: Batches) -> None:
        frames = frames_outward(sys._getframe(1))
        stack = " ".join(f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}" for frame in frames)
        made = self._by_call_stack.setdefault(stack, [])
        while made and made[0]() is None:
            del made[0]
        made.append(weakref.ref(batches))

    def collect(self, loaded: Collection[object]) -> Positions:
        """Return the positions of all `Batches` that are not among the `loaded` things."""
        return {stack: [_position_of(each(), loaded) for each in made] for stack, made in self._by_call_stack.items()}

    def load(self, positions: Positions) -> None:
        for stack, made in self._by_call_stack.items():
            # Pair the newest first, since the members have run a line in the epoch loop more often than this rank.
            for reference, state in zip(reversed(made), reversed(positions.get(stack, [])), strict=False):
                if state is not None and (batches := reference()) is not None and state != _position_of(batches, ()):
                    with contextlib.suppress(InstepError):  # differing settings raise if these batches are used
                        batches.load_state_dict(state)


def _position_of(batches: Batches | None, loaded: Collection[object]) -> dict[str, Any] | None:
    if batches is None or any(thing is batches for thing in loaded):
        return None
    # A rank knows the positions of only its own shards of a stream. Without one, a shard is read again up to the batch.
    return {name: value for name, value in batches.state_dict().items() if name != "places"}

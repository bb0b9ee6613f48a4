"""Gives a newcomer the places of the `Batches` that `load` did not get, such as those for validation.

A resume may begin them afresh, since all ranks do. A newcomer must be where the others are. They have no names, so
each is known by the calls that made it.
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

# For each chain of calls, the states of the batches that it made, oldest first. None stands for one that is left out.
States = dict[str, list[dict[str, Any] | None]]


class OtherBatches:
    def __init__(self) -> None:
        self._made: dict[str, list[weakref.ref[Batches]]] = {}

    def add(self, batches: Batches) -> None:
        frames = frames_outward(sys._getframe(1))
        calls = " ".join(f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}" for frame in frames)
        made = self._made.setdefault(calls, [])
        while made and made[0]() is None:
            del made[0]
        made.append(weakref.ref(batches))

    def states(self, loaded: Collection[object]) -> States:
        """Give all places, but for the batches that are among the `loaded` things."""
        return {calls: [_place_of(each(), loaded) for each in made] for calls, made in self._made.items()}

    def load(self, states: States) -> None:
        for calls, made in self._made.items():
            # From the newest, since the job has run a line in the loop over epochs more often than a newcomer.
            for reference, state in zip(reversed(made), reversed(states.get(calls, [])), strict=False):
                if state is not None and (batches := reference()) is not None and state != _place_of(batches, ()):
                    with contextlib.suppress(InstepError):  # other settings show when, and if, the ranks use them
                        batches.load_state_dict(state)


def _place_of(batches: Batches | None, loaded: Collection[object]) -> dict[str, Any] | None:
    if batches is None or any(thing is batches for thing in loaded):
        return None
    # Each rank has the places of its own shares of a stream only. Without any, a share is read again up to the batch.
    return {name: value for name, value in batches.state_dict().items() if name != "places"}

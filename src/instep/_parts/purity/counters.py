"""Finds state that each part updates without any of its data, such as a counter or a momentum encoder.

That is a value which one line makes from its own result in an earlier part, and which keeps changing. A cache is made
only once, and a second clamp changes nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable

import torch

from instep._parts.purity.marks import OF_A_PART, Mark, Memory
from instep._tensors import checksum

Update = tuple[Memory, Mark]


class Counters:
    def __init__(self) -> None:
        self._candidates: list[Update] = []

    def before_part(self) -> None:
        """Take the checksums as the part finds them, since the script may have written through `.data`."""
        self._candidates = _still_there(self._candidates)
        for memory, mark in self._candidates:
            mark.checksum = _checksum_of(memory)

    def after_part(self, updates: Iterable[Update], exempt: Callable[[], Collection[Memory | None]]) -> None:
        alive = _still_there(updates)
        left_alone = exempt() if alive else ()
        for memory, mark in alive:
            if memory not in left_alone and mark.predecessor is not None:
                self._candidates.append((memory, mark))
                if mark.predecessor.checksum is not None and mark.predecessor.checksum != _checksum_of(memory):
                    mark.origin = OF_A_PART


def _still_there(updates: Iterable[Update]) -> list[Update]:
    return [(memory, mark) for memory, mark in updates if memory.whole is mark and memory.storage() is not None]


def _checksum_of(memory: Memory) -> int | None:
    if (storage := memory.storage()) is None or storage.device.type == "meta":
        return None
    return checksum.of_groups([[torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)]])[0]

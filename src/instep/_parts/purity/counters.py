"""Finds state that each part updates without using its data, such as a counter or a momentum encoder.

Such state has no taint of its own, yet depends on how many parts the rank has run. It shows as a value that one line
computes from its own result in an earlier part, and that keeps changing. That rules out a cache, which is computed only
once, and a clamp, which changes nothing the second time.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable

import torch

from instep._parts.purity.taint import PART_TAINT, StorageHistory, WriteRecord
from instep._tensors import checksum

_SelfUpdate = tuple[StorageHistory, WriteRecord]


class CounterDetector:
    """Taints such state, so that it counts as a leak once a later part's result depends on it."""

    def __init__(self) -> None:
        self._candidates: list[_SelfUpdate] = []

    def before_part(self) -> None:
        """Take the candidates' checksums. The script may have written through `.data` since the last part ended."""
        self._candidates = _still_current(self._candidates)
        for history, write in self._candidates:
            write.checksum = _checksum_of(history)

    def after_part(
        self, updates: Iterable[_SelfUpdate], find_exempt: Callable[[], Collection[StorageHistory | None]]
    ) -> None:
        """Make the part's updates candidates, and taint those that have changed an earlier candidate's value."""
        current = _still_current(updates)
        exempt = find_exempt() if current else ()
        for history, write in current:
            if history not in exempt and write.predecessor is not None:
                self._candidates.append((history, write))
                if write.predecessor.checksum is not None and write.predecessor.checksum != _checksum_of(history):
                    write.taint = PART_TAINT


def _still_current(updates: Iterable[_SelfUpdate]) -> list[_SelfUpdate]:
    """Leave out the updates whose storage has been overwritten or freed."""
    return [
        (history, write) for history, write in updates if history.full_write is write and history.storage() is not None
    ]


def _checksum_of(history: StorageHistory) -> int | None:
    if (storage := history.storage()) is None or storage.device.type == "meta":
        return None
    data = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return checksum.of_groups([[data]])[0]

"""Matters so rare that the header only says whether any rank has one. They then get an exchange of their own."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Protocol

ALWAYS_COMPARED = 8


def is_worth_comparing(count: int) -> bool:
    """Say whether to take a checksum at this sighting. It waits for the device, so that is done ever more seldom."""
    return count <= ALWAYS_COMPARED or count.bit_count() == 1


class Topic(Protocol):
    def has_news(self, ranks: int) -> bool:
        """Say whether there is anything to tell a group of so many ranks."""

    def report(self, ranks: int) -> Any: ...

    def hear(self, reports: Mapping[int, Any]) -> None:
        """All ranks get the same reports, and so warn or raise alike."""

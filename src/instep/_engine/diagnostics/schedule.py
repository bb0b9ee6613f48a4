"""Spaces out checks that wait for the device."""

from __future__ import annotations

ALWAYS_COMPARED = 8


def is_worth_comparing(count: int) -> bool:
    """Say whether to take a checksum at this sighting. It waits for the device, so that is done ever more seldom."""
    return count <= ALWAYS_COMPARED or count.bit_count() == 1

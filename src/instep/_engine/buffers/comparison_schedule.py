"""Spaces out the comparisons of buffers that make the host wait for the device."""

from __future__ import annotations

ALWAYS_COMPARED = 8


def is_worth_comparing(count: int) -> bool:
    """Say whether to compare at the `count`-th opportunity: at each of the first few, and then at powers of two."""
    return count <= ALWAYS_COMPARED or count.bit_count() == 1

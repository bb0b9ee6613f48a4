"""Decides whether a rank is started again."""

from __future__ import annotations

import mmap

RESTARTS_IN_VAIN = 5


class Budget:
    """`most` counts only a rank's own failures. Besides, a rank is not started for ever if it gets no further."""

    def __init__(self, most: int | None) -> None:
        self._most, self._failures = most, 0
        self._furthest, self._in_vain = 0, 0
        self._reached = memoryview(mmap.mmap(-1, 8)).cast("q")  # shared with the ranks, which are forks

    def note_step(self, steps: int) -> None:
        """Call this in the rank's process."""
        self._reached[0] = steps

    def spend(self, has_failed: bool) -> tuple[bool, str]:
        """Say whether the rank that has just ended starts again, and put that in words."""
        self._in_vain = 1 if self._reached[0] > self._furthest else self._in_vain + 1
        self._furthest, self._failures = max(self._furthest, self._reached[0]), self._failures + has_failed
        if self._most is not None and self._failures > self._most:
            return False, "has no restart left"
        if self._in_vain > (most := max(RESTARTS_IN_VAIN, self._most or 0)):
            return False, f"is not started again, since {most} restarts have not taken it past step {self._furthest}"
        is_counted = has_failed and self._most is not None
        return True, f"starts again ({self._failures} of {self._most})" if is_counted else "starts again"

"""Decides whether a supervisor restarts its rank."""

from __future__ import annotations

import mmap

MAX_RESTARTS_WITHOUT_PROGRESS = 5


class RestartPolicy:
    """Allows `max_restarts` failures of the rank's own, and a few restarts in a row that reach no new step."""

    def __init__(self, max_restarts: int | None) -> None:
        self._max_restarts, self._failures = max_restarts, 0
        self._furthest_step, self._restarts_without_progress = 0, 0
        self._latest_step = memoryview(mmap.mmap(-1, 8)).cast("q")  # shared with the ranks, which are forks

    def record_progress(self, steps: int) -> None:
        """Tell the supervisor the number of optimizer steps. Call this in the rank's process."""
        self._latest_step[0] = steps

    def decide(self, has_failed: bool) -> tuple[bool, str]:
        """Count the end of a rank's process. Return whether to restart it, and that decision as a phrase to log."""
        self._failures += has_failed
        if self._latest_step[0] > self._furthest_step:
            self._furthest_step, self._restarts_without_progress = self._latest_step[0], 0
        self._restarts_without_progress += 1

        if self._max_restarts is not None and self._failures > self._max_restarts:
            return False, "has no restart left"
        limit = max(MAX_RESTARTS_WITHOUT_PROGRESS, self._max_restarts or 0)
        if self._restarts_without_progress > limit:
            step = self._furthest_step
            return False, f"is not started again, since {limit} restarts have not taken it past step {step}"
        if has_failed and self._max_restarts is not None:
            return True, f"starts again ({self._failures} of {self._max_restarts})"
        return True, "starts again"

"""Finds a rank that is consistently slower than the others, and ignores one that has only been unlucky.

Bad luck comes in stretches, as when another program takes a core for a while, so one slow iteration makes the next
likely. So the iterations are cut into a few long blocks, and in every block a rank must be at least half as late as it
usually is.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from instep._torch.timings import Activity

Seconds = NDArray[np.float64]

_OWN_WORK = [Activity.FORWARD, Activity.BACKWARD, Activity.OPTIMIZER]
_MIN_LATENESS = 0.05  # as a fraction of an iteration
_OBVIOUS_LATENESS = 0.5  # likewise. However late a rank usually is, no block has to show more than half of this
_MIN_ITERATIONS, _MIN_BLOCKS = 5, 5
_FEW_ITERATIONS = 28  # one stretch of bad luck may cover a shorter run, so there a rank must be later
_STALL_S, _STALL_FRACTION = 1.0, 0.1  # a total lateness above both is not chance, even if it came all at once


class Straggler(NamedTuple):
    """A late rank, the activity in which it loses most, and the seconds that it has lost there."""

    rank: int
    activity: Activity
    seconds: float


def find(seconds: Seconds) -> Straggler | None:
    """Return the straggler, if there is one. `seconds` is indexed by rank, iteration and activity."""
    if len(seconds) < 2:
        return None
    # A few slow iterations of any rank sway the mean, so first look for a rank that is late in most iterations.
    return _find(seconds, np.median) or _find(seconds, np.mean)


def _find(seconds: Seconds, average: Any) -> Straggler | None:
    work = seconds[..., _OWN_WORK]
    totals = work.sum(2)
    rank = int(average(totals - np.median(totals, 0), axis=1).argmax())
    others = np.median(np.delete(totals, rank, 0), 0)
    lateness, durations = totals[rank] - others, others + seconds[rank, :, Activity.TRANSFER]
    has_stalled = average is np.mean and lateness.sum() > max(_STALL_S, _STALL_FRACTION * durations.sum())
    blocks = _MIN_BLOCKS + int(math.log2(len(seconds)))  # the more ranks, the longer the unluckiest one's stretch
    # The first iteration and the last are cut short by the calls of `stats`.
    if not has_stalled and not _is_late_throughout(lateness[1:-1], average(durations), blocks, average):
        return None
    by_activity = average(work[rank] - np.median(np.delete(work, rank, 0), 0), axis=0)
    return Straggler(rank, _OWN_WORK[by_activity.argmax()], float(by_activity.max()) * work.shape[1])


def _is_late_throughout(lateness: Seconds, iteration_s: float, blocks: int, average: Any) -> bool:
    if len(lateness) < _MIN_ITERATIONS:
        return False
    usual = average(lateness)
    in_best_block = min(map(average, np.array_split(lateness, min(blocks, len(lateness)))))
    threshold = _MIN_LATENESS * iteration_s * max(1, _FEW_ITERATIONS / len(lateness))
    return bool(usual > threshold and in_best_block > min(usual, _OBVIOUS_LATENESS * iteration_s) / 2)

"""Tells a rank that is late from one that has only been unlucky."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from instep._base.timings import Activity

Seconds = NDArray[np.float64]

_OWN_WORK = [Activity.FORWARD, Activity.BACKWARD, Activity.OPTIMIZER]
_LEAST_SHARE = 0.05  # of a step
_LEAST_TURNS = 5
_STALL_S, _STALL_SHARE = 1.0, 0.1  # so much in all is no chance, even if it came at once


class Late(NamedTuple):
    rank: int
    activity: Activity
    seconds: float


def find(seconds: Seconds) -> Late | None:
    """`seconds` is by rank, turn and activity."""
    if len(seconds) < 2:
        return None
    # Sums are swayed by a few slow turns of any rank, so a rank that is late at most turns is looked for first.
    return _find(seconds, np.median, _is_steady) or _find(seconds, np.mean, _adds_up)


def _find(seconds: Seconds, typical: Any, is_late: Callable[[Seconds, Seconds, float], bool]) -> Late | None:
    work = seconds[..., _OWN_WORK]
    totals = work.sum(2)
    rank = int(typical(totals - np.median(totals, 0), axis=1).argmax())
    others = np.median(np.delete(totals, rank, 0), 0)
    # The more ranks there are, the further out the unluckiest one lies.
    deviations = 0.9 + math.sqrt(2 * math.log(len(seconds)))
    if not is_late(totals[rank] - others, others + seconds[rank, :, Activity.TRANSFER], deviations):
        return None
    by_activity = typical(work[rank] - np.median(np.delete(work, rank, 0), 0), axis=0)
    return Late(rank, _OWN_WORK[by_activity.argmax()], float(by_activity.max()) * work.shape[1])


def _is_steady(lateness: Seconds, turns: Seconds, deviations: float) -> bool:
    usual = np.median(lateness)
    # The standard error of a median, from the median deviation.
    error = 1.86 * np.median(abs(lateness - usual)) / math.sqrt(len(lateness))
    return len(lateness) >= _LEAST_TURNS and bool(usual > max(_LEAST_SHARE * np.median(turns), deviations * error))


def _adds_up(lateness: Seconds, turns: Seconds, deviations: float) -> bool:
    if lateness.sum() > max(_STALL_S, _STALL_SHARE * turns.sum()):
        return True
    error = lateness.std() / math.sqrt(len(lateness))
    least = max(_LEAST_SHARE * turns.mean(), (deviations + 0.5) * error)
    return len(lateness) >= _LEAST_TURNS and bool(lateness.mean() > least)

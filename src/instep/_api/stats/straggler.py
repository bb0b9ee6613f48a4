"""Tells a rank that is late from one that has only been unlucky.

Bad luck comes in stretches, as when another program takes a core for a while, so one late turn makes the next likely.
So the turns are cut into a few long blocks, and in every one a rank must be at least half as late as it usually is.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from instep._utils.timings import Activity

Seconds = NDArray[np.float64]

_OWN_WORK = [Activity.FORWARD, Activity.BACKWARD, Activity.OPTIMIZER]
_LEAST_SHARE = 0.05  # of a step
_PLAIN_SHARE = 0.5  # however late a rank usually is, no block needs more than half of this
_LEAST_TURNS, _LEAST_BLOCKS = 5, 5
_FEW_TURNS = 28  # one stretch may cover fewer, so they must be late by more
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
    return _find(seconds, np.median) or _find(seconds, np.mean)


def _find(seconds: Seconds, typical: Any) -> Late | None:
    work = seconds[..., _OWN_WORK]
    totals = work.sum(2)
    rank = int(typical(totals - np.median(totals, 0), axis=1).argmax())
    others = np.median(np.delete(totals, rank, 0), 0)
    lateness, turns = totals[rank] - others, others + seconds[rank, :, Activity.TRANSFER]
    has_stalled = typical is np.mean and lateness.sum() > max(_STALL_S, _STALL_SHARE * turns.sum())
    blocks = _LEAST_BLOCKS + int(math.log2(len(seconds)))  # the more ranks, the longer the unluckiest one's stretch
    # The first turn and the last are cut short by the calls of `stats`.
    if not has_stalled and not _is_late_throughout(lateness[1:-1], typical(turns), blocks, typical):
        return None
    by_activity = typical(work[rank] - np.median(np.delete(work, rank, 0), 0), axis=0)
    return Late(rank, _OWN_WORK[by_activity.argmax()], float(by_activity.max()) * work.shape[1])


def _is_late_throughout(lateness: Seconds, turn: float, blocks: int, typical: Any) -> bool:
    if len(lateness) < _LEAST_TURNS:
        return False
    usual = typical(lateness)
    in_best_block = min(map(typical, np.array_split(lateness, min(blocks, len(lateness)))))
    least = _LEAST_SHARE * turn * max(1, _FEW_TURNS / len(lateness))
    return bool(usual > least and in_best_block > min(usual, _PLAIN_SHARE * turn) / 2)

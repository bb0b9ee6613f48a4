"""Says what one stepped gradient is, in terms of the ranks' local gradients.

Averaging keeps the mean over the ranks, and sketches are linear. So whoever does the sync, and
whenever, the mean of the sketches must be the same after it as before.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from instep._checker.analysis.matching import differ
from instep._checker.journal import Line, Local, Stretch

Vectors = NDArray[np.float64]
_ROUNDING = 0.02  # of a gradient's size; bfloat16 keeps within a quarter of this


class Fit(NamedTuple):
    kind: str  # "multiple" of the mean, "one rank", "weighted", "not the mean", "clipped early", "own" or "apart"
    factor: float = 1.0
    shares: tuple[float, ...] = ()  # of each rank, if they are not even
    line: Line | None = None


def near(value: float, target: float) -> bool:
    return math.isclose(value, target, rel_tol=0.01)


def _vectors(sketches: Iterable[bytes], count: int) -> Vectors:
    return np.frombuffer(b"".join(sketches), np.float32).reshape(count, -1).astype(np.float64)


def _size(vectors: Vectors) -> float:
    return math.sqrt(np.vdot(vectors, vectors))


def _as_multiple(found: Vectors, of: Vectors) -> tuple[float, float]:
    """Give the best factor, and the size of what it leaves unexplained."""
    factor = float(np.vdot(found, of) / (np.vdot(of, of) or 1))
    return factor, _size(found - factor * of)


def fit(locals_: Sequence[Local]) -> Fit | None:
    """Fit one step's gradient.

    The result is None if this step can show nothing: the ranks had the same to average, or no finite gradients.
    """
    # One rank may clip more often than the others, to log the norm.
    stretches = list(zip(*(local.stretches for local in locals_), strict=False))
    if all(len({own.expected for own in stretch}) == 1 for stretch in stretches):
        return None
    ends_apart, factor = differ(local.stretches[-1].found for local in locals_), 1.0
    if not ends_apart and (clamped_at := next(filter(None, (local.clamped_at for local in locals_)), None)):
        return Fit("clipped early", line=clamped_at)
    for stretch in stretches:
        expected = _vectors((own.expected for own in stretch), len(stretch))
        found = _vectors((own.found.sketch for own in stretch), len(stretch))
        if not 0 < _size(expected) * _size(found) < math.inf:
            return None
        if ends_apart:
            kept = all(
                _as_multiple(*pair)[1] <= _ROUNDING * _size(pair[0]) for pair in zip(found, expected, strict=True)
            )
            return Fit("own" if kept else "apart")
        if line := _early_clip(stretch, that_cut=True):
            return Fit("clipped early", line=line)
        part = _fit_stretch(expected, found.mean(0))
        if part.kind != "multiple":
            return part
        factor *= part.factor
    idle = next(filter(None, (_early_clip(stretch, that_cut=False) for stretch in stretches)), None)
    return Fit("multiple", factor, line=idle)


def _early_clip(stretch: Sequence[Stretch], that_cut: bool) -> Line | None:
    clips = (own.clip.line for own in stretch if own.clip and own.clip.has_cut == that_cut)
    return next(clips, None) if differ(own.found for own in stretch) else None


def _fit_stretch(expected: Vectors, found: Vectors) -> Fit:
    ranks, mean = len(expected), expected.mean(0)
    factor, rest = _as_multiple(found, mean)
    # Rounding goes with the size of the terms, which can be far above that of their mean.
    allowed = _ROUNDING * abs(factor) * _size(expected) / math.sqrt(ranks)
    if near(factor, 1) and rest <= allowed / 100:
        return Fit("multiple", factor)
    for rank, own in enumerate(expected):
        share, own_rest = _as_multiple(found, own)
        # A single number is a multiple of anything, so there only a plain copy tells.
        is_copy = _size(found - own) < 1e-5 * _size(own) and not near(factor, 1)
        if is_copy or (rest > allowed / 10 and own_rest < min(rest / 20, _ROUNDING * _size(found))):
            return Fit("one rank", share, tuple(float(other == rank) for other in range(ranks)))
    if rest <= allowed:
        return Fit("multiple", factor)
    shares, _, independent, _ = np.linalg.lstsq(expected.T, found, rcond=1e-4)
    if independent == ranks <= len(found) // 2 and _size(found - shares @ expected) < _ROUNDING * _size(found):
        return Fit("weighted", shares=tuple(shares))
    return Fit("not the mean")


def judge_factor(factor: float, locals_: Sequence[Local], is_divided: bool) -> str:
    """Give the finding or note that a multiple of the mean deserves, or "mean" if it deserves none."""
    ranks, passes = len(locals_), max(len(local.losses) for local in locals_)
    weight = weight_of_loss(locals_)
    is_one_term = all(len(loss.weights) == 1 for local in locals_ for loss in local.losses)
    if near(factor, 1):
        # With a total weight of 1, the division is the right one for the accumulated batches.
        if is_divided and not near(weight, 1) and 0 < weight * ranks < passes * 1.01:
            return "loss divided by ranks"
        return "loss divided" if is_one_term and near(weight * ranks, 1) else "mean"
    if near(factor * passes, 1):  # accumulation
        return "divided by ranks or passes" if passes == ranks else "mean"
    if near(factor * weight, 1):  # the loss was divided in advance, or scaled up
        return "mean" if is_one_term or not near(factor, ranks) else "perhaps summed"
    if near(factor, ranks):
        return "summed" if weight > 0.75 and not near(weight * ranks, passes) else "perhaps summed"
    if near(factor * weight, ranks):
        return "summed"
    return "divided twice" if near(factor * ranks, 1) or near(factor * weight * ranks, 1) else "scaled"


def division_of_loss(locals_: Sequence[Local]) -> Line | None:
    """Return the line of a backward whose loss was divided by a number equal to the world size."""
    return next((loss.line for local in locals_ for loss in local.losses if loss.is_divided_by_world_size), None)


def weight_of_loss(locals_: Sequence[Local], all_terms: bool = False) -> float:
    """Give the weight of its heaviest mean over samples, added up over the passes. It is 0 if the loss shows none."""
    terms = [[loss.weights or (0.0,) for loss in local.losses] for local in locals_ if local.losses]
    return statistics.fmean(sum(sum(one) if all_terms else max(one) for one in own) for own in terms)

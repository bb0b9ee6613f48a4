"""Expresses the gradient of one step in terms of the ranks' local gradients.

Averaging keeps the mean over the ranks, and sketches are linear. So whoever does the sync, and whenever, the mean of
the sketches must be the same after it as before.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from instep._checker.analysis.matching import differ
from instep._checker.journal import GradientSegment, Line, LocalGradient

Vectors = NDArray[np.float64]
_ROUNDING = 0.02  # of a gradient's size; bfloat16 keeps within a quarter of this


class GradientFit(NamedTuple):
    """How the gradient of one step relates to the ranks' local gradients."""

    kind: str  # "multiple" of the mean, "one rank", "weighted", "not the mean", "clipped early", "own" or "apart"
    factor: float = 1.0
    rank_weights: tuple[float, ...] = ()  # of each rank, if they are not even
    line: Line | None = None


def near(value: float, target: float) -> bool:
    return math.isclose(value, target, rel_tol=0.01)


def _vectors(sketches: Iterable[bytes], count: int) -> Vectors:
    return np.frombuffer(b"".join(sketches), np.float32).reshape(count, -1).astype(np.float64)


def _norm(vectors: Vectors) -> float:
    return math.sqrt(np.vdot(vectors, vectors))


def _as_multiple(found: Vectors, of: Vectors) -> tuple[float, float]:
    """Return the factor that best turns `of` into `found`, and the norm of the residual."""
    factor = float(np.vdot(found, of) / (np.vdot(of, of) or 1))
    return factor, _norm(found - factor * of)


def fit(locals_: Sequence[LocalGradient]) -> GradientFit | None:
    """Fit one step's gradient.

    The result is None if this step can show nothing: the ranks had the same to average, or no finite gradients.
    """
    # One rank may clip more often than the others, to log the norm.
    segments = list(zip(*(local.segments for local in locals_), strict=False))
    if all(len({own.expected for own in segment}) == 1 for segment in segments):
        return None
    ends_apart, factor = differ(local.segments[-1].found for local in locals_), 1.0
    if not ends_apart and (clamped_at := next(filter(None, (local.clamped_at for local in locals_)), None)):
        return GradientFit("clipped early", line=clamped_at)
    for segment in segments:
        expected = _vectors((own.expected for own in segment), len(segment))
        found = _vectors((own.found.sketch for own in segment), len(segment))
        if not 0 < _norm(expected) * _norm(found) < math.inf:
            return None
        if ends_apart:
            kept = all(
                _as_multiple(*pair)[1] <= _ROUNDING * _norm(pair[0]) for pair in zip(found, expected, strict=True)
            )
            return GradientFit("own" if kept else "apart")
        if line := _early_clip(segment, that_cut=True):
            return GradientFit("clipped early", line=line)
        segment_fit = _fit_segment(expected, found.mean(0))
        if segment_fit.kind != "multiple":
            return segment_fit
        factor *= segment_fit.factor
    idle = next(filter(None, (_early_clip(segment, that_cut=False) for segment in segments)), None)
    return GradientFit("multiple", factor, line=idle)


def _early_clip(segment: Sequence[GradientSegment], that_cut: bool) -> Line | None:
    """Return the line of a clipping that was applied while the ranks' gradients still differed."""
    clips = (own.clip.line for own in segment if own.clip and own.clip.has_cut == that_cut)
    return next(clips, None) if differ(own.found for own in segment) else None


def _fit_segment(expected: Vectors, found: Vectors) -> GradientFit:
    ranks, mean = len(expected), expected.mean(0)
    factor, rest = _as_multiple(found, mean)
    # Rounding goes with the size of the terms, which can be far above that of their mean.
    allowed = _ROUNDING * abs(factor) * _norm(expected) / math.sqrt(ranks)
    if near(factor, 1) and rest <= allowed / 100:
        return GradientFit("multiple", factor)
    for rank, own in enumerate(expected):
        weight_of_rank, own_rest = _as_multiple(found, own)
        # A single number is a multiple of anything, so there only a plain copy tells.
        is_copy = _norm(found - own) < 1e-5 * _norm(own) and not near(factor, 1)
        if is_copy or (rest > allowed / 10 and own_rest < min(rest / 20, _ROUNDING * _norm(found))):
            return GradientFit("one rank", weight_of_rank, tuple(float(other == rank) for other in range(ranks)))
    if rest <= allowed:
        return GradientFit("multiple", factor)
    rank_weights, _, independent, _ = np.linalg.lstsq(expected.T, found, rcond=1e-4)
    if independent == ranks <= len(found) // 2 and _norm(found - rank_weights @ expected) < _ROUNDING * _norm(found):
        return GradientFit("weighted", rank_weights=tuple(rank_weights))
    return GradientFit("not the mean")


def judge_factor(factor: float, locals_: Sequence[LocalGradient], is_divided: bool) -> str:
    """Return the finding or note that a multiple of the mean deserves, or "mean" if it deserves none."""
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


def division_of_loss(locals_: Sequence[LocalGradient]) -> Line | None:
    """Return the line of a backward whose loss was divided by a number equal to the world size."""
    return next((loss.line for local in locals_ for loss in local.losses if loss.is_divided_by_world_size), None)


def weight_of_loss(locals_: Sequence[LocalGradient], all_terms: bool = False) -> float:
    """Return the weight of the loss's heaviest mean over samples, summed over the backward passes, or 0."""
    terms = [[loss.weights or (0.0,) for loss in local.losses] for local in locals_ if local.losses]
    return statistics.fmean(sum(sum(one) if all_terms else max(one) for one in own) for own in terms)

"""Compares the gradient that each parameter stepped on with the mean of the ranks' local ones, over all steps."""

from __future__ import annotations

import math
import statistics
from typing import NamedTuple

from instep._checker.analysis.causes import CAUSES
from instep._checker.analysis.findings import FindingSet
from instep._checker.analysis.gradients import fitting
from instep._checker.analysis.gradients.fitting import GradientFit, near
from instep._checker.analysis.matching import Key, MatchedStep, Snapshots, any_of
from instep._checker.journal import Line, LocalGradient, Symptom
from instep._utils.errors import format_ranks, pluralise

# These need not show at most steps: a clipping may seldom cut.
_ONCE_IS_ENOUGH = ("clipped early", "gather")
_RIGHT = ("mean", "scaled", "loss divided", "divided by ranks or passes", "perhaps summed", "idle clip")
_SILENT = ("mean", "scaled", "compressed", "reported")


class StepJudgement(NamedTuple):
    """The judgement of one parameter's gradient at one step."""

    cause: str
    line: Line
    fit: GradientFit
    step: MatchedStep
    snapshots: Snapshots


def compare(steps: list[MatchedStep], found: FindingSet, suspects_divisions: bool) -> dict[Key, str]:
    """Add the findings.

    Return "averaged", "compressed" or "other" for each parameter whose local gradients differed.
    """
    outcomes: dict[Key, list[StepJudgement]] = {}
    for step in steps:
        for key, snapshots in step.parameters.items():
            if outcome := _outcome(step, snapshots, suspects_divisions):
                outcomes.setdefault(key, []).append(outcome)
    verdicts = {key: _verdict(own) for key, own in outcomes.items()}
    # Under DDP, a factor on some parameters of a model is a rate of their own.
    right = {any_of(cases[0].snapshots).owner for cause, cases in verdicts.values() if cause == "mean"} - {""}
    for key, (cause, cases) in verdicts.items():
        first, snapshot = cases[0], any_of(cases[0].snapshots)
        if cause in ("summed", "divided twice") and snapshot.owner in right and snapshot.reduced_at is None:
            cause = "not the mean"
        if cause not in _SILENT:
            evidence = (
                f"It shows at {len(cases)} of {pluralise(len(outcomes[key]), 'step')}, first at {first.step.when}."
            )
            found.add(Symptom(cause, first.line, (snapshot.name,), _detail(first)), first.snapshots, evidence)
    return {
        key: "averaged" if cause in _RIGHT else cause if cause == "compressed" else "other"
        for key, (cause, _) in verdicts.items()
    }


def _outcome(step: MatchedStep, snapshots: Snapshots, suspects_divisions: bool) -> StepJudgement | None:
    snapshot, locals_ = any_of(snapshots), [snapshot.local for snapshot in snapshots.values() if snapshot.local]
    is_whole = len(locals_) == (len(snapshot.peers) or step.first["world"]) > 1
    if not is_whole or not any(local.losses for local in locals_) or (fit := fitting.fit(locals_)) is None:
        return None
    line, gather = snapshot.reduced_at or step.first["line"], step.first["gather"]
    if fit.kind in ("own", "apart"):
        by_hook = all(one.suspect and one.suspect.cause == "hook" for one in snapshots.values())
        cause = "reported" if not by_hook else "hook" if fit.kind == "own" else "hook leaves apart"
    elif fit.kind != "multiple":
        cause, line = fit.kind, fit.line or line
        if cause in ("not the mean", "weighted") and snapshot.has_hook:
            cause = "compressed"
    elif gather:
        cause, line = _judge_gather(gather, step, fit, locals_), gather.line
    else:
        divided_at = fitting.division_of_loss(locals_) if suspects_divisions else None
        cause = fitting.judge_factor(fit.factor, locals_, is_divided=divided_at is not None)
        if cause == "loss divided by ranks":
            line = divided_at or line
        elif fit.line and cause in _SILENT:
            cause, line = "idle clip", fit.line
    return StepJudgement(cause, line, fit, step, snapshots)


def _judge_gather(gather: Symptom, step: MatchedStep, fit: GradientFit, locals_: list[LocalGradient]) -> str:
    """Judge a step whose loss used a gather without gradients.

    If all ranks compute one loss, each has its own term of the gradient, and their sum is right.
    """
    losses = [entry["loss"] for entry in step.entries.values()]
    if not all(math.isclose(loss, losses[0], rel_tol=1e-4) for loss in losses):
        return gather.cause
    weights = [fitting.weight_of_loss(locals_, all_terms) for all_terms in (False, True)]
    if any(near(fit.factor * weight, len(locals_)) for weight in (1, *weights)):
        return "mean"
    return gather.cause if any(weights) else "perhaps a gather"


def _verdict(outcomes: list[StepJudgement]) -> tuple[str, list[StepJudgement]]:
    """Return one parameter's cause, and the steps that show it. One step may fit a cause by chance, so most must."""
    cases: dict[str, list[StepJudgement]] = {}
    for outcome in outcomes:
        cases.setdefault(outcome.cause, []).append(outcome)
    if cause := next((cause for cause in _ONCE_IS_ENOUGH if cause in cases), None):
        return cause, cases[cause]
    if _is_clipped_by_hand(cases.get("weighted", [])):
        return "clipped early by hand", cases["weighted"]
    if "hook leaves apart" in cases or ("hook" in cases and len(cases) > 1):
        return "hook leaves apart", [*cases.get("hook", ()), *cases.get("hook leaves apart", ())]
    cause, most = max(cases.items(), key=lambda item: len(item[1]))
    return "scaled" if cause in CAUSES and 2 * len(most) < len(outcomes) else cause, most


def _is_clipped_by_hand(weighted: list[StepJudgement]) -> bool:
    """Say whether the rank that counts least is cut to one norm at each step: its own, or that of all gradients."""
    if len(weighted) < 3:
        return False
    rank_weights, own_norms, total_norms = [], [], []
    for outcome in weighted:
        rank_weight, rank = min(zip(outcome.fit.rank_weights, outcome.snapshots, strict=True))
        rank_weights.append(rank_weight)
        own_norms.append(rank_weight * (local.norm if (local := outcome.snapshots[rank].local) else 0))
        total_norms.append(rank_weight * outcome.step.entries[rank]["norm"])
    return min(map(_spread, (own_norms, total_norms))) < min(0.005, _spread(rank_weights) / 10)


def _spread(values: list[float]) -> float:
    """Return the standard deviation as a fraction of the mean."""
    return statistics.pstdev(values) / mean if 0 < (mean := statistics.fmean(values)) < math.inf else math.inf


def _detail(outcome: StepJudgement) -> str:
    if outcome.fit.kind == "one rank":
        return format_ranks(
            rank for rank, rank_weight in zip(outcome.snapshots, outcome.fit.rank_weights, strict=True) if rank_weight
        )
    return ", ".join(f"{rank_weight:.2g}" for rank_weight in outcome.fit.rank_weights) or f"{outcome.fit.factor:.3g}"

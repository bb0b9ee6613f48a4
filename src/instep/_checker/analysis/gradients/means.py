"""Holds each parameter's stepped gradients against the mean of the local ones, over all steps."""

from __future__ import annotations

import math
import statistics
from typing import NamedTuple

from instep._checker.analysis.causes import CAUSES
from instep._checker.analysis.findings import Found
from instep._checker.analysis.gradients import fitting
from instep._checker.analysis.gradients.fitting import Fit, near
from instep._checker.analysis.matching import Key, Readings, Step, any_of
from instep._checker.journal import Line, Local, Symptom
from instep._utils.errors import counted, name_ranks

# These need not show at most steps: a clipping may seldom cut.
_ONCE_IS_ENOUGH = ("clipped early", "gather")
_RIGHT = ("mean", "scaled", "loss divided", "divided by ranks or passes", "perhaps summed", "idle clip")
_SILENT = ("mean", "scaled", "compressed", "reported")


class Outcome(NamedTuple):
    """Of one parameter at one step."""

    cause: str
    line: Line
    fit: Fit
    step: Step
    readings: Readings


def compare(steps: list[Step], found: Found, suspects_divisions: bool) -> dict[Key, str]:
    """Returns, for each parameter whose local gradients differed: "averaged", "compressed" or "other"."""
    outcomes: dict[Key, list[Outcome]] = {}
    for step in steps:
        for key, readings in step.parameters.items():
            if outcome := _outcome(step, readings, suspects_divisions):
                outcomes.setdefault(key, []).append(outcome)
    verdicts = {key: _verdict(own) for key, own in outcomes.items()}
    # Under DDP, a factor on some parameters of a model is a rate of their own.
    right = {any_of(cases[0].readings).owner for cause, cases in verdicts.values() if cause == "mean"} - {""}
    for key, (cause, cases) in verdicts.items():
        first, reading = cases[0], any_of(cases[0].readings)
        if cause in ("summed", "divided twice") and reading.owner in right and reading.reduced_at is None:
            cause = "not the mean"
        if cause not in _SILENT:
            evidence = f"It shows at {len(cases)} of {counted(len(outcomes[key]), 'step')}, first at {first.step.when}."
            found.add(Symptom(cause, first.line, (reading.name,), _detail(first)), first.readings, evidence)
    return {
        key: "averaged" if cause in _RIGHT else cause if cause == "compressed" else "other"
        for key, (cause, _) in verdicts.items()
    }


def _outcome(step: Step, readings: Readings, suspects_divisions: bool) -> Outcome | None:
    reading, locals_ = any_of(readings), [reading.local for reading in readings.values() if reading.local]
    is_whole = len(locals_) == (len(reading.peers) or step.first["world"]) > 1
    if not is_whole or not any(local.losses for local in locals_) or (fit := fitting.fit(locals_)) is None:
        return None
    line, gather = reading.reduced_at or step.first["line"], step.first["gather"]
    if fit.kind in ("own", "apart"):
        by_hook = all(one.suspect and one.suspect.cause == "hook" for one in readings.values())
        cause = "reported" if not by_hook else "hook" if fit.kind == "own" else "hook leaves apart"
    elif fit.kind != "multiple":
        cause, line = fit.kind, fit.line or line
        if cause in ("not the mean", "weighted") and reading.has_hook:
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
    return Outcome(cause, line, fit, step, readings)


def _judge_gather(gather: Symptom, step: Step, fit: Fit, locals_: list[Local]) -> str:
    """If all ranks compute one loss, each has its own share of the gradient, and their sum is right."""
    losses = [entry["loss"] for entry in step.entries.values()]
    if not all(math.isclose(loss, losses[0], rel_tol=1e-4) for loss in losses):
        return gather.cause
    weights = [fitting.weight_of_loss(locals_, all_terms) for all_terms in (False, True)]
    if any(near(fit.factor * weight, len(locals_)) for weight in (1, *weights)):
        return "mean"
    return gather.cause if any(weights) else "perhaps a gather"


def _verdict(outcomes: list[Outcome]) -> tuple[str, list[Outcome]]:
    """One step may fit a cause by chance, so most must."""
    cases: dict[str, list[Outcome]] = {}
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


def _is_clipped_by_hand(weighted: list[Outcome]) -> bool:
    """Say whether the rank that counts least is cut to one norm at each step: its own, or that of all gradients."""
    if len(weighted) < 3:
        return False
    shares, own_norms, total_norms = [], [], []
    for outcome in weighted:
        share, rank = min(zip(outcome.fit.shares, outcome.readings, strict=True))
        shares.append(share)
        own_norms.append(share * (local.norm if (local := outcome.readings[rank].local) else 0))
        total_norms.append(share * outcome.step.entries[rank]["norm"])
    return min(map(_spread, (own_norms, total_norms))) < min(0.005, _spread(shares) / 10)


def _spread(values: list[float]) -> float:
    return statistics.pstdev(values) / mean if 0 < (mean := statistics.fmean(values)) < math.inf else math.inf


def _detail(outcome: Outcome) -> str:
    if outcome.fit.kind == "one rank":
        return name_ranks(rank for rank, share in zip(outcome.readings, outcome.fit.shares, strict=True) if share)
    return ", ".join(f"{share:.2g}" for share in outcome.fit.shares) or f"{outcome.fit.factor:.3g}"

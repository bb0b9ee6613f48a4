"""Tells whether the ranks train on the same samples, or with the same random numbers."""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Iterator, Sequence

import numpy as np

from instep._checker.analysis.causes import CAUSES
from instep._checker.analysis.gradients.fitting import Vectors
from instep._checker.analysis.ranks import samples, shifted_batches
from instep._checker.journal import Entry, Journals, Line, Symptom, of_kind
from instep._utils.errors import pluralise

Calls = list[tuple[Entry, ...]]  # for each, the ranks' entries


def _side_by_side(journals: Journals, kind: str) -> Calls:
    own = ([entry for entry in journals[rank] if entry["kind"] == kind] for rank in sorted(journals))
    return list(zip(*own, strict=False))


def _same(calls: Calls, field: str) -> bool:
    known = any(call[0][field] is not None for call in calls)
    return known and all(entry[field] == call[0][field] for call in calls for entry in call)


def compare(journals: Journals, loops: list[list[samples.FirstPass]]) -> Symptom | None:
    """Return the finding or note that the evidence supports best."""
    if len(journals) < 2 or not any(of_kind(journals, "collective")):
        return None
    forwards, backwards = _side_by_side(journals, "forward"), _side_by_side(journals, "backward")
    same_losses, training = _same(backwards, "loss"), [each for each in loops if each[0].trains]
    suspicions = [symptom for each in training for symptom in samples.in_training(each, journals)]
    if suspicions and suspicions[0].cause == "one shard":
        return suspicions[0]
    # Equal outputs with different losses mean different targets. Dropout makes the outputs differ too.
    if _same(forwards, "inputs") and (same_losses or not _same(forwards, "outputs")):
        return Symptom("same data", forwards[0][0]["line"], detail=pluralise(len(forwards), "call"))
    if not forwards and same_losses and not any(entry["gather"] for _, entry in of_kind(journals, "step")):
        return Symptom("same data", backwards[0][0]["line"], detail=pluralise(len(backwards), "call"))
    of_noise = list(_from_rng_states(backwards))
    for symptom in _from_inputs(forwards):
        if of_noise or any(map(samples.are_disjoint, training)):  # so what their inputs have in common is the noise
            cause = "one noise" if symptom.cause in CAUSES else "same noise"
            symptom = Symptom(cause, (of_noise and backwards[0][0]["seeded_at"]) or symptom.line, detail=symptom.detail)
        suspicions.append(symptom)
    suspicions += [*shifted_batches.compare(journals), *of_noise]
    return min(suspicions, key=lambda symptom: symptom.cause not in CAUSES, default=None)


def have_equal_rng_states(journals: Journals) -> bool:
    """Say whether the ranks' RNGs were in the same state at every backward pass."""
    return _same(_side_by_side(journals, "backward"), "random")


def _from_inputs(forwards: Calls) -> Iterator[Symptom]:
    """Find inputs in which two ranks' samples at one position are closer than those at other positions or calls."""
    sites: dict[Line, dict[tuple[int, int], tuple[Vectors, Vectors]]] = {}
    for first, second, *_ in forwards:
        pairs = zip(first["excerpts"], second["excerpts"], strict=False)
        # A mask says little of which sample it belongs to.
        telling = (pair for pair in pairs if pair[0].digest != pair[1].digest and len(np.unique(pair[0].rows)) > 2)
        for one, other in itertools.islice(telling, 1):
            rows = np.array(one.rows), np.array(other.rows)
            if one.shape == other.shape and np.isfinite(rows).all() and _differ_by_noise(*rows):
                sites.setdefault(first["line"], {})[one.digest, other.digest] = rows
    for line, site in sites.items():
        calls = list(site.values())
        to_neighbours = [
            ratio
            for own, other in calls
            if len(own) > 1
            for ratio in _ratios(own, other, [np.roll(own, shift, 0) for shift in (1, -1)])
        ]
        to_next_call = [
            ratio
            for (own, other), (later, _) in itertools.pairwise(calls)
            if own.shape == later.shape
            for ratio in _ratios(own, other, [later])
        ]
        if _mostly_below_one(to_neighbours or to_next_call):
            ratio = statistics.median(to_neighbours or to_next_call)
            # Batches that are laid out alike, with one class in each place, are close to the next call's too.
            cause = "same samples" if _mostly_below_one(to_next_call) or ratio < 0.12 else "perhaps same samples"
            yield Symptom(cause, line, detail=f"their inputs are {ratio:.2g} times as far apart as other samples are")


def _differ_by_noise(one: Vectors, other: Vectors) -> bool:
    """Say whether `other` is no affine function of `one`. Data made up as `x + rank` is meant to differ."""
    terms = np.stack([one.ravel(), np.ones(one.size)], 1)
    rest = other.ravel() - terms @ np.linalg.lstsq(terms, other.ravel(), rcond=None)[0]
    return bool(np.linalg.norm(rest) > 1e-5 * np.linalg.norm(other))


def _ratios(own: Vectors, other: Vectors, unrelated: Sequence[Vectors]) -> list[float]:
    """Return, for each of the other rank's samples, its distance to this rank's over the nearest unrelated one's."""
    gaps = np.linalg.norm(other - own, axis=1)
    baselines = np.min([np.linalg.norm(other - rows, axis=1) for rows in unrelated], axis=0)
    return [float(gap / baseline) if baseline else math.inf for gap, baseline in zip(gaps, baselines, strict=True)]


def _mostly_below_one(ratios: list[float]) -> bool:
    """Say whether too many ratios are below one for chance.

    For unrelated samples, half are at most. This asks for four standard deviations more.
    """
    count = sum(ratio < 1 for ratio in ratios)
    return count > 0.6 * len(ratios) and count >= len(ratios) / 2 + 2 * math.sqrt(len(ratios))


def _from_rng_states(backwards: Calls) -> Iterator[Symptom]:
    """Find ranks whose RNGs advance at nearly every step, and always alike."""
    states = [call[0]["random"] for call in backwards]
    draws = sum(earlier != later for earlier, later in itertools.pairwise(states))
    # A loader draws once in each epoch.
    if _same(backwards, "random") and draws >= max(2, 0.75 * (len(states) - 1)):
        yield Symptom("same noise", backwards[0][0]["line"])

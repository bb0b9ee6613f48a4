"""Compares the ranks' gradients, learning rates and weights with each other.

A difference between the ranks is the evidence, and each rank's own record gives the cause. So code that syncs in some
way that the probe does not know raises no alarm.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence

from instep._checker.analysis.findings import FindingSet
from instep._checker.analysis.gradients import resumes
from instep._checker.analysis.matching import Key, MatchedStep, Snapshots, any_of, differ
from instep._checker.journal import Journals, Line, Symptom, TensorSummary, before
from instep._utils.errors import format_ranks

_UNWRAPPED = ("never wrapped", "in no module")
_LOCAL_BY_CHOICE = ("no_sync", *_UNWRAPPED)


def _gap(parameters: Iterable[Sequence[TensorSummary | None]]) -> tuple[float, float]:
    """Return the largest distance to the first rank, and the largest norm, over these parameters together."""
    gaps, sizes = [], []
    for summaries in parameters:
        zeros = bytes(max(len(summary.sketch) if summary else 0 for summary in summaries))
        sketches = [memoryview(summary.sketch if summary else zeros).cast("f") for summary in summaries]
        gaps.append(max(math.dist(sketches[0], other) for other in sketches))
        sizes.append(max(math.hypot(*sketch) for sketch in sketches))
    return math.hypot(*gaps), math.hypot(*sizes)


def _describe_gap(parameters: Iterable[Sequence[TensorSummary | None]]) -> str:
    """Describe how far apart the ranks' tensors are."""
    gap, size = _gap(parameters)
    if not math.isfinite(gap + size):
        return "apart, and not finite on some rank"
    if not gap:
        return "a rounding error apart"
    return f"about {gap:.2g} apart (L2 norm, {float(f'{gap / size * 100:.2g}'):g}% of their size)"


def averaged_as_weights(steps: Iterable[MatchedStep]) -> set[Key]:
    """Find the parameters that differed after one step, and before the next had one new value on all ranks."""
    last: dict[Key, set[int]] = {}
    found = set()
    for step in steps:
        for key, snapshots in step.parameters.items():
            before_step, after_last_step = (
                {snapshot.weight_before for snapshot in snapshots.values()},
                last.get(key, set()),
            )
            is_one_new_value = len(before_step) == 1 and before_step.isdisjoint({None, *after_last_step})
            if len(snapshots) > 1 and len(after_last_step) > 1 and is_one_new_value:
                found.add(key)
            last[key] = {snapshot.weight.digest for snapshot in snapshots.values()}
    return found


class ReplicaComparison:
    """Compares the steps in order, and remembers which differences already have a cause."""

    def __init__(self, found: FindingSet, journals: Journals, averaged_as_weights: set[Key]) -> None:
        self._found, self._journals, self._averaged_as_weights = found, journals, averaged_as_weights
        self._same_data = bool(found.because_of("same data"))
        self._explained: set[str] = set()
        self._sharded: dict[Line, bool] = {}  # by the step's line, as its first step showed
        self._has_drifted = self._local_gradients = False

    def add_step(self, step: MatchedStep) -> None:
        self._compare_gradients(step)
        if not self._has_drifted:
            self._compare_rates(step)
        if not self._has_drifted:
            self._compare_weights(step)

    def _compare_gradients(self, step: MatchedStep) -> None:
        blamed: dict[tuple[str, Line], list[tuple[int, Symptom, Snapshots]]] = {}
        proven = set()
        for (key, peers), snapshots in step.parameters.items():
            differs = differ(snapshot.gradient for snapshot in snapshots.values())
            self._explained |= {key} if differs else set()
            for rank, snapshot in snapshots.items():
                if (suspect := snapshot.suspect) and (differs or snapshot.unsynced):
                    if suspect.cause in _LOCAL_BY_CHOICE and (key, peers) in self._averaged_as_weights:
                        suspect = suspect._replace(cause="local SGD")
                    blamed.setdefault(key_of_blame := (suspect.cause, suspect.line), []).append(
                        (rank, suspect, snapshots)
                    )
                    # Equal gradients clear a suspect, unless there was nothing to tell them apart.
                    if differs or self._same_data or len(snapshots) == 1:
                        proven.add(key_of_blame)
        blamed = {key_of_blame: cases for key_of_blame, cases in blamed.items() if key_of_blame in proven}
        # Clipping spreads one local gradient over all the others, which then look edited.
        self._local_gradients |= any(cause != "edited" for cause, _ in blamed)
        for (cause, _), cases in blamed.items():
            # What a hook leaves different is judged against the local gradients.
            if cause not in ("reported", "hook") and not (cause == "edited" and self._local_gradients):
                symptom = cases[0][1]._replace(parameters=tuple(snapshots[rank].name for rank, _, snapshots in cases))
                groups = list({id(snapshots): snapshots for *_, snapshots in cases}.values())
                if cause in _UNWRAPPED and symptom.line not in self._sharded:
                    self._sharded[symptom.line] = self._may_be_sharded(step, groups)
                if cause in _UNWRAPPED and self._sharded[symptom.line]:
                    symptom = symptom._replace(cause="perhaps sharded")
                self._found.add(symptom, (rank for rank, *_ in cases), self._evidence(groups, step.when))

    @staticmethod
    def _evidence(groups: list[Snapshots], when: str) -> str:
        gradients = [[snapshot.gradient for snapshot in snapshots.values()] for snapshots in groups]
        if not any(map(differ, gradients)):
            return f"At {when}, no reduction had touched them."
        weights = [[snapshot.weight for snapshot in snapshots.values()] for snapshots in groups]
        after = f" After it, the weights are {_describe_gap(weights)}." if any(map(differ, weights)) else ""
        return f"At {when}, the ranks' gradients are {_describe_gap(gradients)}.{after}"

    def _compare_rates(self, step: MatchedStep) -> None:
        users: dict[str, list[int]] = {}
        for rank, entry in step.entries.items():
            users.setdefault(", ".join(map(repr, entry["rates"])), []).append(rank)
        if len(users) > 1:
            detail = "; ".join(f"{rates} on {format_ranks(ranks)}" for rates, ranks in users.items())
            trained = [snapshots for snapshots in step.parameters.values() if any_of(snapshots).gradient]
            symptom = Symptom("rates", self._last_schedule(step) or step.first["line"], detail=detail)
            self._report_drift(step, symptom, trained, f"The learning rates first differ at {step.when}.")

    def _last_schedule(self, step: MatchedStep) -> Line | None:
        """Return the line of the latest scheduler step, on the rank that has made the most."""
        so_far = (before(self._journals[rank], entry) for rank, entry in step.entries.items())
        lines = max(([each["line"] for each in entries if each["kind"] == "schedule"] for entries in so_far), key=len)
        return lines[-1] if lines else None

    def _may_be_sharded(self, step: MatchedStep, groups: list[Snapshots]) -> bool:
        """Say whether each rank has weights of its own from the start, and feeds them all ranks' samples."""
        for rank, entry in step.entries.items():
            calls = [each["call"] for each in before(self._journals[rank], entry) if each["kind"] == "collective"]
            if not any("gather" in call or "all_to_all" in call for call in calls):
                return False
        gap, size = _gap([snapshot.weight for snapshot in snapshots.values()] for snapshots in groups)
        return gap > size / 2

    def _compare_weights(self, step: MatchedStep) -> None:
        drifted = [
            snapshots
            for (key, _), snapshots in step.parameters.items()
            if key not in self._explained and differ(snapshot.weight for snapshot in snapshots.values())
            # An average of weights that have already diverged has no gradient, and diverges with them.
            if not self._explained or any(snapshot.gradient for snapshot in snapshots.values())
        ]
        if drifted:
            gap = _describe_gap([snapshot.weight for snapshot in snapshots.values()] for snapshots in drifted)
            symptom = Symptom("weights after join" if step.first["joins"] else "weights", step.first["line"])
            self._report_drift(step, symptom, drifted, f"After {step.when}, the weights are {gap}.")

    def _report_drift(self, step: MatchedStep, symptom: Symptom, groups: list[Snapshots], evidence: str) -> None:
        self._has_drifted = True
        names = tuple(any_of(snapshots).name for snapshots in groups)
        symptom = (resumes.behind_drift(self._journals, step) or symptom)._replace(parameters=names)
        self._found.add(symptom, itertools.chain(*groups), evidence)

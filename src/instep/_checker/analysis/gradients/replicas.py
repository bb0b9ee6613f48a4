"""Compares the ranks with each other.

A difference between the ranks is the evidence, and each rank's own account gives the cause. So
code that syncs in some way that the probe does not know raises no alarm.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence

from instep._checker.analysis.findings import Found
from instep._checker.analysis.gradients import resumes
from instep._checker.analysis.matching import Key, Readings, Step, any_of, differ
from instep._checker.journal import Journals, Line, Summary, Symptom, before
from instep._utils.errors import name_ranks

_UNWRAPPED = ("never wrapped", "in no module")
_LOCAL_BY_CHOICE = ("no_sync", *_UNWRAPPED)


def _gap(parameters: Iterable[Sequence[Summary | None]]) -> tuple[float, float]:
    """Give the widest gap to the first rank, and the largest size, over these parameters together."""
    gaps, sizes = [], []
    for summaries in parameters:
        zeros = bytes(max(len(summary.sketch) if summary else 0 for summary in summaries))
        sketches = [memoryview(summary.sketch if summary else zeros).cast("f") for summary in summaries]
        gaps.append(max(math.dist(sketches[0], other) for other in sketches))
        sizes.append(max(math.hypot(*sketch) for sketch in sketches))
    return math.hypot(*gaps), math.hypot(*sizes)


def _apart(parameters: Iterable[Sequence[Summary | None]]) -> str:
    gap, size = _gap(parameters)
    if not math.isfinite(gap + size):
        return "apart, and not finite on some rank"
    if not gap:
        return "a rounding error apart"
    return f"about {gap:.2g} apart (L2 norm, {float(f'{gap / size * 100:.2g}'):g}% of their size)"


def averaged_as_weights(steps: Iterable[Step]) -> set[Key]:
    """Find the parameters that a step left apart, and that the next found equal, though no one rank's had won."""
    last: dict[Key, set[int]] = {}
    found = set()
    for step in steps:
        for key, readings in step.parameters.items():
            before_it, after_the_last = {reading.weight_before for reading in readings.values()}, last.get(key, set())
            is_one_new_value = len(before_it) == 1 and before_it.isdisjoint({None, *after_the_last})
            if len(readings) > 1 and len(after_the_last) > 1 and is_one_new_value:
                found.add(key)
            last[key] = {reading.weight.digest for reading in readings.values()}
    return found


class Comparison:
    """Goes through the steps in order, and remembers which differences already have a cause."""

    def __init__(self, found: Found, journals: Journals, averaged_as_weights: set[Key]) -> None:
        self._found, self._journals, self._averaged_as_weights = found, journals, averaged_as_weights
        self._same_data = bool(found.because_of("same data"))
        self._explained: set[str] = set()
        self._sharded: dict[Line, bool] = {}  # by the step's line, as its first turn had it
        self._has_drifted = self._local_gradients = False

    def take(self, step: Step) -> None:
        self._compare_gradients(step)
        if not self._has_drifted:
            self._compare_rates(step)
        if not self._has_drifted:
            self._compare_weights(step)

    def _compare_gradients(self, step: Step) -> None:
        blamed: dict[tuple[str, Line], list[tuple[int, Symptom, Readings]]] = {}
        proven = set()
        for (key, peers), readings in step.parameters.items():
            differs = differ(reading.gradient for reading in readings.values())
            self._explained |= {key} if differs else set()
            for rank, reading in readings.items():
                if (suspect := reading.suspect) and (differs or reading.unsynced):
                    if suspect.cause in _LOCAL_BY_CHOICE and (key, peers) in self._averaged_as_weights:
                        suspect = suspect._replace(cause="local SGD")
                    blamed.setdefault(charge := (suspect.cause, suspect.line), []).append((rank, suspect, readings))
                    # Equal gradients clear a suspect, unless there was nothing to tell them apart.
                    if differs or self._same_data or len(readings) == 1:
                        proven.add(charge)
        blamed = {charge: cases for charge, cases in blamed.items() if charge in proven}
        # Clipping spreads one local gradient over all the others, which then look edited.
        self._local_gradients |= any(cause != "edited" for cause, _ in blamed)
        for (cause, _), cases in blamed.items():
            # What a hook leaves different is judged against the local gradients.
            if cause not in ("reported", "hook") and not (cause == "edited" and self._local_gradients):
                symptom = cases[0][1]._replace(parameters=tuple(readings[rank].name for rank, _, readings in cases))
                members = list({id(readings): readings for *_, readings in cases}.values())
                if cause in _UNWRAPPED and symptom.line not in self._sharded:
                    self._sharded[symptom.line] = self._may_be_sharded(step, members)
                if cause in _UNWRAPPED and self._sharded[symptom.line]:
                    symptom = symptom._replace(cause="perhaps sharded")
                self._found.add(symptom, (rank for rank, *_ in cases), self._evidence(members, step.when))

    @staticmethod
    def _evidence(members: list[Readings], when: str) -> str:
        gradients = [[reading.gradient for reading in readings.values()] for readings in members]
        if not any(map(differ, gradients)):
            return f"At {when}, no reduction had touched them."
        weights = [[reading.weight for reading in readings.values()] for readings in members]
        after = f" After it, the weights are {_apart(weights)}." if any(map(differ, weights)) else ""
        return f"At {when}, the ranks' gradients are {_apart(gradients)}.{after}"

    def _compare_rates(self, step: Step) -> None:
        users: dict[str, list[int]] = {}
        for rank, entry in step.entries.items():
            users.setdefault(", ".join(map(repr, entry["rates"])), []).append(rank)
        if len(users) > 1:
            detail = "; ".join(f"{rates} on {name_ranks(ranks)}" for rates, ranks in users.items())
            trained = [readings for readings in step.parameters.values() if any_of(readings).gradient]
            symptom = Symptom("rates", self._last_schedule(step) or step.first["line"], detail=detail)
            self._report_drift(step, symptom, trained, f"The learning rates first differ at {step.when}.")

    def _last_schedule(self, step: Step) -> Line | None:
        """The latest step of a scheduler, on the rank that has made the most."""
        so_far = (before(self._journals[rank], entry) for rank, entry in step.entries.items())
        lines = max(([each["line"] for each in entries if each["kind"] == "schedule"] for entries in so_far), key=len)
        return lines[-1] if lines else None

    def _may_be_sharded(self, step: Step, members: list[Readings]) -> bool:
        """Say whether each rank has weights of its own from the start, and feeds them all ranks' samples."""
        for rank, entry in step.entries.items():
            calls = [each["call"] for each in before(self._journals[rank], entry) if each["kind"] == "collective"]
            if not any("gather" in call or "all_to_all" in call for call in calls):
                return False
        gap, size = _gap([reading.weight for reading in readings.values()] for readings in members)
        return gap > size / 2

    def _compare_weights(self, step: Step) -> None:
        drifted = [
            readings
            for (key, _), readings in step.parameters.items()
            if key not in self._explained and differ(reading.weight for reading in readings.values())
            # An average of weights that have already parted has no gradient, and parts with them.
            if not self._explained or any(reading.gradient for reading in readings.values())
        ]
        if drifted:
            gap = _apart([reading.weight for reading in readings.values()] for readings in drifted)
            symptom = Symptom("weights after join" if step.first["joins"] else "weights", step.first["line"])
            self._report_drift(step, symptom, drifted, f"After {step.when}, the weights are {gap}.")

    def _report_drift(self, step: Step, symptom: Symptom, members: list[Readings], evidence: str) -> None:
        self._has_drifted = True
        names = tuple(any_of(readings).name for readings in members)
        symptom = (resumes.behind_drift(self._journals, step) or symptom)._replace(parameters=names)
        self._found.add(symptom, itertools.chain(*members), evidence)

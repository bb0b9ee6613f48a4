"""Turns the ranks' journals into findings. These are pure functions.

A difference between the ranks is the evidence, and each rank's own account gives the cause. So
code that syncs in some way that the probe does not know raises no alarm.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from instep._base.errors import counted, name_ranks
from instep._check import collectives
from instep._check.collectives import Journals
from instep._check.findings import CAUSES, Finding
from instep._check.journal import Entry, Reading, Summary, Symptom

# By key and peers, each rank's reading.
_Parameters = dict[tuple[str, tuple[int, ...]], dict[int, Reading]]


class _Findings(dict[tuple[str, str, int], Finding]):
    def add(self, symptom: Symptom, ranks: Iterable[int], evidence: str = "") -> None:
        cause, (file, number) = CAUSES[symptom["cause"]], symptom["line"]
        finding = self.setdefault((cause.code, file, number), Finding(cause, (file, number), symptom["detail"]))
        finding.evidence = finding.evidence or evidence
        finding.ranks.update(ranks)
        finding.parameters.update(dict.fromkeys(symptom["parameters"]))


def analyse(journals: Journals, stalled: bool) -> list[Finding]:
    """`stalled` says that the ranks had stood still for a while when their time was up."""
    mismatches = []
    for parting in list(collectives.partings(journals)):
        fates = {collectives.fate(journals.get(rank, ())) for rank in parting.absent}
        if parting.is_conflict or fates == {"gone"} or (stalled and not fates & {"failed", "parked"}):
            mismatches.append(collectives.explain(parting, journals))
        if parting.is_conflict:  # whatever came after it is garbage
            journals = {rank: _before(entries, parting.calls.get(rank)) for rank, entries in journals.items()}
    found = _Findings()
    for rank, entry in _of_kind(journals, "finding"):
        found.add(entry["symptom"], [rank])
    same_data = _same_data(journals)
    comparison = _Comparison(found, same_data is not None)
    for step in _matched_steps(journals):
        comparison.take(step)
    if same_data is not None:
        found.add(same_data, journals)
    # A rank that keeps out of DDP's reduction leaves the others waiting for it.
    keeps_out = [f for f in found.values() if f.cause in (CAUSES["bypass"], CAUSES["unused"], CAUSES["untracked"])]
    if any(len(finding.ranks) < len(journals) for finding in keeps_out):
        mismatches = []
    return [*found.values(), *mismatches[:1]]


def _before(entries: Sequence[Entry], last: Entry | None) -> list[Entry]:
    return list(itertools.takewhile(lambda entry: entry is not last, entries))


def _of_kind(journals: Journals, kind: str) -> Iterator[tuple[int, Entry]]:
    return ((rank, entry) for rank in sorted(journals) for entry in journals[rank] if entry["kind"] == kind)


def _matched_steps(journals: Journals) -> list[dict[int, Entry]]:
    """A step's `optimizer` also tells after how many reductions it came, so a skipped step shifts no other."""
    seen: Counter[tuple[int, str]] = Counter()
    steps: dict[tuple[str, int], dict[int, Entry]] = {}
    for rank, entry in _of_kind(journals, "step"):
        seen[rank, entry["optimizer"]] += 1
        steps.setdefault((entry["optimizer"], seen[rank, entry["optimizer"]]), {})[rank] = entry
    return sorted(steps.values(), key=lambda step: max(entry["number"] for entry in step.values()))


def _same_data(journals: Journals) -> Symptom | None:
    def series(kind: str, field: str) -> list[tuple[object, ...]]:
        own = ([entry[field] for entry in entries if entry["kind"] == kind] for entries in journals.values())
        return list(zip(*own, strict=False))

    def same(rows: list[tuple[object, ...]]) -> bool:
        return any(row[0] is not None for row in rows) and all(len(set(row)) == 1 for row in rows)

    inputs, same_losses = series("forward", "inputs"), same(series("backward", "loss"))
    # Equal outputs with different losses mean different targets. Dropout makes the outputs differ too.
    identical = same(inputs) and (same_losses or not same(series("forward", "outputs"))) if inputs else same_losses
    if len(journals) < 2 or not identical or not any(_of_kind(journals, "collective")):
        return None
    _, first = next(_of_kind(journals, "forward" if inputs else "backward"))
    detail = f"in {counted(len(inputs or series('backward', 'loss')), 'call')} out of as many"
    return Symptom(cause="same data", line=first["line"], parameters=[], detail=detail)


def _differ(summaries: Sequence[Summary | None]) -> bool:
    return len({summary and summary["digest"] for summary in summaries}) > 1


def _apart(parameters: Iterable[Sequence[Summary | None]]) -> str:
    """The widest gap to the first rank, over these parameters together."""
    gaps, sizes = [], []
    for summaries in parameters:
        width = max(len(summary["sketch"]) if summary else 0 for summary in summaries)
        sketches = [summary["sketch"] if summary else [0.0] * width for summary in summaries]
        gaps.append(max(math.dist(sketches[0], other) for other in sketches))
        sizes.append(max(math.hypot(*sketch) for sketch in sketches))
    gap, size = math.hypot(*gaps), math.hypot(*sizes)
    if not math.isfinite(gap + size):
        return "apart, and not finite on some rank"
    if not gap:
        return "a rounding error apart"
    return f"about {gap:.2g} apart (L2 norm, {float(f'{gap / size * 100:.2g}'):g}% of their size)"


class _Comparison:
    """Goes through the steps in order, and remembers which differences already have a cause."""

    def __init__(self, found: _Findings, same_data: bool) -> None:
        self._found, self._same_data = found, same_data
        self._explained: set[str] = set()
        self._rates_differed = self._drifted = self._local_gradients = False

    def take(self, step: Mapping[int, Entry]) -> None:
        first = next(iter(step.values()))
        when = f"step {first['number']}"
        parameters: _Parameters = {}
        for rank, entry in step.items():
            for key, reading in entry["parameters"].items():
                parameters.setdefault((key, tuple(reading["peers"])), {})[rank] = reading
        self._compare_gradients(parameters, when)
        self._compare_rates(step, when)
        drifted = [
            readings
            for (key, _), readings in parameters.items()
            if key not in self._explained and _differ([reading["weight"] for reading in readings.values()])
            # An average of weights that have already parted has no gradient, and parts with them.
            if not self._explained or any(reading["gradient"] for reading in readings.values())
        ]
        if drifted and not (self._drifted or self._rates_differed):
            self._drifted = True
            names = [next(iter(readings.values()))["name"] for readings in drifted]
            gap = _apart([reading["weight"] for reading in readings.values()] for readings in drifted)
            cause = "weights after join" if first["joins"] else "weights"
            symptom = Symptom(cause=cause, line=first["line"], parameters=names, detail="")
            self._found.add(symptom, itertools.chain(*drifted), f"After {when}, they are {gap}.")

    def _compare_gradients(self, parameters: _Parameters, when: str) -> None:
        blamed: dict[tuple[str, str, int], list[tuple[int, Symptom, dict[int, Reading]]]] = {}
        proven = set()
        for (key, _), readings in parameters.items():
            differ = _differ([reading["gradient"] for reading in readings.values()])
            self._explained |= {key} if differ else set()
            for rank, reading in readings.items():
                if (suspect := reading["suspect"]) and (differ or reading["unsynced"]):
                    blamed.setdefault(charge := (suspect["cause"], *suspect["line"]), []).append(
                        (rank, suspect, readings)
                    )
                    # Equal gradients clear a suspect, unless there was nothing to tell them apart.
                    if differ or self._same_data or len(readings) == 1:
                        proven.add(charge)
        blamed = {charge: cases for charge, cases in blamed.items() if charge in proven}
        # Clipping spreads one local gradient over all the others, which then look edited.
        self._local_gradients |= any(cause != "edited" for cause, *_ in blamed)
        for (cause, *_), cases in blamed.items():
            if cause != "reported" and not (cause == "edited" and self._local_gradients):
                symptom = cases[0][1].copy()
                symptom["parameters"] = [readings[rank]["name"] for rank, _, readings in cases]
                members = list({id(readings): readings for *_, readings in cases}.values())
                self._found.add(symptom, (rank for rank, *_ in cases), self._evidence(members, when))

    @staticmethod
    def _evidence(members: list[dict[int, Reading]], when: str) -> str:
        gradients = [[reading["gradient"] for reading in readings.values()] for readings in members]
        if not any(map(_differ, gradients)):
            return f"At {when}, no reduction had touched them."
        weights = [[reading["weight"] for reading in readings.values()] for readings in members]
        after = f" After it, the weights are {_apart(weights)}." if any(map(_differ, weights)) else ""
        return f"At {when}, the ranks' gradients are {_apart(gradients)}.{after}"

    def _compare_rates(self, step: Mapping[int, Entry], when: str) -> None:
        users: dict[str, list[int]] = {}
        for rank, entry in step.items():
            users.setdefault(", ".join(map(repr, entry["rates"])), []).append(rank)
        if len(users) > 1 and not self._rates_differed:
            self._rates_differed = True
            first = next(iter(step.values()))
            detail = "; ".join(f"{rates} on {name_ranks(ranks)}" for rates, ranks in users.items())
            names = [reading["name"] for reading in first["parameters"].values() if reading["gradient"]]
            symptom = Symptom(cause="rates", line=first["line"], parameters=names, detail=detail)
            self._found.add(symptom, step, f"It first shows at {when}.")

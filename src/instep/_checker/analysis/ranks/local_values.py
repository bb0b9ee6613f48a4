"""Finds what each rank works out from its own data, where one process would have a single value."""

from __future__ import annotations

import math

from instep._checker.analysis.findings import Found
from instep._checker.analysis.matching import Step
from instep._checker.journal import Journals, Line, Loss, Symptom, of_kind
from instep._utils.errors import name_ranks


def compare_metrics(journals: Journals, found: Found) -> None:
    """Compare the metrics of a scheduler that watches for a plateau. The rates part sooner or later."""
    own = ([entry for entry in journals[rank] if entry.get("metric") is not None] for rank in sorted(journals))
    for entries in zip(*own, strict=False):
        if detail := _if_apart({entry["rank"]: entry["metric"] for entry in entries}):
            cause = "local metric in Lightning" if entries[0]["under_lightning"] else "local metric"
            found.add(Symptom(cause, entries[0]["line"], detail=detail), journals)
            return


def local_stop(journals: Journals) -> Symptom | None:
    own = ([entry for entry in journals[rank] if entry["kind"] == "decision"] for rank in sorted(journals))
    for entries in zip(*own, strict=False):
        if len({(entry["stops_at"], entry["asked_at"]) for entry in entries}) > 1:
            break
        for name in entries[0]["values"]:
            if detail := _if_apart({entry["rank"]: entry["values"].get(name, math.nan) for entry in entries}):
                return Symptom("local stop", entries[0]["stops_at"], detail=f"{name} is {detail}")
    return None


def _if_apart(values: dict[int, float]) -> str:
    numbers = values.values()
    if not all(map(math.isfinite, numbers)) or math.isclose(min(numbers), max(numbers), rel_tol=1e-5):
        return ""
    return " and ".join(f"{value:.6g} on {name_ranks([rank])}" for rank, value in values.items())


def compare_buffers(steps: list[Step], found: Found) -> None:
    apart: dict[str, list[Line]] = {}
    for step in steps:
        for name, (_, line) in step.first["buffers"].items():
            if len({entry["buffers"].get(name, (None,))[0] for entry in step.entries.values()}) > 1:
                apart.setdefault(name, []).append(line or step.first["line"])
    if names := tuple(name for name, lines in apart.items() if len(lines) > 1):
        found.add(Symptom("local buffer", apart[names[0]][-1], names), steps[0].entries)


def compare_counts(steps: list[Step], found: Found) -> None:
    """Compare the numbers of the tokens or samples over which each rank's loss is a mean."""
    uneven: list[list[Loss]] = []
    for step in steps:
        readings = next((each for each in step.parameters.values() if all(one.local for one in each.values())), {})
        for losses in zip(*(reading.local.losses for reading in readings.values() if reading.local), strict=False):
            # A script that weighs each rank's loss has seen to it.
            if len({loss.counts for loss in losses}) > 1 and len({loss.weights for loss in losses}) == 1:
                uneven.append(list(losses))
    if len(uneven) >= max(3, len(steps) / 2) and (line := uneven[0][0].line):
        counts = (", ".join(f"{count:g}" for count in loss.counts) or "nothing" for loss in uneven[0])
        found.add(Symptom("uneven counts", line, detail=" and ".join(counts)), steps[0].entries)


def one_device(journals: Journals) -> Symptom | None:
    entries = [entry for _, entry in of_kind(journals, "devices")]
    asked = {(entry["visible"], index) for entry in entries for index in entry["lines"]}
    if len(entries) < max(2, len(journals)) or len(asked) > 1:
        return None
    ((index, line),) = entries[0]["lines"].items()
    return Symptom("one device", line, detail=str(index))


def different_order(journals: Journals) -> Symptom | None:
    """Find a difference in the order of the parameters that DDP takes in.

    It pairs them by their places, and never looks at their names.
    """
    models: dict[tuple[tuple[int, ...], frozenset[str]], dict[int, dict[str, Line]]] = {}
    for rank, entry in of_kind(journals, "order"):
        models.setdefault((tuple(entry["members"]), frozenset(entry["places"])), {}).setdefault(rank, entry["places"])
    for orders in models.values():
        if moved := [names for names in zip(*orders.values(), strict=True) if len(set(names)) > 1]:
            detail = " and ".join(f"{name} on rank {rank}" for rank, name in zip(orders, moved[0], strict=True))
            line = next(iter(orders.values()))[moved[0][0]]
            return Symptom("parameter order", line, tuple(names[0] for names in moved), detail)
    return None

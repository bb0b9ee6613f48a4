"""Finds what each rank works out from its own data, where one process would have a single value."""

from __future__ import annotations

import math

from instep._checker.analysis.findings import FindingSet
from instep._checker.analysis.matching import MatchedStep
from instep._checker.journal import Journals, Line, LossInfo, Symptom, of_kind
from instep._utils.errors import format_ranks


def compare_metrics(journals: Journals, found: FindingSet) -> None:
    """Compare the metrics that the ranks give `ReduceLROnPlateau`. If those differ, so will the learning rates."""
    own = ([entry for entry in journals[rank] if entry.get("metric") is not None] for rank in sorted(journals))
    for entries in zip(*own, strict=False):
        if detail := _if_apart({entry["rank"]: entry["metric"] for entry in entries}):
            cause = "local metric in Lightning" if entries[0]["under_lightning"] else "local metric"
            found.add(Symptom(cause, entries[0]["line"], detail=detail), journals)
            return


def local_stop(journals: Journals) -> Symptom | None:
    """Find early stopping that decides by a value that differs between ranks."""
    own = ([entry for entry in journals[rank] if entry["kind"] == "decision"] for rank in sorted(journals))
    for entries in zip(*own, strict=False):
        if len({(entry["stops_at"], entry["asked_at"]) for entry in entries}) > 1:
            break
        for name in entries[0]["values"]:
            if detail := _if_apart({entry["rank"]: entry["values"].get(name, math.nan) for entry in entries}):
                return Symptom("local stop", entries[0]["stops_at"], detail=f"{name} is {detail}")
    return None


def _if_apart(values: dict[int, float]) -> str:
    """Describe the ranks' values if they differ, and otherwise return ""."""
    numbers = values.values()
    if not all(map(math.isfinite, numbers)) or math.isclose(min(numbers), max(numbers), rel_tol=1e-5):
        return ""
    return " and ".join(f"{value:.6g} on {format_ranks([rank])}" for rank, value in values.items())


def compare_buffers(steps: list[MatchedStep], found: FindingSet) -> None:
    """Add a note on buffers that differ between ranks at several steps."""
    apart: dict[str, list[Line]] = {}
    for step in steps:
        for name, (_, line) in step.first["buffers"].items():
            if len({entry["buffers"].get(name, (None,))[0] for entry in step.entries.values()}) > 1:
                apart.setdefault(name, []).append(line or step.first["line"])
    if names := tuple(name for name, lines in apart.items() if len(lines) > 1):
        found.add(Symptom("local buffer", apart[names[0]][-1], names), steps[0].entries)


def compare_counts(steps: list[MatchedStep], found: FindingSet) -> None:
    """Compare the numbers of the tokens or samples over which each rank's loss is a mean."""
    uneven: list[list[LossInfo]] = []
    for step in steps:
        snapshots = next((each for each in step.parameters.values() if all(one.local for one in each.values())), {})
        for losses in zip(*(snapshot.local.losses for snapshot in snapshots.values() if snapshot.local), strict=False):
            # A script that weighs each rank's loss has seen to it.
            if len({loss.counts for loss in losses}) > 1 and len({loss.weights for loss in losses}) == 1:
                uneven.append(list(losses))
    if len(uneven) >= max(3, len(steps) / 2) and (line := uneven[0][0].line):
        counts = (", ".join(f"{count:g}" for count in loss.counts) or "nothing" for loss in uneven[0])
        found.add(Symptom("uneven counts", line, detail=" and ".join(counts)), steps[0].entries)


def one_device(journals: Journals) -> Symptom | None:
    """Find that all ranks ask for the same GPU."""
    entries = [entry for _, entry in of_kind(journals, "devices")]
    asked = {(entry["visible"], index) for entry in entries for index in entry["lines"]}
    if len(entries) < max(2, len(journals)) or len(asked) > 1:
        return None
    ((index, line),) = entries[0]["lines"].items()
    return Symptom("one device", line, detail=str(index))


def different_order(journals: Journals) -> Symptom | None:
    """Find a difference in the order of the parameters that DDP receives. It pairs them by position, not by name."""
    models: dict[tuple[tuple[int, ...], frozenset[str]], dict[int, dict[str, Line]]] = {}
    for rank, entry in of_kind(journals, "order"):
        models.setdefault((tuple(entry["members"]), frozenset(entry["places"])), {}).setdefault(rank, entry["places"])
    for orders in models.values():
        if moved := [names for names in zip(*orders.values(), strict=True) if len(set(names)) > 1]:
            detail = " and ".join(f"{name} on rank {rank}" for rank, name in zip(orders, moved[0], strict=True))
            line = next(iter(orders.values()))[moved[0][0]]
            return Symptom("parameter order", line, tuple(names[0] for names in moved), detail)
    return None

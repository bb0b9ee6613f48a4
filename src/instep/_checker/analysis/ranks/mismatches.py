"""Compares the ranks' sequences of collectives. These are pure functions of the journals."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from instep._checker.analysis.causes import CAUSES
from instep._checker.analysis.findings import Finding
from instep._checker.analysis.ranks import forks
from instep._checker.journal import Entry, Journals, Line
from instep._utils.errors import rank_table

REDUCTION, BUFFERS = "the reduction of", "the broadcast of the buffers of"


class Parting(NamedTuple):
    """The first collective on a group that is not the same for all members."""

    calls: dict[int, Entry]
    absent: list[int]

    @property
    def is_conflict(self) -> bool:
        return len({entry["call"] for entry in self.calls.values()}) > 1


def partings(journals: Journals) -> Iterator[Parting]:
    groups: dict[tuple[str, tuple[int, ...]], dict[int, list[Entry]]] = {}
    for rank, entries in sorted(journals.items()):
        for entry in entries:
            if entry["kind"] == "collective":
                groups.setdefault((entry["group"], tuple(entry["members"])), {}).setdefault(rank, []).append(entry)
    for (_, members), sequences in groups.items():
        for turn in range(max(map(len, sequences.values()))):
            calls = {rank: sequence[turn] for rank, sequence in sequences.items() if turn < len(sequence)}
            parting = Parting(calls, [rank for rank in members if rank not in calls])
            if parting.absent or parting.is_conflict:
                yield parting
                break


def fate(entries: Sequence[Entry]) -> str:
    """Return one of "failed", "gone", "parked" or "running"."""
    for entry in reversed(entries):
        if entry["kind"] in ("ended", "left"):
            return "failed" if entry.get("failed") else "gone"
        if entry["kind"] != "at":
            return "parked" if entry["kind"] == "parked" else "running"
    return "running"


def short(line: Line) -> str:
    return f"{os.path.basename(line[0])}:{line[1]}"


def explain(parting: Parting, journals: Journals) -> Finding:
    lines = {rank: entry["line"] for rank, entry in parting.calls.items()}
    rows = {rank: [entry["call"], short(entry["line"])] for rank, entry in parting.calls.items()}
    if not parting.is_conflict:
        for rank in parting.absent:
            entries = journals.get(rank, ())
            line = next((entry["line"] for entry in reversed(entries) if "line" in entry), None)
            doing = "has finished, last seen at" if fate(entries) == "gone" else "is at"
            rows[rank] = ["has not started", ""] if line is None else [doing, short(line)]
            lines |= {} if line is None else {rank: line}
    reductions = all(entry["call"].startswith(REDUCTION) for entry in parting.calls.values())
    cause = "absent" if not parting.is_conflict else "different order" if reductions else "different calls"
    places = list(lines.values())
    stacks = {line for entry in parting.calls.values() for line in entry["stack"]}
    fork = forks.first(journals, stacks | forks.training_lines(journals))
    evaluations = [entry["line"] for entry in parting.calls.values() if entry["evaluates"] and BUFFERS in entry["call"]]
    if (
        parting.is_conflict
        and all(entry["call"].startswith("all_gather") for entry in parting.calls.values())
        and (len({(entry["line"], entry["call"].split()[-1]) for entry in parting.calls.values()}) == 1)
    ):
        cause, fork = "unequal gather", None
    elif evaluations and (fork is None or fork.kind == "if"):
        cause, places = "evaluates alone", evaluations + places
    elif cause != "different order" and (symptom := forks.as_symptom(fork, journals)):
        return Finding(CAUSES[symptom.cause], symptom.line, f"{symptom.detail}.\n{rank_table(rows)}", "", set(rows))
    first, *others = dict.fromkeys((file, number) for file, number in [*places, *([fork.line] if fork else [])])
    evidence = f"The ranks go different ways at {short(fork.line)}." if fork else ""
    return Finding(CAUSES[cause], first, rank_table(rows), evidence, ranks=set(rows), other_lines=others)

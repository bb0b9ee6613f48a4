"""Compares the ranks' sequences of collectives. These are pure functions of the journals."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from instep._checker.analysis.causes import CAUSES
from instep._checker.analysis.findings import Finding
from instep._checker.analysis.ranks import divergence
from instep._checker.journal import BUFFERS, REDUCTION, Entry, Journals, file_and_line
from instep._utils.errors import rank_table


class CollectiveMismatch(NamedTuple):
    """The first collective on a group that is not the same for all members."""

    calls: dict[int, Entry]
    absent: list[int]

    @property
    def is_conflict(self) -> bool:
        return len({entry["call"] for entry in self.calls.values()}) > 1


def first_mismatches(journals: Journals) -> Iterator[CollectiveMismatch]:
    """Yield the first mismatch of each process group. While the ranks run, one may only mean that a rank is late."""
    groups: dict[tuple[str, tuple[int, ...]], dict[int, list[Entry]]] = {}
    for rank, entries in sorted(journals.items()):
        for entry in entries:
            if entry["kind"] == "collective":
                groups.setdefault((entry["group"], tuple(entry["members"])), {}).setdefault(rank, []).append(entry)
    for (_, members), sequences in groups.items():
        for index in range(max(map(len, sequences.values()))):
            calls = {rank: sequence[index] for rank, sequence in sequences.items() if index < len(sequence)}
            mismatch = CollectiveMismatch(calls, [rank for rank in members if rank not in calls])
            if mismatch.absent or mismatch.is_conflict:
                yield mismatch
                break


def status_of(entries: Sequence[Entry]) -> str:
    """Return one of "failed", "gone", "parked" or "running"."""
    for entry in reversed(entries):
        if entry["kind"] in ("ended", "left"):
            return "failed" if entry.get("failed") else "gone"
        if entry["kind"] != "at":
            return "parked" if entry["kind"] == "parked" else "running"
    return "running"


def explain(mismatch: CollectiveMismatch, journals: Journals) -> Finding:
    """Turn a mismatch into a finding, at the branch where the ranks diverged if that is known."""
    lines = {rank: entry["line"] for rank, entry in mismatch.calls.items()}
    rows = {rank: [entry["call"], file_and_line(entry["line"])] for rank, entry in mismatch.calls.items()}
    if not mismatch.is_conflict:
        for rank in mismatch.absent:
            entries = journals.get(rank, ())
            line = next((entry["line"] for entry in reversed(entries) if "line" in entry), None)
            doing = "has finished, last seen at" if status_of(entries) == "gone" else "is at"
            rows[rank] = ["has not started", ""] if line is None else [doing, file_and_line(line)]
            lines |= {} if line is None else {rank: line}
    reductions = all(entry["call"].startswith(REDUCTION) for entry in mismatch.calls.values())
    cause = "absent" if not mismatch.is_conflict else "different order" if reductions else "different calls"
    places = list(lines.values())
    stacks = {line for entry in mismatch.calls.values() for line in entry["stack"]}
    fork = divergence.first_divergence(journals, stacks | divergence.training_lines(journals))
    evaluations = [
        entry["line"] for entry in mismatch.calls.values() if entry["evaluates"] and BUFFERS in entry["call"]
    ]
    if (
        mismatch.is_conflict
        and all(entry["call"].startswith("all_gather") for entry in mismatch.calls.values())
        and (len({(entry["line"], entry["call"].split()[-1]) for entry in mismatch.calls.values()}) == 1)
    ):
        cause, fork = "unequal gather", None
    elif evaluations and (fork is None or fork.kind == "if"):
        cause, places = "evaluates alone", evaluations + places
    elif cause != "different order" and (symptom := divergence.as_symptom(fork, journals)):
        return Finding(CAUSES[symptom.cause], symptom.line, f"{symptom.detail}.\n{rank_table(rows)}", "", set(rows))
    first, *others = dict.fromkeys((file, number) for file, number in [*places, *([fork.line] if fork else [])])
    evidence = f"The ranks go different ways at {file_and_line(fork.line)}." if fork else ""
    return Finding(CAUSES[cause], first, rank_table(rows), evidence, ranks=set(rows), other_lines=others)

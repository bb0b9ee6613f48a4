"""Finds the line at which the ranks diverged, behind a mismatch of their collectives."""

from __future__ import annotations

from collections.abc import Iterable

from instep._checker.journal import Branch, Entry, Journals, Line, Symptom, of_kind
from instep._utils.errors import format_ranks

_CAUSES = {"stop": "stops alone", "skip": "skips alone", "if": "skips alone", "loop": "unequal shards"}


def _visits_by_branch(entries: Iterable[Entry]) -> dict[Branch, list[tuple[int, int]]]:
    """Return, for each branch, when this rank came to it and on which line it went on."""
    found: dict[Branch, list[tuple[int, int]]] = {}
    for time, (branch, next_line) in enumerate(taken for entry in entries for taken in entry.get("branches", ())):
        found.setdefault(branch, []).append((time, next_line))
    return found


def _governs(branch: Branch, lines: set[Line]) -> bool:
    return any(file == branch.line[0] and number in branch.governs for file, number in lines)


def first_divergence(journals: Journals, lines: set[Line]) -> Branch | None:
    """Find the earliest branch that the ranks took differently, and that decides whether one of these lines runs.

    A plain `if`, such as one on the rank, is often harmless, and comes last.
    """
    ranks = [_visits_by_branch(entries) for entries in journals.values()]
    forks = []
    for branch in {branch for visits_of in ranks for branch in visits_of if _governs(branch, lines)}:
        visits = zip(*(visits_of[branch] for visits_of in ranks if branch in visits_of), strict=False)
        for visit in visits:
            if len({next_line for _, next_line in visit}) > 1:
                forks.append((branch.kind == "if", min(time for time, _ in visit), branch.line, branch))
                break
    return min(forks, key=lambda fork: fork[:3])[-1] if forks else None


def training_lines(journals: Journals) -> set[Line]:
    return {line for _, entry in of_kind(journals, "backward") for line in entry["stack"]}


def as_symptom(branch: Branch | None, journals: Journals) -> Symptom | None:
    """Return the branch as a symptom, if it tells more than the collectives do. An `if` around one does not."""
    if branch is None or (branch.kind in ("skip", "if") and not _governs(branch, training_lines(journals))):
        return None
    lengths = {rank: entry["length"] for rank, entry in of_kind(journals, "pass") if entry["line"] == branch.line}
    told = "; ".join(f"{format_ranks([rank])} has {length} batches" for rank, length in lengths.items() if length)
    return Symptom(_CAUSES[branch.kind], branch.line, detail=f" ({told})" if told else "")


def at_an_epochs_end(journals: Journals) -> Symptom | None:
    """Find ranks that end an epoch after different numbers of reductions.

    They hang when training ends, if not before.
    """
    ends = [
        [entry for entry in entries if entry["kind"] == "pass" and entry["trained"]] for entries in journals.values()
    ]
    for end in zip(*ends, strict=False):
        counts = {entry["reductions"] for entry in end}
        if None not in counts and len(counts) > 1:
            symptom = as_symptom(first_divergence(journals, training_lines(journals)), journals)
            return symptom and symptom._replace(detail=f"{symptom.detail}.")
    return None

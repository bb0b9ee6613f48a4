"""Finds the line at which the ranks went different ways, behind a mismatch of their collectives."""

from __future__ import annotations

from collections.abc import Iterable

from instep._checker.journal import Branch, Entry, Journals, Line, Symptom, of_kind
from instep._utils.errors import name_ranks

_CAUSES = {"stop": "stops alone", "skip": "skips alone", "if": "skips alone", "loop": "unequal shares"}


def _turns(entries: Iterable[Entry]) -> dict[Branch, list[tuple[int, int]]]:
    """List, for each branch: when this rank came to it, and the line that it went on with."""
    found: dict[Branch, list[tuple[int, int]]] = {}
    for time, (branch, way) in enumerate(turn for entry in entries for turn in entry.get("turns", ())):
        found.setdefault(branch, []).append((time, way))
    return found


def _governs(branch: Branch, lines: set[Line]) -> bool:
    return any(file == branch.line[0] and number in branch.governs for file, number in lines)


def first(journals: Journals, lines: set[Line]) -> Branch | None:
    """Find the earliest fork that decides whether one of these lines runs.

    A plain `if`, such as one on the rank, is often harmless, and comes last.
    """
    ranks = [_turns(entries) for entries in journals.values()]
    forks = []
    for branch in {branch for turns in ranks for branch in turns if _governs(branch, lines)}:
        visits = zip(*(turns[branch] for turns in ranks if branch in turns), strict=False)
        for visit in visits:
            if len({way for _, way in visit}) > 1:
                forks.append((branch.kind == "if", min(time for time, _ in visit), branch.line, branch))
                break
    return min(forks, key=lambda fork: fork[:3])[-1] if forks else None


def training_lines(journals: Journals) -> set[Line]:
    return {line for _, entry in of_kind(journals, "backward") for line in entry["stack"]}


def as_symptom(branch: Branch | None, journals: Journals) -> Symptom | None:
    """If the branch tells more than the collectives do. A plain `if` round a collective does not."""
    if branch is None or (branch.kind in ("skip", "if") and not _governs(branch, training_lines(journals))):
        return None
    lengths = {rank: entry["length"] for rank, entry in of_kind(journals, "pass") if entry["line"] == branch.line}
    told = "; ".join(f"{name_ranks([rank])} has {length} batches" for rank, length in lengths.items() if length)
    return Symptom(_CAUSES[branch.kind], branch.line, detail=f" ({told})" if told else "")


def at_an_epochs_end(journals: Journals) -> Symptom | None:
    """Ranks that end an epoch after different numbers of reductions hang at last, perhaps only when training ends."""
    ends = [
        [entry for entry in entries if entry["kind"] == "pass" and entry["trained"]] for entries in journals.values()
    ]
    for end in zip(*ends, strict=False):
        counts = {entry["reductions"] for entry in end}
        if None not in counts and len(counts) > 1:
            symptom = as_symptom(first(journals, training_lines(journals)), journals)
            return symptom and symptom._replace(detail=f"{symptom.detail}.")
    return None

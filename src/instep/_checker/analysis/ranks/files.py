"""Finds two ranks that use one file with no collective between them, so that nothing says which comes first."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator, Sequence

from instep._checker.journal import Entry, Journals, Symptom, of_kind

_WRITES = ("write", "open", "rename")  # "open" may be a log's, and "write" is a checkpoint's
UsesByInterval = dict[int, list[Entry]]  # the uses of files, by the count of collectives before them


def _uses_by_interval(entries: Sequence[Entry], other: int) -> UsesByInterval:
    found: UsesByInterval = {}
    count = 0
    for entry in entries:
        count += entry["kind"] == "collective" and other in entry["members"]
        if entry["kind"] == "file":
            found.setdefault(count, []).append(entry)
    return found


def races(journals: Journals) -> Iterator[Symptom]:
    """Yield the races on a file between any two ranks."""
    if any(of_kind(journals, "joined")):  # collectives are not counted then
        return
    for one, other in itertools.permutations(sorted(journals), 2):
        theirs = _uses_by_interval(journals[other], one)
        for count, own in _uses_by_interval(journals[one], other).items():
            yield from _between(own, theirs.get(count, []))


def _between(own: list[Entry], theirs: list[Entry]) -> Iterator[Symptom]:
    waits = {entry["use"] for entry in (*own, *theirs)}
    if "lock" in waits:
        return
    for write in (entry for entry in own if entry["use"] in _WRITES):
        uses = {entry["use"]: entry for entry in theirs if entry["path"] == write["path"]}
        name, is_whole = os.path.basename(write["path"]), write["use"] == "rename"
        if not is_whole and uses.keys() & {"write", "open"}:
            is_sure = "write" in uses and write["use"] == "write"
            yield Symptom("one file" if is_sure else "perhaps one file", write["line"], detail=name)
        elif (read := uses.get("read")) and not (is_whole and read["exists"]) and uses.keys().isdisjoint(_WRITES):
            is_sure = "sleep" not in waits or not read["exists"]
            yield Symptom("early read" if is_sure else "perhaps early read", read["line"], detail=name)


def awaits_a_writer(journals: Journals) -> bool:
    """Say whether a rank has failed on a missing file, which one that is still at work may be about to write."""
    lasts = [next((e for e in reversed(own) if e["kind"] in ("file", "collective")), {}) for own in journals.values()]
    has_missed = any(last.get("use") == "read" and not last["exists"] for last in lasts)
    return has_missed and not any(races(journals))

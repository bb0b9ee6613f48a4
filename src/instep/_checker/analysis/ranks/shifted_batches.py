"""Tells whether the ranks draw the same batches, though not at the same step."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

from instep._checker.journal import Entry, Journals, Symptom

_SHORTEST_RUN = 4


def compare(journals: Journals) -> Iterator[Symptom]:
    first, *others = (journals[rank] for rank in sorted(journals))
    for other in others:
        yield from _from_shifted_inputs(first, other)


def _positions(entries: list[Entry], field: str) -> dict[int, int]:
    """Return the positions of the values that come only once.

    One that comes again is a constant, or belongs to a later epoch.
    """
    counts = Counter(entry[field] for entry in entries)
    return {
        entry[field]: position for position, entry in enumerate(entries) if counts[entry[field]] == 1 and entry[field]
    }


def _shifts(first: Sequence[Entry], second: Sequence[Entry], kind: str, field: str) -> list[int | None]:
    """Say, for each of the first rank's entries, how much later the second had the same value."""
    own, theirs = (_positions([each for each in entries if each["kind"] == kind], field) for entries in (first, second))
    return [theirs[value] - position if value in theirs else None for value, position in own.items()]


def _from_shifted_inputs(first: Sequence[Entry], second: Sequence[Entry]) -> Iterator[Symptom]:
    shifts = _shifts(first, second, "forward", "inputs")
    runs = [(shift, len(list(run))) for shift, run in itertools.groupby(shifts) if shift is not None]
    # Ranks that swap their shards after an epoch are a whole run apart.
    runs = [(shift, length) for shift, length in runs if length >= _SHORTEST_RUN]
    shared = sum(length for _, length in runs)
    if any(abs(shift) < length for shift, length in runs) and shared >= len(shifts) / 4:
        line = next(entry["line"] for entry in first if entry["kind"] == "forward")
        seeded_at = next(entry["seeded_at"] for entry in first if entry["kind"] == "backward")
        is_from_the_seed = (
            sum(shift is not None for shift in _shifts(first, second, "backward", "random")) >= shared / 2
        )
        detail = f"{shared} of rank 0's {len(shifts)} batches"
        yield Symptom("one stream", seeded_at if is_from_the_seed and seeded_at else line, detail=detail)

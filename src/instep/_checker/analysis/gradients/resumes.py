"""Finds a checkpoint that not all ranks have loaded, to explain what went wrong later."""

from __future__ import annotations

import itertools

from instep._checker.analysis.findings import Finding
from instep._checker.analysis.matching import MatchedStep
from instep._checker.journal import Journals, Line, Symptom, before, file_and_line
from instep._utils.errors import format_ranks


def _lone_load(journals: Journals, wrapping_heals: bool) -> Symptom | None:
    """Find the first load that some rank did not make alike."""
    loads: dict[int, list[tuple[str, Line, int]]] = {rank: [] for rank in journals}
    for rank, entries in journals.items():
        for entry in entries:
            if entry["kind"] == "load":
                loads[rank].append((entry["what"], entry["line"], entry["digest"]))
            elif entry["kind"] == "wrapped" and wrapping_heals:  # DDP has copied rank 0's weights
                loads[rank] = [load for load in loads[rank] if load[0] != "model"]
    for load in itertools.chain(*loads.values()):
        if len(loaders := [rank for rank, own in loads.items() if load in own]) < len(loads):
            return Symptom("load", load[1], detail=f"the {load[0]}'s state on {format_ranks(loaders)} alone")
    return None


def behind_drift(journals: Journals, step: MatchedStep) -> Symptom | None:
    """Find a load on only some ranks before this step."""
    so_far = {rank: before(journals[rank], entry) for rank, entry in step.entries.items()}
    return _lone_load(so_far, wrapping_heals=True)


def add_to(mismatch: Finding, journals: Journals) -> None:
    """Add a load on only some ranks to a mismatch.

    A rank that has read the epoch from it finishes before the others.
    """
    if load := _lone_load(journals, wrapping_heals=False):
        mismatch.other_lines.append(load.line)
        mismatch.evidence = (
            f"{file_and_line(load.line)} loads {load.detail}. If that is a resume, every rank must make it."
        )

"""Runs the script under the probe, decides when it has seen enough, and gives the verdict."""

from __future__ import annotations

import dataclasses
import json
import os
import shutil
import signal
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from instep._check import journal, report
from instep._check.analysis.ranks import mismatches
from instep._check.analysis.verdict import analyse
from instep._check.files.store import Store
from instep._check.files.undo import undo
from instep._check.journal import Journals
from instep._check.progress import Progress
from instep._cli import ranks
from instep._cli.ranks import Process, Request

_POLL_S = 0.05
_SETTLE_S = 1.0  # for ranks that still move after their peers have reached the last step
_STALL_S = 10.0
_FAILED = "the script failed; its own error is above."
CLEAN, FINDINGS, COULD_NOT_CHECK = range(3)


class _Ending(NamedTuple):
    obstacle: str = ""  # why the run was cut short, if it was
    stalled: bool = False


def check(request: Request, json_path: Path | None) -> int:
    journals, ending = _run(request)
    if ending.obstacle == journal.STARTS_RANKS:
        report.say("the script starts its own ranks, so it is run again, as with --no-launch.")
        request = request._replace(no_launch=True)
        journals, ending = _run(request)
    result = analyse(journals, ending.stalled)
    if ending.obstacle == _FAILED and result.evidence.shortened and not result.findings:
        report.say("the script failed after a pass was ended early, so it is run again, as with --whole-epochs.")
        journals, ending = _run(request._replace(whole_epochs=True))
        result = analyse(journals, ending.stalled)
    obstacle = ending.obstacle or result.lacking
    if json_path is not None:
        fields = {
            "version": 1,
            "findings": [finding.as_json() for finding in result.findings],
            "notes": [note.as_json() for note in result.notes],
            "evidence": dataclasses.asdict(result.evidence),
        }
        json_path.write_text(json.dumps(fields | ({"incomplete": obstacle} if obstacle else {}), indent=2) + "\n")
    report.show(result, obstacle)
    return FINDINGS if result.findings else COULD_NOT_CHECK if obstacle else CLEAN


def _run(request: Request) -> tuple[Journals, _Ending]:
    folder, heard = tempfile.mkdtemp(prefix="instep-check-"), []
    reader, mark = journal.Reader(folder), ranks.mark_for(request, folder)
    signals = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    handlers = {number: signal.signal(number, lambda number, _: heard.append(number)) for number in signals}
    started: list[Process] = []
    try:
        started = ranks.start(request, mark)
        ending = _watch(request, started, reader, heard)
    finally:
        statuses = [process.poll() for process in started]
        ranks.end_all(started, mark)
        try:
            reader.finish()
        finally:
            _put_files_back(folder)
        for number, handler in handlers.items():
            signal.signal(number, handler)
    for rank, status in enumerate([] if request.no_launch else statuses):
        if status:  # a rank cannot see its own
            reader.ranks.setdefault(rank, []).append({"kind": "ended", "rank": rank, "failed": True})
    return reader.ranks, ending


def _put_files_back(folder: str) -> None:
    for sentence in undo(Store(folder, os.getcwd())):
        report.say(sentence, stderr=True)
    shutil.rmtree(folder)


def _watch(request: Request, started: list[Process], reader: journal.Reader, heard: list[int]) -> _Ending:
    deadline, progress = time.monotonic() + request.timeout, Progress(reader, request.steps)
    moved_at, position, partings = time.monotonic(), 0, []
    while not heard:
        time.sleep(_POLL_S)
        statuses, now = [process.poll() for process in started], time.monotonic()
        if reader.catch_up():
            partings = list(mismatches.partings(reader.ranks))
            turns = sum(entry["kind"] != "at" for entries in reader.ranks.values() for entry in entries)
            moved_at, position = (moved_at if turns == position else now), turns
        progress.show()
        if reader.has(journal.STARTS_RANKS):
            return _Ending(journal.STARTS_RANKS)
        if any(statuses):
            return _Ending(_FAILED)
        if None not in statuses:
            return _Ending()
        if any(parting.is_conflict for parting in partings):
            return _Ending("the ranks cannot go on after a mismatch.")
        if _has_seen_enough(reader.ranks, partings, now - moved_at):
            return _Ending()
        if now >= deadline:
            stalled = now - moved_at >= min(_STALL_S, request.timeout / 4)
            return _Ending(
                f"the script timed out after {request.timeout:g} s. Raise --timeout, or lower --steps.", stalled
            )
    return _Ending("the check was interrupted.")


def _has_seen_enough(journals: Journals, partings: list[mismatches.Parting], still_for: float) -> bool:
    """Each rank has taken its last step, has finished, or waits for one that has taken its last."""
    fates = {rank: mismatches.fate(entries) for rank, entries in journals.items()}
    parked = {rank for rank, fate in fates.items() if fate == "parked"}
    if not parked:
        return False
    waiting = {rank for parting in partings if parked & set(parting.absent) for rank in parting.calls}
    waiting |= {rank for rank, entries in journals.items() if any(entry["kind"] == "joined" for entry in entries)}
    done = parked | {rank for rank, fate in fates.items() if fate == "gone"}
    world = max(entry["world"] for rank in parked for entry in journals[rank] if entry["kind"] == "step")
    everyone = fates.keys() | range(world)
    return everyone <= parked or (everyone <= done | waiting and still_for >= _SETTLE_S)

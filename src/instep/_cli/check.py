"""Runs the script under the probe, decides when it has seen enough, and ends all that it started."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import time
from pathlib import Path

import psutil
from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from instep._check import collectives, journal, report
from instep._check.analysis import analyse
from instep._check.collectives import Journals
from instep._cli.launch import launch
from instep._cli.prepare import install_probe

_POLL_S = 0.05
_SETTLE_S = 1.0  # for ranks that still move after their peers have reached the last step
_STALL_S = 10.0
CLEAN, FINDINGS, COULD_NOT_CHECK = range(3)


@dataclasses.dataclass
class Request:
    script: str
    arguments: list[str]
    ranks: int
    steps: int
    timeout: float
    on_cpu: bool
    no_launch: bool


def check(request: Request, json_path: Path | None) -> int:
    if request.on_cpu:
        report.note("running on the CPU: CUDA devices are mapped to the CPU, and NCCL to Gloo.")
    with tempfile.TemporaryDirectory(prefix="instep-check-") as folder:
        reader = journal.Reader(folder)
        obstacle, stalled = _run(request, folder, reader)
        reader.catch_up()
    journals = reader.ranks
    findings = analyse(journals, stalled)
    steps = max((sum(entry["kind"] == "step" for entry in entries) for entries in journals.values()), default=0)
    obstacle = obstacle or _nothing_to_compare(journals, steps)
    if json_path is not None:
        result = {"version": 1, "findings": [finding.as_json() for finding in findings]}
        json_path.write_text(json.dumps(result | ({"incomplete": obstacle} if obstacle else {}), indent=2) + "\n")
    for finding in findings:
        report.show_finding(finding)
    report.show_verdict(findings, steps, len(journals), obstacle)
    return FINDINGS if findings else COULD_NOT_CHECK if obstacle else CLEAN


def _nothing_to_compare(journals: Journals, steps: int) -> str:
    entries = [entry for own in journals.values() for entry in own]
    if errors := [entry["text"] for entry in entries if entry["kind"] == "error"]:
        return f"the checker failed to follow the script.\n{errors[0]}"
    if not steps:
        return "the script took no step with a torch.optim optimizer."
    if any(entry["kind"] == "wrapped" and entry["one_process"] for entry in entries):
        return ""
    if not any(entry["kind"] == "step" and entry["world"] > 1 for entry in entries):
        return "the script trained without a process group of two or more ranks, so there was nothing to compare."
    return ""


def _run(request: Request, folder: str, reader: journal.Reader) -> tuple[str, bool]:
    """Why the run was cut short, if it was, and whether the ranks had stalled by then."""
    settings = journal.Settings(
        folder=folder, steps=request.steps, ranks=request.ranks, on_cpu=request.on_cpu, supervisor=os.getpid()
    )
    mark = json.dumps(settings)
    sys.stdout.flush()
    launcher = multiprocessing.get_context("fork").Process(target=_launch, args=(request, folder, mark))
    launcher.start()
    signals = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    heard: list[int] = []
    handlers = {number: signal.signal(number, lambda number, _: heard.append(number)) for number in signals}
    deadline = time.monotonic() + request.timeout
    moved_at, position, partings = time.monotonic(), 0, []
    try:
        while not heard:
            time.sleep(_POLL_S)  # `join` would block for good once the launcher has become the script
            status, now = launcher.exitcode, time.monotonic()
            if reader.catch_up():
                partings = list(collectives.partings(reader.ranks))
                turns = sum(entry["kind"] != "at" for entries in reader.ranks.values() for entry in entries)
                moved_at, position = (moved_at if turns == position else now), turns
            if status is not None:
                return ("the script failed; its own error is above." if status else ""), False
            if any(parting.is_conflict for parting in partings):
                return "the ranks cannot go on after a mismatch.", False
            if _has_seen_enough(reader.ranks, partings, now - moved_at):
                return "", False
            if now >= deadline:
                stalled = now - moved_at >= min(_STALL_S, request.timeout / 4)
                return f"the script timed out after {request.timeout:g} s. Raise --timeout, or lower --steps.", stalled
        return "the check was interrupted.", False
    finally:
        _end_all(launcher, mark)
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _has_seen_enough(journals: Journals, partings: list[collectives.Parting], still_for: float) -> bool:
    """Each rank has taken its last step, has finished, or waits for one that has taken its last."""
    fates = {rank: collectives.fate(entries) for rank, entries in journals.items()}
    parked = {rank for rank, fate in fates.items() if fate == "parked"}
    if not parked:
        return False
    waiting = {rank for parting in partings if parked & set(parting.absent) for rank in parting.calls}
    waiting |= {rank for rank, entries in journals.items() if any(entry["kind"] == "joined" for entry in entries)}
    done = parked | {rank for rank, fate in fates.items() if fate == "gone"}
    world = max(entry["world"] for rank in parked for entry in journals[rank] if entry["kind"] == "step")
    everyone = fates.keys() | range(world)
    return everyone <= parked or (everyone <= done | waiting and still_for >= _SETTLE_S)


def _launch(request: Request, folder: str, mark: str) -> None:
    os.environ.update({journal.SETTINGS: mark, "PYTHONUNBUFFERED": "1"})
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    if request.on_cpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = ["--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
    args = torchrun.parse_args([f"--nproc-per-node={request.ranks}", *meeting, f"--log-dir={folder}/logs", "script"])
    vars(args).update(
        training_script=request.script, training_script_args=request.arguments, no_launch=request.no_launch
    )
    try:
        launch(args, install_probe)
    except ChildFailedError as error:
        # A rank cannot see its own exit status.
        for rank, failure in error.failures.items():
            if failure.exitcode != -signal.SIGTERM:
                journal.Writer(folder).write({"kind": "ended", "rank": rank, "failed": True})
        sys.exit(1)


def _end_all(launcher: multiprocessing.process.BaseProcess, mark: str) -> None:
    """Our descendants carry the mark in their environment, also those that have lost their parent."""
    ours = []
    if launcher.is_alive():
        with contextlib.suppress(psutil.Error):
            ours = psutil.Process(launcher.pid).children(recursive=True)
        launcher.kill()
    launcher.join()
    ours += [p for p in psutil.process_iter(["environ"]) if (p.info["environ"] or {}).get(journal.SETTINGS) == mark]
    # All stop before any dies, or the others would report the loss as an error of their own.
    for end in (psutil.Process.suspend, psutil.Process.kill):
        for process in ours:
            with contextlib.suppress(psutil.Error):
                end(process)
    deadline = time.monotonic() + 5
    for process in ours:
        with contextlib.suppress(psutil.Error):
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.01)

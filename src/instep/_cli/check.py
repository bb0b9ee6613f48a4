"""`instep check`: runs the script under the probe, decides when it has seen enough, and reports the verdict."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import re
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from rich.console import Console
from rich.prompt import Confirm

from instep._checker import journal, report
from instep._checker.analysis.causes import CAUSES
from instep._checker.analysis.ranks import files, mismatches
from instep._checker.analysis.verdict import CheckResult, analyse, open_forecasts, with_two_hosts
from instep._checker.journal import Journals
from instep._checker.progress import ProgressPrinter
from instep._checker.sandbox import sandbox
from instep._checker.sandbox.sandbox import NoSandboxError
from instep._cli import ranks
from instep._cli.ranks import CheckOptions, Process

_POLL_S = 0.05
_SETTLE_S = 1.0  # for ranks that still move after their peers have reached the last step
_STALL_S = 10.0
_STEPS_FOR_TWO_EPOCHS = 50
_FAILED = "the script failed; its own error is above."
_INTERRUPTED = "the check was interrupted."
CLEAN, FINDINGS, COULD_NOT_CHECK = range(3)


class _RunEnding(NamedTuple):
    """How one run of the script ended."""

    obstacle: str = ""  # why the run was cut short, if it was
    stalled: bool = False


class _ScriptRun(NamedTuple):
    """One run of the script, and what its journals show."""

    journals: Journals
    ending: _RunEnding
    result: CheckResult
    writes: list[str]
    seconds: float
    doubt: str  # about the sandbox, if that may be why the script failed
    reads_local_rank: bool


def check(request: CheckOptions, json_path: Path | None) -> int:
    """Check the script, print the report, and return the exit status."""
    try:
        return _check(request, json_path)
    except NoSandboxError as error:
        report.say(
            f"this host allows no private view of the files ({error}), so the script would write to yours.\n"
            "Pass --keep-files to run it with its real writes, or allow user namespaces (Docker: --security-opt "
            "seccomp=unconfined --security-opt apparmor=unconfined; Ubuntu: sysctl "
            "kernel.apparmor_restrict_unprivileged_userns=0).",
            stderr=True,
        )
    if _has_a_terminal() and Confirm.ask("Run it with its real writes?", default=False, console=Console(stderr=True)):
        return _check(request._replace(keep_files=True), json_path)
    return COULD_NOT_CHECK


def _has_a_terminal() -> bool:
    return sys.stdin.isatty() and sys.stderr.isatty()


def _check(request: CheckOptions, json_path: Path | None) -> int:
    run = _run(request)
    if run.ending.obstacle == journal.STARTS_RANKS:
        report.say("the script starts its own ranks, so it is run again, as with --no-launch.")
        run = _run(request := request._replace(no_launch=True, hosts=1))
    if run.ending.obstacle == _FAILED and run.result.evidence.shortened and not run.result.findings:
        report.say("the script failed after a pass was ended early, so it is run again, as with --whole-epochs.")
        run = _run(request := request._replace(whole_epochs=True))
    if _is_mismatch_from_shortening(request, run):
        reason = "the script's loop evens out the ranks, so it is run again, with passes that end alike."
        run = _run_again(request := request._replace(cuts_evenly=True), reason, request.timeout)
    result = _confirm_suspicions(request, run)
    obstacle = run.ending.obstacle + run.doubt or result.lacking
    if not obstacle and not result.findings and _may_differ_on_two_hosts(request, run):
        reason = "the script reads the local rank, so it is run again, as on two hosts."
        apart = _run_again(request._replace(ranks=2, hosts=2), reason, 2 * run.seconds)
        result = with_two_hosts(result, run.journals, apart.result)
    if json_path is not None:
        fields = {
            "version": 1,
            "findings": [finding.as_json() for finding in result.findings],
            "notes": [note.as_json() for note in result.notes],
            "evidence": dataclasses.asdict(result.evidence),
            "writes": run.writes,
        }
        json_path.write_text(json.dumps(fields | ({"incomplete": obstacle} if obstacle else {}), indent=2) + "\n")
    report.show(result, obstacle, run.writes)
    return FINDINGS if result.findings else COULD_NOT_CHECK if obstacle else CLEAN


def _may_differ_on_two_hosts(request: CheckOptions, run: _ScriptRun) -> bool:
    is_on_one_host = request.hosts == 1 and len(run.journals) > 1
    return run.reads_local_rank and is_on_one_host and not request.no_launch and _may_run_again(request, run)


def _may_run_again(request: CheckOptions, run: _ScriptRun) -> bool:
    # With real writes, a second run would find the first one's checkpoints.
    return not request.keep_files and run.ending.obstacle != _INTERRUPTED


def _run_again(request: CheckOptions, reason: str, seconds: float) -> _ScriptRun:
    """Run the script quietly, to settle one question."""
    report.say(reason, stderr=True)
    return _run(request._replace(timeout=min(request.timeout, seconds + _STALL_S), is_quiet=True))


def _has_mismatch(result: CheckResult) -> bool:
    return any(finding.cause.code == "collective-mismatch" for finding in result.findings)


def _is_mismatch_from_shortening(request: CheckOptions, run: _ScriptRun) -> bool:
    """Say whether the run's mismatch goes away with a whole epoch. If that cannot be told, the finding says so.

    A loop that evens out the ranks by a count of its own never reaches that count when it is shortened.
    """
    ends = [entry["steps_to_end"] for _, entry in journal.of_kind(run.journals, "uneven cut")]
    if not ends or not _has_mismatch(run.result):
        return False
    steps = max(request.steps, max(ends) + 2)
    if _may_run_again(request, run):
        reason = "the ranks diverged after a pass was ended early, so the script is run again, through a whole epoch."
        whole = _run_again(request._replace(whole_epochs=True, steps=steps), reason, request.timeout)
        if not whole.ending.obstacle or _has_mismatch(whole.result):
            return not _has_mismatch(whole.result)
    for finding in run.result.findings:
        if finding.cause.code == "collective-mismatch":
            doubt = f"If the loop evens out the ranks by a count of its own, pass --whole-epochs --steps {steps}."
            finding.evidence = f"{finding.evidence} {doubt}".strip()
    return False


def _confirm_suspicions(request: CheckOptions, run: _ScriptRun) -> CheckResult:
    """Return the run's result, after further runs have settled what one run cannot show."""
    result, divided, repeated = run.result, CAUSES["loss divided by ranks"], CAUSES["same order"]
    may_run_again, suspects_divisions, later = _may_run_again(request, run), True, None
    if any(finding.cause == divided for finding in result.findings):
        suspects_divisions = may_run_again and not _divides_by_a_constant(request, run)
    if open_forecasts(run.journals) and request.steps < journal.FEWEST_STEPS_TO_SHORTEN and may_run_again:
        reason = "the check ended in a shuffling sampler's first epoch, so the script is run again, into its second."
        later = _run_again(request._replace(steps=_STEPS_FOR_TWO_EPOCHS), reason, request.timeout)
    has_seen_later = later is not None and not later.ending.obstacle
    if has_seen_later or not suspects_divisions:
        result = analyse(run.journals, run.ending.stalled, request.hosts, not has_seen_later, suspects_divisions)
    if later is not None and has_seen_later:
        known = {finding.line for finding in result.findings if finding.cause == repeated}
        result.findings.extend(one for one in later.result.findings if one.cause == repeated and one.line not in known)
    return result


def _divides_by_a_constant(request: CheckOptions, run: _ScriptRun) -> bool:
    """Say whether a run on twice as many ranks shows that the loss's divisor does not follow the world size."""
    reason = "the loss's divisor equals the world size, so the script is run again, on twice as many ranks."
    steps = min(request.steps, journal.FEWEST_STEPS_TO_SHORTEN)
    more = _run_again(request._replace(ranks=2 * request.ranks, steps=steps), reason, 4 * run.seconds).result
    has_compared = more.evidence.ranks != run.result.evidence.ranks and bool(more.evidence.compared)
    return has_compared and all(finding.cause != CAUSES["loss divided by ranks"] for finding in more.findings)


def _run(request: CheckOptions) -> _ScriptRun:
    """Run the script once under the probe, in a sandbox unless its writes are to be real, and analyse its journals."""
    with contextlib.ExitStack() as stack:
        folder, signals = stack.enter_context(tempfile.TemporaryDirectory(prefix="instep-check-")), list[int]()
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
            stack.callback(signal.signal, number, signal.signal(number, lambda number, _: signals.append(number)))
        hints = [request.script, *(each.rpartition("=")[2] for each in request.arguments), *os.environ.values()]
        box = None if request.keep_files else stack.enter_context(sandbox.opened(folder, hints))
        reader, settings, start = journal.JournalReader(folder), ranks.probe_settings(request, folder), time.monotonic()
        started: list[Process] = []
        try:
            started = ranks.start(request, settings, box.enter if box else None)
            ending = _watch(request, started, reader, signals)
        finally:
            statuses = [process.poll() for process in started]
            ranks.end_all(started, settings)
        reader.finish()
        reads_local_rank = reader.has(journal.READS_LOCAL_RANK)
        writes = list(filter(_is_worth_naming, box.writes())) if box else []
        may_be_to_blame = ending.obstacle == _FAILED and not reader.has(journal.OWN_MISTAKE)
        doubt = report.doubt_about_the_sandbox(box.read_only) if box and may_be_to_blame else ""
        if box and (uncovered := box.uncovered()):
            report.warn_of_real_writes(uncovered)
    for rank, status in enumerate([] if request.no_launch else statuses):
        if status:  # a rank cannot see its own
            reader.ranks.setdefault(rank, []).append({"kind": "ended", "rank": rank, "failed": True})
    result = analyse(reader.ranks, ending.stalled, request.hosts)
    doubt = "" if result.findings else doubt
    return _ScriptRun(reader.ranks, ending, result, writes, time.monotonic() - start, doubt, reads_local_rank)


def _is_worth_naming(path: str) -> bool:
    """Say whether a written file belongs in the report. Caches and shared memory do not."""
    return not re.search(r"/__pycache__/|/torchinductor_|/pymp-|^/dev/shm/(torch_|sem\.)", path)


def _watch(
    request: CheckOptions, started: list[Process], reader: journal.JournalReader, signals: list[int]
) -> _RunEnding:
    """Poll the journals and the processes until the run should end. `signals` grows when the command gets one."""
    deadline, progress = time.monotonic() + request.timeout, ProgressPrinter(reader, request.steps)
    moved_at, position, pending = time.monotonic(), 0, []
    while not signals:
        time.sleep(_POLL_S)
        statuses, now = [process.poll() for process in started], time.monotonic()
        if reader.catch_up():
            pending = list(mismatches.first_mismatches(reader.ranks))
            progress_made = sum(entry["kind"] != "at" for entries in reader.ranks.values() for entry in entries)
            moved_at, position = (moved_at if progress_made == position else now), progress_made
        progress.show()
        if reader.has(journal.STARTS_RANKS):
            return _RunEnding(journal.STARTS_RANKS)
        may_still_write = None in statuses and now - moved_at < _STALL_S
        if any(statuses) and not (may_still_write and files.awaits_a_writer(reader.ranks)):
            return _RunEnding(_FAILED)
        if None not in statuses:
            return _RunEnding()
        if any(mismatch.is_conflict for mismatch in pending):
            return _RunEnding("the ranks cannot go on after a mismatch.")
        if _has_seen_enough(reader.ranks, pending, now - moved_at):
            return _RunEnding()
        if now >= deadline:
            stalled = now - moved_at >= min(_STALL_S, request.timeout / 4)
            return _RunEnding(
                f"the script timed out after {request.timeout:g} s. Raise --timeout, or lower --steps.", stalled
            )
    return _RunEnding(_INTERRUPTED)


def _has_seen_enough(journals: Journals, pending: list[mismatches.CollectiveMismatch], still_for: float) -> bool:
    """Say whether each rank has taken its last step, has finished, or waits for one that has taken its last."""
    states = {rank: mismatches.status_of(entries) for rank, entries in journals.items()}
    parked = {rank for rank, state in states.items() if state == "parked"}
    if not parked:
        return False
    waiting = {rank for mismatch in pending if parked & set(mismatch.absent) for rank in mismatch.calls}
    waiting |= {rank for rank, entries in journals.items() if any(entry["kind"] == "joined" for entry in entries)}
    done = parked | {rank for rank, state in states.items() if state == "gone"}
    world = max(entry["world"] for rank in parked for entry in journals[rank] if entry["kind"] == "step")
    everyone = states.keys() | range(world)
    return everyone <= parked or (everyone <= done | waiting and still_for >= _SETTLE_S)

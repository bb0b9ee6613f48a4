"""Prints the report. Everything is a rich `Text`, so nothing from the script is read as markup."""

from __future__ import annotations

import linecache
import os
import re

from rich.console import Console
from rich.text import Text

from instep._checker.analysis.evidence import FROZEN, Evidence
from instep._checker.analysis.findings import Finding
from instep._checker.analysis.verdict import CheckResult
from instep._utils.errors import format_list, format_ranks, pluralise

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def _show(*spans: tuple[str, str], stderr: bool = False) -> None:
    """Print (text, style) pairs on one line, without control characters or what the terminal cannot encode."""
    console = Console(soft_wrap=True, stderr=stderr)
    harmless = ((_CONTROL.sub("?", text).encode(console.encoding, "replace"), style) for text, style in spans)
    console.print(Text.assemble(*((data.decode(console.encoding), style) for data, style in harmless)))


def say(text: str, stderr: bool = False) -> None:
    _show(("instep check: ", "bold"), (text, ""), stderr=stderr)


def _relative(path: str) -> str:
    """Return the path relative to the current folder, if it lies beneath that."""
    relative = os.path.relpath(path)
    return path if relative.startswith(os.pardir) else relative


def _show_facts(facts: dict[str, str]) -> None:
    for label, text in facts.items():
        if text:
            _show((f"  {label + ':':<13}", "bold"), (text, ""))


def _show_finding(finding: Finding, title: str, colour: str) -> None:
    _show(("\n" + title, f"bold {colour}"), ("  " + f"{_relative(finding.line[0])}:{finding.line[1]}", "bold"))
    for line in (finding.line, *finding.other_lines):
        _show((f"  {line[1]:>4} | ", "dim"), (linecache.getline(*line).strip(), "cyan"))
    _show(("  " + finding.message.replace("\n", "\n  "), ""))
    facts = {
        "Parameters": format_list(list(finding.parameters)),
        "Seen on": format_ranks(finding.ranks),
        "Evidence": finding.evidence,
        "Fix": finding.cause.fix,
        "With instep": finding.cause.under_run,
    }
    _show_facts(facts)


def _show_evidence(seen: Evidence) -> None:
    makers = {"ddp": "by DDP", "script": "by the script's own collectives", "data_parallel": "by nn.DataParallel"}
    reductions = [f"{count} {makers[kind]}" for kind, count in seen.reductions.items() if count]
    verdicts = {"averaged": seen.averaged, "compressed on the way": seen.compressed}
    matches = "".join(f", {len(names)} of them {what}" for what, names in verdicts.items() if names)
    left_out = [f"{format_list(names)} ({reason})" for reason, names in seen.left_out.items()]
    ending = "; the check stopped before the script did" if seen.stopped_early else ""
    epochs = (
        f"{seen.epochs} ended" if seen.epochs else "no pass over a DataLoader ended, so an epoch's end is unchecked"
    )
    epochs += "; the check ended long passes early, by as many batches on each rank" if seen.shortened else ""
    facts = {
        "Steps": f"{seen.steps}{ending}",
        "Epochs": epochs,
        "Reductions": ", ".join(reductions) or "none seen",
        "Compared": f"{pluralise(len(seen.compared), 'parameter')} between the ranks{matches}",
        "Left out": "; ".join(left_out) or "none",
    }
    _show(("", ""))
    _show_facts(facts)


def doubt_about_the_sandbox(read_only: list[str]) -> str:
    """Return the sentences to add to a script's failure if the sandbox may have caused it."""
    folders = f", where {format_list(read_only)} could take no overlay and was read-only" if read_only else ""
    return (
        f" The cause may be the checker's private view of the files{folders}. If the script works outside the check, "
        "pass --keep-files, which lets it write to your real files."
    )


def warn_of_real_writes(folders: list[str]) -> None:
    say(
        f"the host mounted {format_list(folders)} during the check, so writes there that did not go through Python or "
        "torch were real. To keep a folder safe, name it in an argument of the script or in an environment variable.",
        stderr=True,
    )


def show(result: CheckResult, obstacle: str, writes: list[str]) -> None:
    """Print the findings, notes, evidence and verdict. `obstacle` says why the check is incomplete, if it is."""
    findings, notes, seen, _ = result
    for finding in findings:
        _show_finding(finding, finding.cause.code, "red")
    for note in notes:
        _show_finding(note, f"note: {note.cause.code}?", "yellow")
    if seen.steps:
        _show_evidence(seen)
    if names := sorted(map(_relative, writes), key=os.path.isabs):
        _show_facts({"Not written": format_list(names, 12)})
    extent = f"{pluralise(seen.steps, 'optimizer step')} on {pluralise(seen.ranks, 'rank')}"
    extent += f", with {pluralise(len(notes), 'note')}." if notes else "."
    _show(("", ""))
    if findings:
        say(f"{pluralise(len(findings), 'finding')} in {extent}" + (obstacle and f" There may be more: {obstacle}"))
    elif obstacle:
        say(f"could not check: {obstacle}")
    else:
        say(f"clean, in {extent} {pluralise(seen.epochs, 'epoch')} ended.{_about_frozen(seen)}")


def _about_frozen(seen: Evidence) -> str:
    if not (names := seen.left_out.get(FROZEN)):
        return ""
    advice = " If the script unfreezes any later, raise --steps to get there." if seen.stopped_early else ""
    return f" Frozen throughout the check, and so never compared: {format_list(names)}.{advice}"

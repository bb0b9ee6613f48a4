"""Shows the findings. Everything is a `Text`, so nothing from the script is read as markup."""

from __future__ import annotations

import linecache
import os
import re

from rich.console import Console
from rich.text import Text

from instep._base.errors import counted, name_ranks, name_some
from instep._check.findings import Finding
from instep._check.journal import Line

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def _show(*parts: tuple[str, str]) -> None:
    console = Console(soft_wrap=True)
    harmless = ((_CONTROL.sub("?", text).encode(console.encoding, "replace"), style) for text, style in parts)
    console.print(Text.assemble(*((data.decode(console.encoding), style) for data, style in harmless)))


def note(text: str) -> None:
    _show(("instep check: ", "bold"), (text, ""))


def _place(line: Line) -> str:
    relative = os.path.relpath(line[0])
    return f"{line[0] if relative.startswith(os.pardir) else relative}:{line[1]}"


def show_finding(finding: Finding) -> None:
    _show(("\n" + finding.cause.code, "bold red"), ("  " + _place(finding.line), "bold"))
    for line in (finding.line, *finding.other_lines):
        _show((f"  {line[1]:>4} | ", "dim"), (linecache.getline(*line).strip(), "cyan"))
    _show(("  " + finding.message.replace("\n", "\n  "), ""))
    facts = {
        "Parameters": name_some(list(finding.parameters)),
        "Seen on": name_ranks(finding.ranks),
        "Evidence": finding.evidence,
        "Fix": finding.cause.fix,
        "With instep": finding.cause.under_run,
    }
    for label, text in facts.items():
        if text:
            _show((f"  {label + ':':<13}", "bold"), (text, ""))


def show_verdict(findings: list[Finding], steps: int, ranks: int, obstacle: str) -> None:
    extent = f"{counted(steps, 'optimizer step')} on {counted(ranks, 'rank')}"
    _show(("", ""))
    if findings:
        note(f"{counted(len(findings), 'finding')} in {extent}." + (obstacle and f" There may be more: {obstacle}"))
    else:
        note(f"could not check: {obstacle}" if obstacle else f"clean, in {extent}.")

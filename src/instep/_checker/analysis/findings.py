"""Collects findings and notes, so that each appears once."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from instep._checker.analysis.causes import CAUSES, NOTES, Cause
from instep._checker.journal import Line, Symptom


@dataclass
class Finding:
    """One finding or note, as the report shows it."""

    cause: Cause
    line: Line
    detail: str = ""
    evidence: str = ""
    ranks: set[int] = field(default_factory=set)
    parameters: dict[str, None] = field(default_factory=dict)  # a set that keeps the model's order
    other_lines: list[Line] = field(default_factory=list)

    @property
    def message(self) -> str:
        return self.cause.message.format(detail=self.detail)

    def as_json(self) -> dict[str, object]:
        return {
            "code": self.cause.code,
            "file": self.line[0],
            "line": self.line[1],
            "ranks": sorted(self.ranks),
            "parameters": list(self.parameters),
            "message": f"{self.message} {self.evidence}".strip(),
            "fix": f"{self.cause.fix} {self.cause.under_run}".strip(),
        }


class FindingSet:
    """The findings and notes so far, by their code and line."""

    def __init__(self) -> None:
        self.findings: dict[tuple[str, Line], Finding] = {}
        self.notes: dict[tuple[str, Line], Finding] = {}

    def add(self, symptom: Symptom, ranks: Iterable[int], evidence: str = "") -> None:
        causes, found = (CAUSES, self.findings) if symptom.cause in CAUSES else (NOTES, self.notes)
        cause = causes[symptom.cause]
        finding = found.setdefault((cause.code, symptom.line), Finding(cause, symptom.line, symptom.detail))
        finding.evidence = finding.evidence or evidence
        finding.ranks.update(ranks)
        finding.parameters.update(dict.fromkeys(symptom.parameters))

    def because_of(self, *causes: str) -> list[Finding]:
        return [finding for finding in self.findings.values() if finding.cause in [CAUSES[one] for one in causes]]

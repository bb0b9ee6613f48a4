"""Turns the ranks' journals into findings, notes and evidence. This is a pure function."""

from __future__ import annotations

from typing import NamedTuple

from instep._check import collectives, evidence, forks, local_values, means, replicas, resumes, samples, steps
from instep._check.evidence import Evidence
from instep._check.findings import Finding, Found
from instep._check.journal import Journals, before, of_kind


class Result(NamedTuple):
    findings: list[Finding]
    notes: list[Finding]
    evidence: Evidence
    lacking: str


def analyse(journals: Journals, stalled: bool) -> Result:
    """`stalled` says that the ranks had stood still for a while when their time was up."""
    journals, mismatches = _up_to_a_mismatch(journals, stalled)
    found = Found()
    for rank, entry in of_kind(journals, "finding"):
        found.add(entry["symptom"], [rank])
    for rank, entry in of_kind(journals, "forecast") if any(of_kind(journals, "parked")) else ():
        found.add(entry["symptom"], [rank])
    if symptom := samples.compare(journals):
        found.add(symptom, journals)
    of_a_batch = steps.tensors_of_a_batch(journals)
    matched, comparison = steps.matched(journals, set(of_a_batch)), replicas.Comparison(found, journals)
    matches = {}
    if symptom := local_values.different_order(journals):  # all gradients are mixed up then
        found.add(symptom, journals)
        mismatches = []
    else:
        local_values.compare_metrics(journals, found)
        for step in matched:
            comparison.take(step)
        matches = means.compare(matched, found)
        local_values.compare_buffers(matched, found)
        local_values.compare_counts(matched, found)
    if not mismatches and not found.findings and (symptom := forks.at_an_epochs_end(journals)):
        found.add(symptom, journals)
    if not mismatches and (symptom := local_values.local_stop(journals)):
        found.add(symptom, journals)
    # A rank that keeps out of DDP's reduction leaves the others waiting. So does one that resumed at a later epoch.
    keeps_out = found.because_of("bypass", "unused", "untracked", "dropped")
    if any(len(finding.ranks) < len(journals) for finding in keeps_out) or found.because_of("load"):
        mismatches = []
    for mismatch in mismatches:
        resumes.add_to(mismatch, journals)
    seen = evidence.gather(journals, matched, matches, of_a_batch)
    findings = [*found.findings.values(), *mismatches[:1]]
    notes = [note for place, note in found.notes.items() if place not in found.findings]
    return Result(findings, notes, seen, evidence.what_is_lacking(journals, seen, matches))


def _up_to_a_mismatch(journals: Journals, stalled: bool) -> tuple[Journals, list[Finding]]:
    mismatches = []
    for parting in list(collectives.partings(journals)):
        fates = {collectives.fate(journals.get(rank, ())) for rank in parting.absent}
        if parting.is_conflict or fates == {"gone"} or (stalled and not fates & {"failed", "parked"}):
            mismatches.append(collectives.explain(parting, journals))
        if parting.is_conflict:  # whatever came after it is garbage
            journals = {rank: before(entries, parting.calls.get(rank)) for rank, entries in journals.items()}
    return journals, mismatches

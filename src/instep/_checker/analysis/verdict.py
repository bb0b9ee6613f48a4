"""Turns the ranks' journals into findings, notes and evidence. This is a pure function."""

from __future__ import annotations

from typing import NamedTuple

from instep._checker.analysis import evidence, matching
from instep._checker.analysis.causes import CAUSES
from instep._checker.analysis.evidence import Evidence
from instep._checker.analysis.findings import Finding, FindingSet
from instep._checker.analysis.gradients import means, replicas, resumes
from instep._checker.analysis.ranks import divergence, files, local_values, mismatches, same_data, samples
from instep._checker.journal import Journals, Symptom, before, of_kind


class CheckResult(NamedTuple):
    """The analysis of one run. `lacking` says why there is too little evidence for a clean verdict, if so."""

    findings: list[Finding]
    notes: list[Finding]
    evidence: Evidence
    lacking: str


def analyse(
    journals: Journals, stalled: bool, hosts: int = 1, trusts_forecasts: bool = True, suspects_divisions: bool = True
) -> CheckResult:
    """Return what the journals show. `stalled` says that the ranks had stood still for a while when time was up.

    The last two arguments are false once a further run has settled those questions: see `_cli.check`.
    """
    journals, hangs = _up_to_a_mismatch(journals, stalled)
    found = FindingSet()
    for rank, entry in of_kind(journals, "finding"):
        found.add(entry["symptom"], [rank])
    for rank, forecast in open_forecasts(journals) if trusts_forecasts else ():
        found.add(forecast, [rank])
    loops = samples.on_all_ranks(journals) if len(journals) > 1 else []
    on_one_host = [local_values.one_device(journals)] if hosts == 1 else []
    for each in filter(None, (same_data.compare(journals, loops), *on_one_host, *files.races(journals))):
        found.add(each, journals)
    of_a_batch = matching.tensors_of_a_batch(journals)
    matched = matching.matched(journals, set(of_a_batch))
    comparison = replicas.ReplicaComparison(found, journals, replicas.averaged_as_weights(matched))
    matches = {}
    if symptom := local_values.different_order(journals):  # all gradients are mixed up then
        found.add(symptom, journals)
        hangs = []
    else:
        local_values.compare_metrics(journals, found)
        for step in matched:
            comparison.add_step(step)
        matches = means.compare(matched, found, suspects_divisions)
        local_values.compare_buffers(matched, found)
        local_values.compare_counts(matched, found)
    if not hangs and not found.findings and (symptom := divergence.at_an_epochs_end(journals)):
        found.add(symptom, journals)
    if not hangs and (symptom := local_values.local_stop(journals)):
        found.add(symptom, journals)
    # A figure of each rank's own that steers the run has been reported where it does so.
    steers = hangs or found.because_of(
        "local metric", "local metric in Lightning", "local stop", "stops alone", "rates"
    )
    if not steers and (symptom := samples.unreduced_evaluation(loops)):
        found.add(symptom, journals)
    # A rank that keeps out of DDP's reduction leaves the others waiting. So does one that resumed at a later epoch.
    keeps_out = found.because_of("bypass", "unused", "untracked", "dropped")
    if any(len(finding.ranks) < len(journals) for finding in keeps_out) or found.because_of("load"):
        hangs = []
    for mismatch in hangs:
        resumes.add_to(mismatch, journals)
    seen = evidence.collect(journals, matched, matches, of_a_batch)
    findings = [*found.findings.values(), *hangs[:1]]
    notes = [note for place, note in found.notes.items() if place not in found.findings]
    return CheckResult(findings, notes, seen, evidence.what_is_lacking(journals, seen, matches))


def open_forecasts(journals: Journals) -> list[tuple[int, Symptom]]:
    """Return the forecasts, with their ranks, that the check ended too soon to prove right or wrong."""
    if not any(of_kind(journals, "parked")):
        return []
    withdrawn = {(rank, entry["symptom"]) for rank, entry in of_kind(journals, "withdrawal")}
    forecasts = [(rank, entry["symptom"]) for rank, entry in of_kind(journals, "forecast")]
    return [forecast for forecast in forecasts if forecast not in withdrawn]


def with_two_hosts(result: CheckResult, journals: Journals, apart: CheckResult) -> CheckResult:
    """Add what showed only on two hosts. A script may be meant for one, so only its sharding can be a finding.

    A script that seeds by the local rank, and makes up its data, has no shards.
    """
    known = {(each.cause.code, each.line) for each in result.notes}
    of_shares = [CAUSES[name] for name in ("one shard", "overlap by sampler", "overlap by split", "never read")]
    findings, notes = list[Finding](), list(result.notes)
    for finding in (each for each in apart.findings if (each.cause.code, each.line) not in known):
        finding.evidence = "This shows only when the ranks are on two hosts, where each has LOCAL_RANK 0."
        is_sure = finding.cause in of_shares or (
            finding.cause.code == "same-data" and same_data.have_equal_rng_states(journals)
        )
        (findings if is_sure else notes).append(finding)
    return result._replace(findings=findings, notes=notes)


def _up_to_a_mismatch(journals: Journals, stalled: bool) -> tuple[Journals, list[Finding]]:
    """Return the journals up to the ranks' first conflicting collectives, and the mismatches that are certain."""
    explained = []
    for mismatch in list(mismatches.first_mismatches(journals)):
        states = {mismatches.status_of(journals.get(rank, ())) for rank in mismatch.absent}
        if mismatch.is_conflict or states == {"gone"} or (stalled and not states & {"failed", "parked"}):
            explained.append(mismatches.explain(mismatch, journals))
        if mismatch.is_conflict:  # whatever came after it is garbage
            journals = {rank: before(entries, mismatch.calls.get(rank)) for rank, entries in journals.items()}
    return journals, explained

"""What a check has seen, and whether that is enough to call a script clean."""

from __future__ import annotations

from dataclasses import dataclass

from instep._checker.analysis.matching import Key, MatchedStep, any_of, differ
from instep._checker.journal import Journals, of_kind

OF_A_BATCH = "optimised for one batch"
FROZEN = "frozen"


@dataclass
class Evidence:
    """What a check has seen. The fields are those of the JSON."""

    ranks: int
    steps: int
    stopped_early: bool
    epochs: int  # passes over a DataLoader that trained and ended, on every rank
    shortened: bool  # whether the checker ended some passes early
    reductions: dict[str, int]  # on the rank with the most: "ddp", "script", and "data_parallel"
    compared: list[str]  # between the ranks
    averaged: list[str]  # those of them whose gradient is the mean of the local ones, or a multiple
    compressed: list[str]
    left_out: dict[str, list[str]]  # by the reason


def collect(
    journals: Journals, steps: list[MatchedStep], matches: dict[Key, str], of_a_batch: dict[str, str]
) -> Evidence:
    entries = [entry for _, entry in of_kind(journals, "step")]
    compared: dict[Key, str] = {}
    uncompared: dict[Key, tuple[str, str]] = {}
    for step in steps:
        for key, snapshots in step.parameters.items():
            snapshot, gradients = any_of(snapshots), [snapshot.gradient for snapshot in snapshots.values()]
            if not any(gradients):
                if key not in uncompared or uncompared[key][0] == FROZEN:
                    is_frozen = all(snapshot.is_frozen for snapshot in snapshots.values())
                    uncompared[key] = FROZEN if is_frozen else "no gradient", snapshot.name
            elif len(snapshots) == 1:
                uncompared[key] = "on one rank only", snapshot.name
            elif snapshot.suspect and snapshot.suspect.cause == "hook" and differ(gradients):
                uncompared[key] = "left apart by a communication hook", snapshot.name
            else:
                compared[key] = snapshot.name
    omitted = [pair for key, pair in uncompared.items() if key not in compared]
    omitted += [(OF_A_BATCH, name) for name in of_a_batch.values()]
    omitted += [pair for entry in entries for pair in entry["left_out"]]
    left_out: dict[str, list[str]] = {}
    for reason, name in dict.fromkeys(omitted):
        left_out.setdefault(reason, []).append(name)
    kinds = ("ddp", "script", "data_parallel")
    return Evidence(
        ranks=len(journals),
        steps=max((entry["number"] for entry in entries), default=0),
        stopped_early=any(of_kind(journals, "parked")),
        epochs=min((sum(each.get("trained", False) for each in own) for own in journals.values()), default=0),
        shortened=any(entry["is_early"] for _, entry in of_kind(journals, "pass")),
        reductions={kind: max((entry["reductions"][kind] for entry in entries), default=0) for kind in kinds},
        compared=list(compared.values()),
        averaged=[name for key, name in compared.items() if matches.get(key) == "averaged"],
        compressed=[name for key, name in compared.items() if matches.get(key) == "compressed"],
        left_out=left_out,
    )


def what_is_lacking(journals: Journals, evidence: Evidence, matches: dict[Key, str]) -> str:
    """Return why the script cannot be called clean even without findings, or "" if it can."""
    if errors := [entry["text"] for _, entry in of_kind(journals, "error")]:
        return f"the checker failed to follow the script.\n{errors[0]}"
    if not evidence.steps:
        return "the script took no step with a torch.optim optimizer."
    if not any(entry["world"] > 1 for _, entry in of_kind(journals, "step")):
        if evidence.reductions["data_parallel"]:
            return ""
        return "the script trained without a process group of two or more ranks, so there was nothing to compare."
    if not evidence.compared:
        advice = " Raise --steps." if OF_A_BATCH in evidence.left_out else ""
        return f"no gradient could be compared between ranks. All are left out: {'; '.join(evidence.left_out)}.{advice}"
    if matches:
        return ""
    snapshots = (snapshot for _, entry in of_kind(journals, "step") for snapshot in entry["parameters"].values())
    if not any(any(memoryview(snapshot.gradient.sketch).cast("f")) for snapshot in snapshots if snapshot.gradient):
        return "all gradients were zero at every step, so nothing shows whether they are averaged."
    if not any(evidence.reductions.values()):
        return "nothing was reduced. The ranks' gradients are equal only because they compute the same."
    return "the ranks' local gradients never differed, or were never seen, so nothing shows that they are averaged."

"""The end of a loop over a batch's parts, at which all ranks meet.

A rank that has run its parts, or has none, goes along with the others' backward passes until they have come too.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from instep._base.errors import MismatchError, RefusalError, name_some, rank_table
from instep._protocol.header import IN_PARTS, QUESTION, Claim, Ending, Header, Kind, point
from instep._runtime.backward import go_along, run_rounds
from instep._runtime.process import Runtime
from instep._runtime.visit import Visit
from instep._sync import rows
from instep._sync.group import Group, Meeting
from instep._sync.rounds.ballot import Occasion
from instep._sync.summing import Summing

_DOING = "the end of the loop over a batch's parts"
_NUMBER = struct.Struct("<d")


class Offer(NamedTuple):
    """What rides on the header, so that a step's loss takes no exchange of its own."""

    number: float = 0.0
    form: int = 0  # on which the ranks that have one must agree
    has_more: bool = False


class Ended(NamedTuple):
    group: Group
    meeting: Meeting
    total: float  # of the ranks' numbers
    form: Claim
    has_more: bool
    has_trained: bool
    zipped: list[str]  # the other batches that were gone through side by side with this one
    summing: Summing


def end(runtime: Runtime, visit: Visit, offer: Offer) -> Ended:
    group, companions = visit.group(), _companions(runtime, visit)
    remarks, summing = _remarks(visit, group, companions), visit.terms.summing
    summing.end_parts()
    meeting = _wait_for_all(runtime, visit, group, offer, bool(remarks))
    tally = meeting.decision.tally
    votes = dict(zip(group.members, tally.votes, strict=True))  # a round may yet drop a model that nobody needs
    with group.operation():
        numbers = meeting.rows or group.control.gather_bytes(_NUMBER.pack(offer.number))
        reports = group.control.gather_by_name(remarks) if tally.ending & Ending.REMARKS else {}
    for each in (*companions, visit):
        each.finish()
    runtime.passes.note_loop()
    if tally.ending & Ending.TRAINED:
        _finish_training(runtime, visit, group, tally, reports)
    summing.close(is_done=True)
    _refuse_unruled(reports)
    visit.combine_buffers(group, meeting, votes)
    awaits_backward = torch.is_grad_enabled() and not tally.ending & Ending.TRAINED
    runtime.parts.expect_backward_of(visit.batch if awaits_backward else "")
    total = sum(number for (number,) in _NUMBER.iter_unpack(numbers))
    has_trained = bool(tally.ending & Ending.TRAINED)
    return Ended(group, meeting, total, tally.loss, tally.flag, has_trained, _zipped(reports), summing)


def _companions(runtime: Runtime, visit: Visit) -> list[Visit]:
    """List the loops that end with this one, since `zip` never asks for their ends."""
    others = [other for other in runtime.parts.open if other is not visit]
    if runtime.parts.first not in (visit, None) or not all(other.is_at_last_part for other in others):
        visit.refuse_inner_loop()
    return others


def _remarks(visit: Visit, group: Group, companions: Sequence[Visit]) -> dict[str, Any]:
    remarks = {
        "zipped": [other.batch for other in companions],
        "cleared": [member.number for member in group.members if member.replica in visit.cleared],
        "unruled": [] if visit.buffers is None else visit.buffers.changed_without_a_rule(),
    }
    return {topic: news for topic, news in remarks.items() if news}


def _wait_for_all(runtime: Runtime, visit: Visit, group: Group, offer: Offer, has_remarks: bool) -> Meeting:
    def header() -> Header:
        ending = Ending.HERE | Ending.REMARKS * has_remarks
        if visit.has_trained:
            ending |= Ending.TRAINED | Ending.OWES_MEAN * any(replica.ledger.pending for replica in visit.deferred)
            ending |= Ending.WORKED_LOCALLY * visit.has_worked_locally
        return Header(
            row_bytes=Claim.of(_NUMBER.size),
            loss=Claim.of(offer.form) if offer.form else Claim(),
            flag=offer.has_more,
            ending=ending,
            votes=() if visit.buffers is None else visit.buffers.votes(group, visit.reached),
        )

    while True:
        with group.operation():
            meeting = group.meet(header, _DOING, row=_NUMBER.pack(offer.number), batch=visit.batch)
        others_are_at = meeting.decision.tally.point
        if not others_are_at:
            return meeting
        if others_are_at == IN_PARTS:
            go_along(runtime, group)
        elif others_are_at == QUESTION and not visit.terms.own_parts:
            rows.answer(group)
        else:
            with group.operation():
                group.meet_at(Kind.END_OF_PARTS, _DOING)  # which is a dispute


def _finish_training(runtime: Runtime, visit: Visit, home: Group, tally: Header, reports: dict[int, Any]) -> None:
    runtime.passes.note_training()
    if not visit.reached:
        runtime.passes.note_going_along()
    cleared = {number for report in reports.values() for number in report.get("cleared", ())}
    runtime.note_cleared_in_parts(member.replica for member in home.members if member.number in cleared)
    if tally.ending & Ending.OWES_MEAN:  # no last part has reached these gradients
        groups = [group for group in runtime.groups if group.members]
        run_rounds(runtime, {group: _owed(visit, group, is_home=group is home) for group in groups})
    if tally.ending & Ending.WORKED_LOCALLY:
        for replica in home.replicas:
            replica.ledger.note_local_work()


def _owed(visit: Visit, group: Group, is_home: bool) -> Occasion:
    fired = {replica: replica.ledger.pending for replica in group.replicas if replica in visit.deferred}
    return Occasion(
        "backward", Header(IN_PARTS if is_home else point(Kind.BACKWARD)), fired, summing=visit.terms.summing
    )


def _refuse_unruled(reports: dict[int, Any]) -> None:
    by_model: dict[str, set[str]] = {}
    for title, name in (pair for report in reports.values() for pair in report.get("unruled", ())):
        by_model.setdefault(title, set()).add(name)
    if by_model:
        listed = "; ".join(f"{', '.join(sorted(names))} of {title}" for title, names in by_model.items())
        raise RefusalError(
            f"a part has changed buffers that have no rule for combining the parts' changes: {listed}.\n"
            "Give each a rule, as in instep.replicate(model, buffers={name: rule}): 'sum', 'mean', 'min', 'max', or "
            "'rank0' for the first part's value. Or change them outside the parts. Register a cache with "
            "persistent=False."
        )


def _zipped(reports: dict[int, Any]) -> list[str]:
    zipped: dict[int, list[str]] = {rank: own["zipped"] for rank, own in reports.items() if "zipped" in own}
    if len(set(map(tuple, zipped.values()))) > 1:
        table = rank_table({rank: [name_some(batches)] for rank, batches in zipped.items()})
        raise MismatchError(f"the ranks zip this batch with different batches.\n{table}\nZip the same on all.")
    return next(iter(zipped.values()), [])

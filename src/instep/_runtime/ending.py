"""The end of a loop over a batch's parts: one exchange of headers, and the sum of the gradients.

A rank that has no part waits here, and answers the collective calls of the others' parts with nothing.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable
from typing import NamedTuple

import torch

from instep._model.replica import Replica
from instep._protocol import decide
from instep._protocol.header import AFTER_PARTS, QUESTION, Claim, Ending, Header, Kind, Vote, point
from instep._protocol.masks import ModelMask
from instep._runtime.backward import run_rounds
from instep._runtime.loop import Loop
from instep._runtime.process import Runtime
from instep._sync import rows
from instep._sync.buffers.in_parts.recomputed import RecomputedNorms
from instep._sync.group import Group, Meeting
from instep._sync.rounds.ballot import Occasion
from instep._sync.rounds.round import Round
from instep._sync.summing import Summing

_DOING = "the end of a batch's parts"
_NUMBER = struct.Struct("<d")


class Offer(NamedTuple):
    """What rides on the header, so that a step's loss takes no exchange of its own."""

    number: float = 0.0
    form: int = 0  # on which the ranks that have one must agree
    has_more: bool = False
    has_denominators: bool = False


class Ended(NamedTuple):
    group: Group
    meeting: Meeting
    total: float  # of the ranks' numbers
    form: Claim
    has_more: bool
    has_trained: bool
    has_denominators: bool
    summing: Summing
    recomputed_norms: RecomputedNorms


def end(runtime: Runtime, loop: Loop, offer: Offer) -> Ended:
    group, summing, row = loop.group, loop.terms.summing, _NUMBER.pack(offer.number)
    members = group.members  # the sum may yet drop a model that nobody needs
    summing.end_parts()
    meet = _meet_and_sum if loop.terms.trains else _meet
    meeting = _wait_for_all(loop, functools.partial(meet, runtime, loop, _header(runtime, loop, offer), row))
    tally = meeting.decision.tally
    with group.operation():
        numbers = meeting.rows or group.control.gather_bytes(row)
    summing.close(is_done=True)
    loop.close()
    runtime.passes.note_loop()
    if has_trained := bool(tally.ending & Ending.TRAINED):
        _finish_training(runtime, loop, tally)
    recomputed_norms = loop.buffers.combine(group, meeting, dict(zip(members, tally.votes, strict=True)))
    with group.operation():
        runtime.run.draws.settle(group.control, loop.generators, tally.draws.disputed)
    runtime.parts.expect_backward_of(loop.batch if torch.is_grad_enabled() and not has_trained else "")
    total = sum(number for (number,) in _NUMBER.iter_unpack(numbers))
    has_denominators = bool(tally.ending & Ending.HAS_DENOMINATORS)
    return Ended(
        group, meeting, total, tally.loss, tally.flag, has_trained, has_denominators, summing, recomputed_norms
    )


def _header(runtime: Runtime, loop: Loop, offer: Offer) -> Header:
    at_home = loop.to_reduce.intersection(loop.group.replicas)
    ending = Ending.HERE | Ending.TRAINED * loop.has_trained | Ending.WORKED_LOCALLY * loop.has_worked_locally
    ending |= Ending.REACHED_OTHER_GROUPS * bool(loop.to_reduce & loop.reached - at_home)
    return Header(
        point=AFTER_PARTS if at_home else Claim(),
        row_bytes=Claim.of(_NUMBER.size),
        loss=Claim.of(offer.form) if offer.form else Claim(),
        draws=runtime.run.draws.claim(loop.generators),
        flag=offer.has_more,
        ending=ending | Ending.HAS_DENOMINATORS * offer.has_denominators,
        restarted=loop.has_restarted,
    )


def _wait_for_all(loop: Loop, meet: Callable[[], Meeting]) -> Meeting:
    while decide.is_beside_the_parts(tally := (meeting := meet()).decision.tally):
        if tally.point == QUESTION and not loop.terms.has_own_parts:
            rows.answer(loop.group)
        else:
            with loop.group.operation():
                loop.group.meet_at(Kind.END_OF_PARTS, _DOING)  # which is a dispute
    return meeting


def _meet(runtime: Runtime, loop: Loop, header: Header, row: bytes) -> Meeting:
    votes = tuple(loop.buffers.add_to_vote((), member, Vote()) for member in loop.group.members)
    with loop.group.operation():
        return loop.group.meet(lambda: header._replace(votes=votes), _DOING, row=row, batch=loop.batch)


def _meet_and_sum(runtime: Runtime, loop: Loop, header: Header, row: bytes) -> Meeting:
    group = loop.group

    def note_summed(*_: object) -> None:
        assert group.last_decision is not None
        works = zip(group.members, group.last_decision.works, strict=True)
        loop.gradients.note_summed({member.replica: work.wanted for member, work in works})

    occasion = Occasion(
        _DOING,
        header,
        _written(loop, group),
        summing=loop.terms.summing,
        batch=loop.batch,
        row=row,
        add_to_vote=functools.partial(loop.buffers.add_to_vote, loop.reached),
        before_commit=note_summed,
    )
    with runtime.lock:
        runtime.refuse_outgrown(group)
        (sync := Round(group, occasion)).run()
    return sync.meeting


def _written(loop: Loop, group: Group) -> dict[Replica, ModelMask]:
    return {replica: replica.ledger.pending for replica in loop.to_reduce & loop.reached if replica in group.replicas}


def _finish_training(runtime: Runtime, loop: Loop, tally: Header) -> None:
    runtime.passes.note_training()
    if not loop.reached:
        runtime.passes.note_going_along()
    if tally.ending & Ending.REACHED_OTHER_GROUPS:
        others, header = (each for each in runtime.groups if each is not loop.group), Header(point(Kind.BACKWARD))
        with runtime.lock:
            run_rounds(
                runtime, {each: Occasion("backward", header, _written(loop, each)) for each in others if each.members}
            )
    if tally.ending & Ending.WORKED_LOCALLY:
        for replica in loop.group.replicas:
            replica.ledger.note_local_work()

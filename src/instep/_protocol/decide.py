"""What follows from a tally. Every rank computes this from the same two values, so all act alike."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import NamedTuple

from instep._protocol import plan
from instep._protocol.agreed import Agreed, Model
from instep._protocol.header import Header, Kind, Vote
from instep._protocol.masks import NOTHING, ModelMask

_RIDES_REMEMBERED = 8
_RESTARTS_WITHOUT_A_STEP = 12  # after so many, the weights are taken to be updated by hand
_WRITTEN_EVERY_TURNS = 4
_STEPS = (Kind.STEP, Kind.IN_STEP)
_SHADOWED = (Kind.NONE, Kind.BACKWARD, *_STEPS, Kind.PASS)  # what an idle rank can go along with


class Dispute(enum.Enum):
    """Each is an error on all ranks, before any weight changes."""

    FAILURE = enum.auto()
    POINTS = enum.auto()
    BATCHES = enum.auto()
    EARLY_CLIP = enum.auto()
    LOCAL_NORM = enum.auto()
    SCALES = enum.auto()
    SHARDS = enum.auto()
    IDLE_OWNER = enum.auto()
    EDITS = enum.auto()


def dispute(agreed: Agreed, tally: Header) -> Dispute | None:
    if tally.failed:
        return Dispute.FAILURE
    if tally.point.disputed or (tally.idle and tally.kind not in _SHADOWED):
        return Dispute.POINTS
    if tally.batch.disputed:
        return Dispute.BATCHES
    if tally.shard.disputed or (tally.shard.value and any(vote.held & vote.unheld for vote in tally.votes)):
        return Dispute.SHARDS
    if tally.shard.value and tally.idle:
        return Dispute.IDLE_OWNER
    # A mean that is scaled on all ranks is still right, but not beside values that are scaled before they are summed.
    if any(vote.edits.disputed or (vote.edits.value and is_at_odds(tally)) for vote in tally.votes):
        return Dispute.EDITS
    in_doubt = [(vote, vote.asked & vote.unsure & vote.present) for vote in tally.votes]
    if tally.clips and any(vote.trail.disputed and vote.clipped & mask for vote, mask in in_doubt):
        return Dispute.EARLY_CLIP
    if is_at_odds(tally):
        return None
    if tally.given_norm.disputed and any(mask for _, mask in in_doubt):
        return Dispute.LOCAL_NORM
    return Dispute.SCALES if tally.scaled.disputed and any(each.wanted for each in work(agreed, tally)) else None


def is_at_odds(tally: Header) -> bool:
    """Whether only some ranks have come to clip, measure or look on. Those give way, and the others exchange again.

    To average there and then would be wrong: a peer that is further on may have scaled its gradients since.
    """
    return tally.looks_on or tally.measures.disputed or bool(tally.point) + tally.clips + bool(tally.measures) > 1


def gives_way(own: Header, tally: Header) -> bool:
    if tally.looks_on:
        return own.looks_on or own.idle
    return own.idle or bool(own.measures) or (own.clips and bool(tally.point))


class Work(NamedTuple):
    """What is to be done for one model."""

    wanted: ModelMask  # the gradients that are to be equal afterwards
    may_be_equal: bool  # they were only edited, so checksums say whether they must travel
    copies_buffers: bool
    owes_buffers: bool  # afterwards


def work(agreed: Agreed, tally: Header) -> list[Work]:
    pairs = list(zip(agreed.models, tally.votes, strict=True))
    wanted = [_wanted(model, vote, tally) for model, vote in pairs]
    works = []
    for (model, vote), mask in zip(pairs, wanted, strict=True):
        # Buffers that are combined may be in a model that no gradient reaches, such as a normaliser.
        combines, is_backward = bool(model.options.buffers), tally.kind == Kind.BACKWARD
        if is_backward:
            is_due, may_copy = vote.reached or combines, not vote.buffers_busy
        else:
            is_due = model.owes_buffers or bool(mask) or (combines and any(wanted))
            may_copy = bool(tally.point) and (combines or bool(vote.held))
        is_due &= model.options.syncs_buffers
        copies, may_be_equal = is_due and may_copy, not is_backward and not mask & vote.pending
        works.append(Work(mask, may_be_equal, copies, owes_buffers=(is_due or model.owes_buffers) and not copies))
    return works


def _wanted(model: Model, vote: Vote, tally: Header) -> ModelMask:
    if vote.changed:
        return NOTHING
    if tally.kind == Kind.BACKWARD:
        return (vote.fired | vote.pending) & model.owned if vote.reached else NOTHING
    suspect = (vote.asked | vote.held) & vote.unsure
    if vote.trail.disputed and not tally.scaled.disputed:
        # Ranks that step different parameters may clip different ones, too.
        suspect |= (vote.clipped & vote.held) - vote.unheld
    return NOTHING if model.options.replicas_may_differ else suspect & vote.present & model.owned


def final(vote: Vote, wanted: ModelMask) -> ModelMask:
    """The gradients for which a bucket that has left brings the right mean."""
    return wanted - vote.irregular - vote.rewritten - vote.withheld


def needs_another_vote(tally: Header, works: Sequence[Work]) -> bool:
    """After all ranks have scanned their models, and agreed on those that have changed."""
    has_work = any(each.wanted or each.copies_buffers for each in works)
    return (tally.hasty and has_work) or any(vote.changed and vote.reached for vote in tally.votes)


def looks_for_drift(agreed: Agreed, tally: Header, works: Sequence[Work]) -> bool:
    """Weights may differ on purpose between two backward passes, and between two steps on the same gradients."""
    if tally.kind == Kind.BACKWARD:
        return agreed.restarts >= _RESTARTS_WITHOUT_A_STEP or any(vote.wrote_in_backward for vote in tally.votes)
    return tally.kind == Kind.STEP and (not agreed.just_stepped or any(each.wanted for each in works))


def written_and_due(agreed: Agreed, model: Model, vote: Vote) -> ModelMask:
    """The weights that this turn of the drift check sums whole. Equal writes at every step must stay cheap."""
    return NOTHING if agreed.drift_turn % _WRITTEN_EVERY_TURNS else model.written | vote.written


def is_watched(model: Model, vote: Vote, tally: Header) -> bool:
    """For drift. An idle rank's weights fall behind on purpose."""
    differs_on_purpose = tally.idle or vote.may_drift or model.options.replicas_may_differ
    return model.options.on_drift != "ignore" and not vote.changed and not differs_on_purpose


def clipping_left(vote: Vote, settled: ModelMask) -> ModelMask:
    """The gradients that the ranks may have clipped differently, and that a later step must still look at."""
    return (vote.clipped & vote.present) - settled - vote.held if vote.trail.disputed else NOTHING


def after_exchange(agreed: Agreed, tally: Header) -> Agreed:
    return agreed._replace(some_idle=tally.idle, rides=(*agreed.rides, tally.row_bytes.value)[-_RIDES_REMEMBERED:])


def commit(agreed: Agreed, tally: Header, works: Sequence[Work], surveys: Sequence[Sequence[int]] = ()) -> Agreed:
    """The state after the work of a round."""
    steps, is_backward = tally.kind == Kind.STEP, tally.kind == Kind.BACKWARD
    models, looked = [], looks_for_drift(agreed, tally, works)
    for model, vote, done in zip(agreed.models, tally.votes, works, strict=True):
        local = vote.pending if tally.point else vote.unsure & vote.present
        written = (model.written | vote.written) - (written_and_due(agreed, model, vote) if looked else NOTHING)
        written |= vote.held & vote.unheld  # stepped by some ranks only
        models.append(model._replace(still_local=local - done.wanted, owes_buffers=done.owes_buffers, written=written))
    after = agreed._replace(
        models=tuple(models),
        plan=plan.learn(agreed.plan, models, tally.votes, surveys) if is_backward else agreed.plan,
        steps=agreed.steps + steps,
        just_stepped=steps or (agreed.just_stepped and not any(done.wanted for done in works)),
        restarts=0 if steps else agreed.restarts + tally.restarted,
        drift_turn=agreed.drift_turn + looked,
    )
    return without_unneeded(after, tally)


def without_unneeded(agreed: Agreed, tally: Header) -> Agreed:
    needed = tuple(model for model, vote in zip(agreed.models, tally.votes, strict=True) if vote.needed)
    return agreed if len(needed) == len(agreed.models) else agreed._replace(models=needed, plan=plan.first_plan(needed))


def with_model(agreed: Agreed, model: Model) -> Agreed:
    """The state once the ranks have compared a model that is new or has changed."""
    known = {other.number: other for other in agreed.models}
    if (old := known.get(model.number)) is not None:
        model = model._replace(owes_buffers=old.owes_buffers)
        if old._replace(still_local=NOTHING, written=NOTHING, state_owners=()) == model:
            return agreed
    models = tuple((known | {model.number: model}).values())
    return agreed._replace(models=models, plan=plan.first_plan(models), models_ever=agreed.models_ever + (old is None))

"""What follows from a tally. Every rank computes this from the same two values, so all act alike."""

from __future__ import annotations

import enum
import itertools
import operator
from collections.abc import Sequence
from typing import NamedTuple

from instep._protocol import plan
from instep._protocol.agreed import Agreed, Model
from instep._protocol.header import AFTER_PARTS, Header, Kind, Vote
from instep._protocol.masks import NOTHING, ModelMask
from instep._protocol.memory import remember_by_equality

_RIDES_REMEMBERED = 8
_RESTARTS_WITHOUT_A_STEP = 12  # after so many, the weights are taken to be updated by hand
_PASSES_WITHOUT_A_STEP = 64  # the same, for a hook that uses up each gradient, so that none is seen to be cleared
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


class Work(NamedTuple):
    """What is to be done for one model."""

    wanted: ModelMask  # the gradients that are to be equal afterwards
    may_be_equal: bool  # they were only edited, so checksums say whether they must travel
    copies_buffers: bool
    owes_buffers: bool  # afterwards
    final: ModelMask  # the wanted gradients for which a bucket that has left brings the right mean
    lacking: ModelMask  # parameters that some ranks train, and others no longer have
    clipping_left: ModelMask  # gradients that the ranks may have clipped differently, which a later step must look at
    is_watched: bool  # for drift


class Decision(NamedTuple):
    """All that follows from one tally."""

    tally: Header
    kind: Kind
    dispute: Dispute | None
    is_at_odds: bool  # the ranks have come for different things; some give way, and the others meet again
    needs_another_vote: bool  # after all ranks have scanned their models, and agreed on those that have changed
    works: tuple[Work, ...]
    averages: bool  # whether any gradient is wanted
    is_sharded: bool  # whether a sharded optimizer is about to step
    wrote_in_backward: bool  # to the weights of any model


@remember_by_equality
def decide(tally: Header, models: tuple[Model, ...]) -> Decision:
    works = _works(models, tally)
    averages = any(work.wanted for work in works)
    has_work = averages or any(work.copies_buffers for work in works)
    return Decision(
        tally,
        tally.kind,
        _dispute(tally, averages),
        _is_at_odds(tally),
        needs_another_vote=(tally.hasty and has_work) or any(vote.changed and vote.reached for vote in tally.votes),
        works=works,
        averages=averages,
        is_sharded=bool(tally.shard.value),
        wrote_in_backward=any(vote.wrote_in_backward for vote in tally.votes),
    )


def _dispute(tally: Header, averages: bool) -> Dispute | None:
    if tally.failed:
        return Dispute.FAILURE
    if tally.point.disputed or (tally.idle and (tally.ending or tally.kind not in _SHADOWED)):
        return Dispute.POINTS
    if tally.batch.disputed:
        return Dispute.BATCHES
    if tally.shard.disputed or (tally.shard.value and any(vote.held & vote.unheld for vote in tally.votes)):
        return Dispute.SHARDS
    if tally.shard.value and tally.idle:
        return Dispute.IDLE_OWNER
    in_doubt = [(vote, vote.asked & vote.unsure & vote.present) for vote in tally.votes]
    if tally.clips and any(vote.trail.disputed and vote.clipped & mask for vote, mask in in_doubt):
        return Dispute.EARLY_CLIP
    if _is_at_odds(tally):
        return None
    if tally.given_norm.disputed and any(mask for _, mask in in_doubt):
        return Dispute.LOCAL_NORM
    return Dispute.SCALES if tally.scaled.disputed and averages else None


def _is_at_odds(tally: Header) -> bool:
    """Say whether the ranks have come for different things.

    To average there and then would be wrong: a peer that is further on may have scaled its gradients since.
    """
    aims = is_beside_the_parts(tally) + tally.clips + bool(tally.measures) + bool(tally.ending) + bool(tally.optional)
    return tally.optional.disputed or tally.measures.disputed or aims > 1 or (tally.idle and bool(tally.optional))


def is_beside_the_parts(tally: Header) -> bool:
    """Say whether some rank is at a point of training that is not the end of a batch's parts."""
    return bool(tally.point) and tally.point != AFTER_PARTS


def gives_way(own: Header, tally: Header) -> bool:
    if tally.optional:
        return bool(own.optional) or own.idle
    if own.ending:
        return is_beside_the_parts(tally)
    return own.idle or bool(own.measures) or (own.clips and bool(tally.point or tally.ending))


def _works(models: Sequence[Model], tally: Header) -> tuple[Work, ...]:
    pairs = list(zip(models, tally.votes, strict=True))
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
        is_due &= model.options.syncs_buffers and not tally.ending  # the loop over the parts sees to those
        copies = is_due and may_copy
        # An idle rank's weights fall behind on purpose.
        differs_on_purpose = tally.idle or vote.may_drift or model.options.replicas_may_differ
        work = Work(
            wanted=mask,
            may_be_equal=not is_backward and not mask & vote.pending,
            copies_buffers=copies,
            owes_buffers=(is_due or model.owes_buffers) and not copies,
            final=mask - vote.irregular - vote.rewritten,
            lacking=(vote.fired | mask) & vote.absent if vote.reached or mask else NOTHING,
            clipping_left=(vote.clipped & vote.present) - mask - vote.held if vote.trail.disputed else NOTHING,
            is_watched=model.options.on_drift != "ignore" and not vote.changed and not differs_on_purpose,
        )
        works.append(work)
    return tuple(works)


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


def looks_for_drift(agreed: Agreed, decision: Decision) -> bool:
    """Weights may differ on purpose between two backward passes, and between two steps on the same gradients."""
    if decision.kind == Kind.BACKWARD:
        is_by_hand = agreed.restarts >= _RESTARTS_WITHOUT_A_STEP or agreed.passes >= _PASSES_WITHOUT_A_STEP
        return is_by_hand or decision.wrote_in_backward
    return decision.kind == Kind.STEP and (not agreed.just_stepped or decision.averages)


def sums_written_weights(agreed: Agreed) -> bool:
    """Say whether this turn of the drift check sums written weights whole. Writes at every step must stay cheap."""
    return agreed.drift_turn % _WRITTEN_EVERY_TURNS == 0


def after_exchange(agreed: Agreed, tally: Header) -> Agreed:
    rides = (*agreed.rides, tally.row_bytes.value)[-_RIDES_REMEMBERED:]
    if (agreed.some_idle, agreed.rides) == (tally.idle, rides):
        return agreed
    return agreed._replace(some_idle=tally.idle, rides=rides)


def commit(agreed: Agreed, decision: Decision, surveys: Sequence[Sequence[int]] = ()) -> Agreed:
    """Return the state after the work of a round."""
    tally, steps, looked = decision.tally, decision.kind == Kind.STEP, looks_for_drift(agreed, decision)
    models = _models_after(decision, agreed.models, looked and sums_written_weights(agreed))
    after = agreed._replace(
        models=models,
        plan=plan.learn(agreed.plan, models, tally.votes, surveys) if decision.kind == Kind.BACKWARD else agreed.plan,
        steps=agreed.steps + steps,
        just_stepped=steps or (agreed.just_stepped and not decision.averages),
        restarts=0 if steps else agreed.restarts + tally.restarted,
        passes=0 if steps else agreed.passes + (decision.kind == Kind.BACKWARD),
        drift_turn=agreed.drift_turn + looked,
    )
    return without_unneeded(after, tally)


def _models_after(decision: Decision, models: tuple[Model, ...], summed_written: bool) -> tuple[Model, ...]:
    after = []
    for model, vote, done in zip(models, decision.tally.votes, decision.works, strict=True):
        local = vote.pending if decision.tally.point else vote.unsure & vote.present
        written = NOTHING if summed_written else model.written | vote.written
        written |= vote.held & vote.unheld  # stepped by some ranks only
        after.append(model._replace(still_local=local - done.wanted, owes_buffers=done.owes_buffers, written=written))
    return tuple(after)


def without_unneeded(agreed: Agreed, tally: Header) -> Agreed:
    needed = tuple(itertools.compress(agreed.models, map(operator.attrgetter("needed"), tally.votes)))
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

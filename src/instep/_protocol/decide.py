"""Turns a reduced header into an error or into work. All ranks compute this from the same values, and act alike."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import NamedTuple

from instep._protocol import tables
from instep._protocol.agreed import AgreedModel
from instep._protocol.caching import cache_by_equality
from instep._protocol.drift import DriftFields
from instep._protocol.header import Header, ModelHeader
from instep._protocol.masks import NOTHING, ModelMask
from instep._protocol.parts import AFTER_PARTS
from instep._protocol.sync_points import SyncReason

# What a rank that is idle under `Join` can shadow.
_SHADOWED = (SyncReason.NONE, SyncReason.BACKWARD, SyncReason.STEP, SyncReason.IN_STEP, SyncReason.NO_OP)


class Mismatch(enum.Enum):
    """Each is an error on all ranks, before any weight changes. `explain.py` has their messages."""

    FAILURE = enum.auto()
    POINTS = enum.auto()
    BATCHES = enum.auto()
    EARLY_CLIP = enum.auto()
    LOCAL_NORM = enum.auto()
    SCALES = enum.auto()
    SHARDS = enum.auto()
    IDLE_OWNER = enum.auto()


class ModelWork(NamedTuple):
    """What is to be done for one model."""

    wanted: ModelMask  # the gradients that are to be equal afterwards
    may_be_equal: bool  # they were only edited, so checksums say whether they must be sent
    final: ModelMask  # the wanted gradients that have not changed since their bucket was launched
    tables: ModelMask  # gradients that are sent without their zeros, unless a bucket has taken them already
    lacking: ModelMask  # parameters that some ranks train, and others no longer have
    copies_buffers: bool
    owes_buffers: bool  # afterwards
    clipping_left: ModelMask  # gradients that the ranks may have clipped differently, which a later step must look at
    is_watched: bool  # for drift


class Decision(NamedTuple):
    """All that follows from one reduced header."""

    reduced: Header
    reason: SyncReason
    mismatch: Mismatch | None
    reasons_differ: bool  # and may: some ranks back off, and the others exchange headers again
    needs_rescan: bool  # the ranks must scan their models, agree on those that have changed, and exchange again
    models: tuple[ModelWork, ...]
    averages: bool  # whether any gradient is wanted
    is_sharded: bool  # whether a sharded optimizer is about to step
    drift: tuple[DriftFields, ...]  # of each model


@cache_by_equality
def decide(reduced: Header, models: tuple[AgreedModel, ...]) -> Decision:
    work = _work_for_all(models, reduced)
    averages = any(each.wanted for each in work)
    has_work = averages or any(each.copies_buffers for each in work)
    return Decision(
        reduced,
        reduced.reason,
        _mismatch(reduced, averages),
        _reasons_differ(reduced),
        needs_rescan=(reduced.unscanned and has_work) or any(each.changed and each.reached for each in reduced.models),
        models=work,
        averages=averages,
        is_sharded=bool(reduced.sharding.optimizer.value),
        drift=tuple(each.drift for each in reduced.models),
    )


def _mismatch(reduced: Header, averages: bool) -> Mismatch | None:
    if reduced.failed:
        return Mismatch.FAILURE
    if reduced.sync_point.differs or (reduced.idle and (reduced.parts.ended or reduced.reason not in _SHADOWED)):
        return Mismatch.POINTS
    if reduced.batch.differs:
        return Mismatch.BATCHES
    return _sharding_mismatch(reduced) or _clipping_mismatch(reduced, averages)


def _sharding_mismatch(reduced: Header) -> Mismatch | None:
    optimizer = reduced.sharding.optimizer
    if optimizer.differs or (optimizer.value and any(each.stepping & each.not_stepping for each in reduced.models)):
        return Mismatch.SHARDS
    return Mismatch.IDLE_OWNER if optimizer.value and reduced.idle else None


def _clipping_mismatch(reduced: Header, averages: bool) -> Mismatch | None:
    unsynced = [(each.clipping, each.clipping.requested & each.unsynced & each.present) for each in reduced.models]
    if reduced.clipping.clips and any(fields.history.differs and fields.clipped & mask for fields, mask in unsynced):
        return Mismatch.EARLY_CLIP
    if _reasons_differ(reduced):
        return None
    if reduced.clipping.given_norm.differs and any(mask for _, mask in unsynced):
        return Mismatch.LOCAL_NORM
    return Mismatch.SCALES if reduced.clipping.scaled.differs and averages else None


def _reasons_differ(reduced: Header) -> bool:
    """Say whether the ranks have come for different things, as when one alone logs a gradient norm.

    To average there and then would be wrong: a rank that is further on may have scaled its gradients since.
    """
    clips, measures_at, optional = reduced.clipping.clips, reduced.clipping.measures_at, reduced.optional_point
    reasons = has_other_sync_point(reduced) + clips + bool(measures_at) + reduced.parts.ended + bool(optional)
    return optional.differs or measures_at.differs or reasons > 1 or (reduced.idle and bool(optional))


def has_other_sync_point(reduced: Header) -> bool:
    """Say whether some rank is at a sync point other than the end of a batch's parts."""
    return bool(reduced.sync_point) and reduced.sync_point != AFTER_PARTS


def backs_off(own: Header, reduced: Header) -> bool:
    """When the ranks' reasons differ, say whether this rank leaves the exchange, or repeats it."""
    if reduced.optional_point:
        return bool(own.optional_point) or own.idle
    if own.parts.ended:
        return has_other_sync_point(reduced)
    clips_alone = own.clipping.clips and bool(reduced.sync_point or reduced.parts.ended)
    return own.idle or bool(own.clipping.measures_at) or clips_alone


def _work_for_all(models: Sequence[AgreedModel], reduced: Header) -> tuple[ModelWork, ...]:
    pairs = list(zip(models, reduced.models, strict=True))
    wanted = [_wanted(model, header, reduced) for model, header in pairs]
    work = []
    for (model, header), mask in zip(pairs, wanted, strict=True):
        copies_buffers, owes_buffers = _buffer_work(model, header, reduced, bool(mask), any(wanted))
        clipped = header.clipping.clipped & header.present if header.clipping.history.differs else NOTHING
        # An idle rank's weights fall behind on purpose.
        may_differ = reduced.idle or header.drift.may_differ or model.options.replicas_may_differ
        work.append(
            ModelWork(
                wanted=mask,
                may_be_equal=reduced.reason != SyncReason.BACKWARD and not mask & header.pending,
                final=mask - header.irregular - header.rewritten,
                tables=tables.of_model(model, header),
                lacking=(header.produced | mask) & header.absent if header.reached or mask else NOTHING,
                copies_buffers=copies_buffers,
                owes_buffers=owes_buffers,
                clipping_left=clipped - mask - header.stepping,
                is_watched=model.options.on_drift != "ignore" and not header.changed and not may_differ,
            )
        )
    return tuple(work)


def _wanted(model: AgreedModel, header: ModelHeader, reduced: Header) -> ModelMask:
    """Choose the gradients to average."""
    if header.changed:
        return NOTHING
    if reduced.reason == SyncReason.BACKWARD:
        return (header.produced | header.pending) & model.owned if header.reached else NOTHING
    suspect = (header.clipping.requested | header.stepping) & header.unsynced
    if header.clipping.history.differs and not reduced.clipping.scaled.differs:
        # Ranks that step different parameters may clip different ones, too.
        suspect |= (header.clipping.clipped & header.stepping) - header.not_stepping
    return NOTHING if model.options.replicas_may_differ else suspect & header.present & model.owned


def _buffer_work(
    model: AgreedModel, header: ModelHeader, reduced: Header, averages_model: bool, averages_any: bool
) -> tuple[bool, bool]:
    """Say whether a model's buffers are synced now, and whether that is still owed afterwards."""
    # Buffers with a rule may be in a model that no gradient reaches, such as a normaliser.
    has_rules = bool(model.options.buffers)
    if reduced.reason == SyncReason.BACKWARD:
        is_due, may_copy = header.reached or has_rules, not header.buffers.busy
    else:
        is_due = model.owes_buffers or averages_model or (has_rules and averages_any)
        may_copy = bool(reduced.sync_point) and (has_rules or bool(header.stepping))
    is_due &= model.options.syncs_buffers and not reduced.parts.ended  # the loop over the parts syncs them itself
    copies = is_due and may_copy
    return copies, (is_due or model.owes_buffers) and not copies

"""Makes the next agreed state from the present one, and from what the ranks have just exchanged."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence

from instep._protocol import plan
from instep._protocol.agreed import AgreedModel, AgreedState
from instep._protocol.decide import Decision
from instep._protocol.header import Header
from instep._protocol.masks import NOTHING
from instep._protocol.sync_points import SyncReason

_PAYLOADS_REMEMBERED = 8


def after_exchange(agreed: AgreedState, reduced: Header) -> AgreedState:
    sizes = (*agreed.payload_sizes, reduced.payload_bytes.value)[-_PAYLOADS_REMEMBERED:]
    if (agreed.some_idle, agreed.payload_sizes) == (reduced.idle, sizes):
        return agreed
    return agreed._replace(some_idle=reduced.idle, payload_sizes=sizes)


def after_sync(
    agreed: AgreedState, decision: Decision, checked_drift: bool, ready_orders: Sequence[Sequence[int]] = ()
) -> AgreedState:
    """Return the state after a gradient sync. `ready_orders` has each rank's, if the plan has asked for them."""
    reason, buckets = decision.reason, agreed.plan
    models = _models_after(decision, agreed.models, checked_drift and agreed.drift.starts_checksum)
    if reason == SyncReason.BACKWARD:
        buckets = plan.learn(buckets, models, decision.reduced.models, ready_orders)
    after = agreed._replace(
        models=models,
        plan=buckets,
        drift=agreed.drift.after_sync(reason, decision.averages, decision.drift, checked_drift),
        steps=agreed.steps + (reason == SyncReason.STEP),
    )
    return without_unneeded(after, decision.reduced)


def _models_after(
    decision: Decision, models: tuple[AgreedModel, ...], checked_written: bool
) -> tuple[AgreedModel, ...]:
    after = []
    for model, header, work in zip(models, decision.reduced.models, decision.models, strict=True):
        local = header.pending if decision.reduced.sync_point else header.unsynced & header.present
        written = NOTHING if checked_written else model.written | header.drift.written
        written |= header.stepping & header.not_stepping  # stepped by some ranks only
        after.append(model._replace(still_local=local - work.wanted, owes_buffers=work.owes_buffers, written=written))
    return tuple(after)


def without_unneeded(agreed: AgreedState, reduced: Header) -> AgreedState:
    """Drop the models that no rank trains any more."""
    needed = tuple(itertools.compress(agreed.models, map(operator.attrgetter("needed"), reduced.models)))
    return agreed if len(needed) == len(agreed.models) else agreed._replace(models=needed, plan=plan.first_plan(needed))


def with_model(agreed: AgreedState, model: AgreedModel) -> AgreedState:
    """Add a model that the ranks have just compared, or replace its earlier version."""
    known = {other.number: other for other in agreed.models}
    if (old := known.get(model.number)) is not None:
        model = model._replace(owes_buffers=old.owes_buffers)
        if old._replace(still_local=NOTHING, written=NOTHING, state_owners=()) == model:
            return agreed
    models = tuple((known | {model.number: model}).values())
    return agreed._replace(models=models, plan=plan.first_plan(models), models_ever=agreed.models_ever + (old is None))

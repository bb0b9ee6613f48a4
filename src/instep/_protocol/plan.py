"""Predicts which gradients the next backward will bring, and in which buckets they can leave early.

All ranks derive the same plan, and so never launch collectives of different sizes. A wrong guess
costs time, never correctness. Here the parameters of all models are numbered through.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Sequence

from instep._protocol.agreed import Bucket, Model, Plan
from instep._protocol.header import Vote
from instep._protocol.masks import GroupMask, ModelMask

_CPU_CAP_MB, _CAP_MB, _FIRST_CAP_MB = 4, 25, 1
_ALONE_FROM_BYTES = 1 << 20  # on the CPU, a collective costs about as much as copying this
_RETRY_AFTER_ROUNDS = 100
_ROUNDS_REMEMBERED, _SEQUELS_REMEMBERED, _CUTS_REMEMBERED = 4, 64, 8


def first_plan(models: Sequence[Model]) -> Plan:
    return Plan(surveying=any(model.plannable for model in models))


def _joined(models: Sequence[Model], masks: Iterable[ModelMask]) -> GroupMask:
    bits = offset = 0
    for model, mask in zip(models, masks, strict=True):
        bits, offset = bits | mask << offset, offset + len(model.specs)
    return GroupMask(bits)


def learn(plan: Plan, models: Sequence[Model], votes: Sequence[Vote], surveys: Sequence[Sequence[int]]) -> Plan:
    """The plan after a backward. `surveys` are the orders in which the ranks saw gradients come, if they looked."""
    if not (plannable := _joined(models, (model.plannable for model in models))):
        return plan
    reached = _joined(models, (vote.fired & model.owned for model, vote in zip(models, votes, strict=True)))
    unsteady = _joined(models, (vote.irregular | vote.rewritten for vote in votes))
    if (plan.rounds + 1) % _RETRY_AFTER_ROUNDS:
        unsteady |= plan.unsteady
    plan = remember(_with_surveys(plan, surveys, reached) if surveys else plan, reached)
    predicted = (predict(plan) & plannable) - unsteady
    surveying, cuts = bool(predicted - plan.ordered), dict(plan.cuts)
    if not surveying:
        cuts[predicted] = cuts.pop(predicted) if predicted in cuts else cut_buckets(plan.order, predicted, models)
    return plan._replace(
        buckets=() if surveying else cuts[predicted],
        surveying=surveying,
        unsteady=unsteady,
        rounds=plan.rounds + 1,
        cuts=tuple(cuts.items())[-_CUTS_REMEMBERED:],
    )


def remember(plan: Plan, reached: GroupMask) -> Plan:
    sequels = dict(plan.sequels)
    for last in plan.recent[-1:]:
        sequels[last] = (*sequels.pop(last, ())[-1:], reached)
    recent = (*plan.recent, reached)[-_ROUNDS_REMEMBERED:]
    return plan._replace(recent=recent, sequels=tuple(sequels.items())[-_SEQUELS_REMEMBERED:])


def predict(plan: Plan) -> GroupMask:
    """Keyed on the last round, so that alternating models are foreseen, and random paths are not."""
    return functools.reduce(operator.and_, dict(plan.sequels).get(plan.recent[-1], plan.recent))


def _with_surveys(plan: Plan, surveys: Sequence[Sequence[int]], reached: GroupMask) -> Plan:
    """Any rank may have skipped, or taken a path of its own. The longest view has the last word."""
    order = list(plan.order)
    for seen in sorted(dict.fromkeys(map(tuple, surveys)), key=len):
        order = merge_order(order, seen)
    order += (reached - GroupMask.at(order)).positions()  # written by hand
    return plan._replace(order=tuple(order), ordered=GroupMask.at(order), cuts=())


def merge_order(known: Sequence[int], seen: Sequence[int]) -> list[int]:
    """An order of readiness that follows `seen`. What only `known` has stays ahead of what it came before."""
    # A slot that fired twice is ready after the second time.
    ahead_of: dict[int, list[int]] = {index: [] for index in reversed(seen)}
    waiting: list[int] = []
    for index in known:
        if index in ahead_of:
            ahead_of[index], waiting = waiting, []
        else:
            waiting.append(index)
    return [each for index in reversed(ahead_of) for each in (*ahead_of[index], index)] + waiting


def cut_buckets(order: Sequence[int], predicted: GroupMask, models: Sequence[Model]) -> tuple[Bucket, ...]:
    """The predicted gradients as buckets, in the order in which they fill."""
    places = [(number, position) for number, model in enumerate(models) for position in range(len(model.specs))]
    wanted = set(predicted.positions())
    coming = [places[index] for index in order if index in wanted]
    # After a weight and its bias, backward has nothing left for a bucket to hide behind.
    last_layer = [places[index] for index in order[-2:]]
    filling: dict[tuple[int, str, str], tuple[list[int], int]] = {}
    groups: list[tuple[int, list[int]]] = []
    for number, position in coming:
        spec, cap_mb = models[number].specs[position], models[number].options.bucket_cap_mb
        on_cpu = spec.place == "cpu"
        cap = int((cap_mb or (_CPU_CAP_MB if on_cpu else _CAP_MB)) * 2**20)
        if on_cpu and spec.nbytes >= max(cap // 4, _ALONE_FROM_BYTES):
            # One that comes last is averaged in place at the close, with no second copy in memory.
            groups += [] if (number, position) in coming[-2:] else [(number, [position])]
            continue
        if not on_cpu and not groups:  # a small first bucket puts the link to work early
            cap = min(cap, _FIRST_CAP_MB << 20)
        members, room = filling.pop((number, spec.place, spec.dtype), ([], cap))
        groups += [] if members else [(number, members)]
        members.append(position)
        if room > spec.nbytes:
            filling[number, spec.place, spec.dtype] = members, room - spec.nbytes
    turn = {place: turn for turn, place in enumerate(coming)}
    buckets = []
    for number, members in sorted(groups, key=lambda group: turn[group[0], group[1][-1]]):
        specs, last = [models[number].specs[position] for position in members], members[-1]
        on_cpu = specs[0].place == "cpu"
        # A launch from a hook needs checks of its own, which on the CPU take time from the step itself.
        early = not (on_cpu and (number, last) in last_layer)
        buckets.append(Bucket(number, ModelMask.at(members), sum(spec.nbytes for spec in specs), last, early, on_cpu))
    return tuple(buckets)

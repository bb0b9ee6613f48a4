"""Predicts which gradients the next backward will bring, and in which buckets they can leave early.

All ranks derive the same plan, and so never launch collectives of different sizes. A wrong guess
costs time, never correctness. Here the parameters of all models are numbered through.
"""

from __future__ import annotations

import functools
import operator
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from instep._protocol.agreed import Bucket, Model, Plan, Spec
from instep._protocol.header import Vote
from instep._protocol.masks import NOTHING, GroupMask, ModelMask
from instep._protocol.memory import remember_by_equality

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


@remember_by_equality
def learn(plan: Plan, models: Sequence[Model], votes: Sequence[Vote], surveys: Sequence[Sequence[int]]) -> Plan:
    """Return the plan after a backward. A survey is the order in which one rank's gradients came."""
    if not (plannable := _joined(models, (model.plannable for model in models))):
        return plan
    reached = _joined(models, (vote.fired & model.owned for model, vote in zip(models, votes, strict=True)))
    unsteady = _joined(models, (vote.irregular | (vote.rewritten & vote.fired) for vote in votes))
    unsteady |= GroupMask.at(index for seen in surveys for index, count in Counter(seen).items() if count > 1)
    unsteady_rounds = (plan.unsteady_rounds + 1) % _RETRY_AFTER_ROUNDS if plan.unsteady else 0
    # A failed retry would take gradients past their hook.
    with_hooks = _joined(models, (model.plannable if model.reducer_buckets else NOTHING for model in models))
    unsteady |= plan.unsteady if unsteady_rounds else plan.unsteady & with_hooks
    plan = remember(_with_surveys(plan, surveys, reached) if surveys else plan, reached)
    predicted = (predict(plan) & plannable) - unsteady
    surveying, cuts = bool(predicted - plan.ordered), dict(plan.cuts)
    if not surveying:
        cuts[predicted] = cuts.pop(predicted) if predicted in cuts else cut_buckets(plan.order, predicted, models)
    return plan._replace(
        buckets=() if surveying else cuts[predicted],
        surveying=surveying,
        unsteady=unsteady,
        unsteady_rounds=unsteady_rounds,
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
    """Give an order of readiness that follows `seen`. What only `known` has stays ahead of what it came before."""
    # A slot that fired twice is ready after the second time.
    ahead_of: dict[int, list[int]] = {index: [] for index in reversed(seen)}
    waiting: list[int] = []
    for index in known:
        if index in ahead_of:
            ahead_of[index], waiting = waiting, []
        else:
            waiting.append(index)
    return [each for index in reversed(ahead_of) for each in (*ahead_of[index], index)] + waiting


def cap_bytes(cap_mb: float | None, on_cpu: bool) -> int:
    return int((cap_mb or (_CPU_CAP_MB if on_cpu else _CAP_MB)) * 2**20)


def cut_for_reducer(specs: Sequence[Spec], order: Iterable[int], caps: Sequence[int]) -> tuple[tuple[int, ...], ...]:
    """Give the positions in each bucket of a communication hook, cut as stock DDP cuts them."""
    buckets: list[list[int]] = []
    filling: dict[tuple[str, str], tuple[list[int], int]] = {}
    for position in order:
        spec = specs[position]
        members, room = filling.pop((spec.place, spec.dtype), ([], caps[min(len(buckets), len(caps) - 1)]))
        buckets += [] if members else [members]
        members.append(position)
        if room > spec.nbytes:
            filling[spec.place, spec.dtype] = members, room - spec.nbytes
    return tuple(map(tuple, buckets))


def reducer_bucket(models: Sequence[Model], number: int, index: int) -> Bucket:
    positions = models[number].reducer_buckets[index]
    specs = [models[number].specs[position] for position in positions]
    nbytes, on_cpu = sum(spec.nbytes for spec in specs), specs[0].place == "cpu"
    return Bucket(number, ModelMask.at(positions), nbytes, positions[-1], True, on_cpu, for_reducer=index)


def _reducer_buckets(models: Sequence[Model], turn: Mapping[tuple[int, int], int]) -> Iterator[tuple[int, Bucket]]:
    """Each with the turn at which it can leave. A hook gets its buckets in order, so the first gap ends them."""
    for number, model in enumerate(models):
        leaves_at = 0
        for index, positions in enumerate(model.reducer_buckets):
            if any((number, position) not in turn for position in positions):
                break
            last = max(positions, key=lambda position: turn[number, position])
            leaves_at = max(leaves_at, turn[number, last])
            yield leaves_at, reducer_bucket(models, number, index)._replace(last=last)


def cut_buckets(order: Sequence[int], predicted: GroupMask, models: Sequence[Model]) -> tuple[Bucket, ...]:
    """Arrange the predicted gradients as buckets, in the order in which they fill."""
    places = [(number, position) for number, model in enumerate(models) for position in range(len(model.specs))]
    wanted = set(predicted.positions())
    coming = [places[index] for index in order if index in wanted]
    # After a weight and its bias, backward has nothing left for a bucket to hide behind.
    last_layer = [places[index] for index in order[-2:]]
    filling: dict[tuple[int, str, str], tuple[list[int], int, int]] = {}
    groups: list[tuple[int, list[int]]] = []
    for number, position in coming:
        spec, options = models[number].specs[position], models[number].options
        if options.reducer_name:
            continue
        on_cpu = spec.place == "cpu"
        cap = cap_bytes(options.bucket_cap_mb, on_cpu)
        if on_cpu and spec.nbytes >= max(cap // 4, _ALONE_FROM_BYTES):
            # One that comes last is averaged in place at the close, with no second copy in memory.
            groups += [] if (number, position) in coming[-2:] else [(number, [position])]
            continue
        if not on_cpu and not groups:  # a small first bucket puts the link to work early
            cap = min(cap, _FIRST_CAP_MB << 20)
        members, size, limit = filling.pop((number, spec.place, spec.dtype), ([], 0, cap))
        groups += [] if members else [(number, members)]
        members.append(position)
        if size + spec.nbytes < limit:
            filling[number, spec.place, spec.dtype] = members, size + spec.nbytes, limit
    turn = {place: turn for turn, place in enumerate(coming)}
    buckets = list(_reducer_buckets(models, turn))
    for number, members in groups:
        specs, last = [models[number].specs[position] for position in members], members[-1]
        on_cpu, nbytes = specs[0].place == "cpu", sum(spec.nbytes for spec in specs)
        # A launch from a hook needs checks of its own, which on the CPU take time from the step itself.
        early = not (on_cpu and (number, last) in last_layer)
        bucket = Bucket(number, ModelMask.at(members), nbytes, last, early, on_cpu)
        buckets.append((turn[number, last], bucket))
    return tuple(bucket for _, bucket in sorted(buckets, key=operator.itemgetter(0)))

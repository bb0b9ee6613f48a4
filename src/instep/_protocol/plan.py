"""Predicts which gradients the next backward will bring, and in which buckets they can be sent during it.

All ranks derive the same plan, and so never launch collectives of different sizes. A wrong guess
costs time, never correctness. Here the parameters are numbered one model after the other.
"""

from __future__ import annotations

import functools
import operator
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from instep._protocol import tables
from instep._protocol.agreed import AgreedModel, Bucket, BucketPlan, ParameterSpec
from instep._protocol.caching import cache_by_equality
from instep._protocol.header import ModelHeader
from instep._protocol.masks import NOTHING, GroupMask, ModelMask

_CPU_CAP_MB, _CAP_MB, _FIRST_CAP_MB = 4, 25, 1
_ALONE_FROM_BYTES = 1 << 20  # on the CPU, a collective costs about as much as copying this
_RETRY_AFTER_PASSES = 100
_PASSES_REMEMBERED, _SUCCESSORS_REMEMBERED, _CUTS_REMEMBERED = 4, 64, 8


def first_plan(models: Sequence[AgreedModel]) -> BucketPlan:
    return BucketPlan(records_order=any(model.plannable for model in models))


def _joined(models: Sequence[AgreedModel], masks: Iterable[ModelMask]) -> GroupMask:
    bits = offset = 0
    for model, mask in zip(models, masks, strict=True):
        bits, offset = bits | mask << offset, offset + len(model.specs)
    return GroupMask(bits)


@cache_by_equality
def learn(
    plan: BucketPlan,
    models: Sequence[AgreedModel],
    headers: Sequence[ModelHeader],
    ready_orders: Sequence[Sequence[int]],
) -> BucketPlan:
    """Return the plan after a backward pass. `ready_orders` has the order in which each rank's gradients came."""
    if not (plannable := _joined(models, (model.plannable for model in models))):
        return plan
    reached = _joined(models, (header.produced & model.owned for model, header in zip(models, headers, strict=True)))
    unsteady = _joined(models, (header.irregular | (header.rewritten & header.produced) for header in headers))
    unsteady |= GroupMask.at(index for seen in ready_orders for index, count in Counter(seen).items() if count > 1)
    unsteady_passes = (plan.unsteady_passes + 1) % _RETRY_AFTER_PASSES if plan.unsteady else 0
    # A failed retry would take gradients past their hook.
    with_hooks = _joined(models, (model.plannable if model.comm_hook_buckets else NOTHING for model in models))
    unsteady |= plan.unsteady if unsteady_passes else plan.unsteady & with_hooks
    plan = remember(_with_ready_orders(plan, ready_orders, reached) if ready_orders else plan, reached)
    all_tables = _joined(models, map(tables.of_model, models, headers))  # each is sent after the header, by its values
    predicted = (predict(plan) & plannable) - unsteady - all_tables
    records_order, cuts = bool(predicted - plan.ordered), dict(plan.cuts)
    if not records_order:
        known = cuts.pop(predicted, None)
        cuts[predicted] = cut_buckets(plan.order, predicted, models, all_tables) if known is None else known
    return plan._replace(
        buckets=() if records_order else cuts[predicted],
        records_order=records_order,
        unsteady=unsteady,
        unsteady_passes=unsteady_passes,
        cuts=tuple(cuts.items())[-_CUTS_REMEMBERED:],
    )


def remember(plan: BucketPlan, reached: GroupMask) -> BucketPlan:
    successors = dict(plan.successors)
    for last in plan.recent[-1:]:
        successors[last] = (*successors.pop(last, ())[-1:], reached)
    recent = (*plan.recent, reached)[-_PASSES_REMEMBERED:]
    return plan._replace(recent=recent, successors=tuple(successors.items())[-_SUCCESSORS_REMEMBERED:])


def predict(plan: BucketPlan) -> GroupMask:
    """Predict from what has followed the last pass before. So alternating models are foreseen, and random paths not."""
    return functools.reduce(operator.and_, dict(plan.successors).get(plan.recent[-1], plan.recent))


def _with_ready_orders(plan: BucketPlan, ready_orders: Sequence[Sequence[int]], reached: GroupMask) -> BucketPlan:
    """Merge the ranks' orders. Any rank may have skipped, or taken a path of its own, so the longest counts most."""
    order = list(plan.order)
    for seen in sorted(dict.fromkeys(map(tuple, ready_orders)), key=len):
        order = merge_order(order, seen)
    order += (reached - GroupMask.at(order)).positions()  # written by hand
    return plan._replace(order=tuple(order), ordered=GroupMask.at(order), cuts=())


def merge_order(known: Sequence[int], seen: Sequence[int]) -> list[int]:
    """Return an order that follows `seen`. What only `known` has stays ahead of what it came before."""
    # A gradient that came twice is ready after the second time.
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


def cut_for_comm_hook(
    specs: Sequence[ParameterSpec], order: Iterable[int], caps: Sequence[int]
) -> tuple[tuple[int, ...], ...]:
    """Return the positions in each bucket of a communication hook, cut as stock DDP cuts them."""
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


def comm_hook_bucket(models: Sequence[AgreedModel], number: int, index: int) -> Bucket:
    positions = models[number].comm_hook_buckets[index]
    specs = [models[number].specs[position] for position in positions]
    nbytes, on_cpu = sum(spec.nbytes for spec in specs), specs[0].place == "cpu"
    return Bucket(number, ModelMask.at(positions), nbytes, positions[-1], True, on_cpu, comm_hook_index=index)


def _comm_hook_buckets(
    models: Sequence[AgreedModel], moment: Mapping[tuple[int, int], int]
) -> Iterator[tuple[int, Bucket]]:
    """Yield the communication hooks' buckets, each with the moment at which it is ready.

    A hook gets its buckets in order, so the first that is not predicted ends them.
    """
    for number, model in enumerate(models):
        ready_at = 0
        for index, positions in enumerate(model.comm_hook_buckets):
            if any((number, position) not in moment for position in positions):
                break
            last = max(positions, key=lambda position: moment[number, position])
            ready_at = max(ready_at, moment[number, last])
            yield ready_at, comm_hook_bucket(models, number, index)._replace(last=last)


def cut_buckets(
    order: Sequence[int], predicted: GroupMask, models: Sequence[AgreedModel], all_tables: GroupMask
) -> tuple[Bucket, ...]:
    """Arrange the predicted gradients as buckets, in the order in which they fill."""
    places = [(number, position) for number, model in enumerate(models) for position in range(len(model.specs))]
    wanted = set(predicted.positions())
    coming = [places[index] for index in order if index in wanted]
    # After a weight and its bias, backward has nothing left for a bucket to hide behind. A table is slow to write.
    ends_in_table = any(index in all_tables for index in order[-1:])
    last_layer = [] if ends_in_table else [places[index] for index in order[-2:]]
    filling: dict[tuple[int, str, str], tuple[list[int], int, int]] = {}
    groups: list[tuple[int, list[int]]] = []
    for number, position in coming:
        spec, options = models[number].specs[position], models[number].options
        if options.comm_hook_name:
            continue
        on_cpu = spec.place == "cpu"
        cap = cap_bytes(options.bucket_cap_mb, on_cpu)
        if on_cpu and spec.nbytes >= max(cap // 4, _ALONE_FROM_BYTES):
            # One that comes last is averaged in place after the pass, with no second copy in memory.
            groups += [] if (number, position) in coming[-2:] and not ends_in_table else [(number, [position])]
            continue
        if not on_cpu and not groups:  # a small first bucket puts the link to work early
            cap = min(cap, _FIRST_CAP_MB << 20)
        members, size, limit = filling.pop((number, spec.place, spec.dtype), ([], 0, cap))
        groups += [] if members else [(number, members)]
        members.append(position)
        if size + spec.nbytes < limit:
            filling[number, spec.place, spec.dtype] = members, size + spec.nbytes, limit
    moment = {place: moment for moment, place in enumerate(coming)}
    buckets = list(_comm_hook_buckets(models, moment))
    for number, members in groups:
        specs, last = [models[number].specs[position] for position in members], members[-1]
        on_cpu, nbytes = specs[0].place == "cpu", sum(spec.nbytes for spec in specs)
        # A launch from a hook needs checks of its own, which on the CPU take time from the step itself.
        early = not (on_cpu and (number, last) in last_layer)
        bucket = Bucket(number, ModelMask.at(members), nbytes, last, early, on_cpu)
        buckets.append((moment[number, last], bucket))
    return tuple(bucket for _, bucket in sorted(buckets, key=operator.itemgetter(0)))

"""Works out once what a planned bucket needs at every launch, and keeps that from round to round."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from instep._engine.managed_model import ManagedModel
from instep._protocol.agreed import AgreedState, Bucket
from instep._tensors import packing
from instep._transport.c10d.bucket import Mean, mean_in_background
from instep._transport.c10d.link import Link
from instep._transport.data import Finish

_MOST_KEPT = 256


class PreparedBucket:
    """`pick` takes the bucket's part from any list that has an item for each parameter of its model."""

    def __init__(self, bucket: Bucket, model: ManagedModel) -> None:
        reducer = model.dense_reducer
        self.bucket, self.model = bucket, model
        self.pick = packing.picker(bucket.mask.positions())
        self.device = reducer.devices[reducer.specs[bucket.last].place]
        self.sent_bytes = reducer.sent_bytes(bucket.mask)
        self.nothing: Sequence[None] = [None] * bucket.mask.bit_count()
        self._mean: Mean | None = None

    def start_mean(self, link: Link, gradients: Sequence[Tensor | None], divisor: int) -> Finish:
        reducer, mask = self.model.dense_reducer, self.bucket.mask
        if self._mean is None:
            self._mean = mean_in_background(link, *reducer.layout(mask))
        if not mask & reducer.reordered:
            return self._mean.start(gradients, divisor)
        finish = self._mean.start(reducer.oriented(gradients, mask), divisor)
        return lambda targets: finish(reducer.oriented(targets, mask))


class PreparedBuckets:
    """A bucket on the CPU keeps its memory. Together they never take more than the gradients do."""

    def __init__(self) -> None:
        self._kept: dict[Bucket, PreparedBucket] = {}  # the least recent first

    def free_memory(self) -> None:
        self._kept.clear()

    def for_plan(self, agreed: AgreedState, models: Sequence[ManagedModel]) -> list[PreparedBucket]:
        planned, has_grown = agreed.plan.buckets, not self._kept.keys() >= set(agreed.plan.buckets)
        for bucket in planned:
            known = self._kept.pop(bucket, None)
            self._kept[bucket] = known or PreparedBucket(bucket, models[bucket.model])
        if has_grown:
            self._make_room(agreed)
        return [self._kept[bucket] for bucket in planned]

    def _make_room(self, agreed: AgreedState) -> None:
        excess = sum(bucket.nbytes for bucket in self._kept)
        excess -= sum(spec.nbytes for model in agreed.models for spec in model.specs)
        for bucket in list(self._kept)[: -len(agreed.plan.buckets)]:
            if excess > 0 or len(self._kept) > _MOST_KEPT:
                excess -= bucket.nbytes
                del self._kept[bucket]

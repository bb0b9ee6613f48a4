"""Computes once what a planned bucket needs at every launch, and caches that from step to step."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from instep._engine.managed_model import ManagedModel
from instep._protocol.agreed import AgreedState, Bucket
from instep._tensors import packing
from instep._transport.c10d.async_all_reduce import AsyncAllReduce, make_async_all_reduce
from instep._transport.c10d.link import Link
from instep._transport.data import FinishFn

_MAX_CACHED = 256


class PreparedBucket:
    """A bucket of the plan, ready to be launched on this rank."""

    def __init__(self, bucket: Bucket, model: ManagedModel) -> None:
        reducer = model.dense_reducer
        self.bucket, self.model = bucket, model
        # Takes the bucket's items from any list that has an item for each of the model's parameters.
        self.pick = packing.sequence_getter(bucket.mask.positions())
        self.device = reducer.devices[reducer.specs[bucket.last].place]
        self.sent_bytes = reducer.sent_bytes(bucket.mask)
        self.no_gradients: Sequence[None] = [None] * bucket.mask.bit_count()
        self._mean: AsyncAllReduce | None = None

    def start_all_reduce(self, link: Link, gradients: Sequence[Tensor | None], divisor: int) -> FinishFn:
        """Start reducing a copy of the bucket's gradients. Return the call that waits, and writes the result."""
        reducer, mask = self.model.dense_reducer, self.bucket.mask
        if self._mean is None:
            self._mean = make_async_all_reduce(link, *reducer.wire_format(mask))
        if not mask & reducer.permuted:
            return self._mean.start(gradients, divisor)
        finish = self._mean.start(reducer.in_memory_order(gradients, mask), divisor)
        return lambda targets: finish(reducer.in_memory_order(targets, mask))


class PreparedBucketCache:
    """The buckets of recent plans. Those on the CPU keep their memory, so the cache is held to the gradients' size."""

    def __init__(self) -> None:
        self._cached: dict[Bucket, PreparedBucket] = {}  # the least recently used first

    def clear(self) -> None:
        self._cached.clear()

    def for_plan(self, agreed: AgreedState, models: Sequence[ManagedModel]) -> list[PreparedBucket]:
        """Return the buckets of the agreed plan, and prepare those that are new."""
        planned = agreed.plan.buckets
        has_new = not self._cached.keys() >= set(planned)
        for bucket in planned:
            cached = self._cached.pop(bucket, None)
            self._cached[bucket] = cached or PreparedBucket(bucket, models[bucket.model])
        if has_new:
            self._evict(agreed)
        return [self._cached[bucket] for bucket in planned]

    def _evict(self, agreed: AgreedState) -> None:
        """Drop the oldest buckets while there are too many. Those of the present plan come last, and always stay."""
        gradient_bytes = sum(spec.nbytes for model in agreed.models for spec in model.specs)
        excess_bytes = sum(bucket.nbytes for bucket in self._cached) - gradient_bytes
        for bucket in list(self._cached)[: -len(agreed.plan.buckets)]:
            if excess_bytes > 0 or len(self._cached) > _MAX_CACHED:
                excess_bytes -= bucket.nbytes
                del self._cached[bucket]

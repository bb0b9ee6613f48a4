"""Buckets that take copies of their gradients, with the memory that they keep from round to round."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from torch import Tensor

from instep._protocol.agreed import Agreed, Bucket
from instep._protocol.masks import ModelMask
from instep._sync.reductions import Reductions
from instep._transport.c10d.bucket import Mean, mean_in_background
from instep._transport.c10d.link import Link
from instep._transport.data import Finish

_MOST_KEPT = 256


class CopiedBuckets:
    """Together they never take more memory than the gradients do."""

    def __init__(self, link: Link | None) -> None:
        self._link = link
        self._kept: dict[tuple[int, ModelMask], tuple[Bucket, Mean]] = {}  # the least recent first

    def free_memory(self) -> None:
        self._kept.clear()

    def start(self, agreed: Agreed, bucket: Bucket, reductions: Reductions, chosen: Sequence[Tensor | None]) -> Finish:
        assert self._link is not None
        if (entry := self._kept.pop((bucket.model, bucket.mask), None)) is None:
            self._make_room(agreed, bucket)
            entry = bucket, mean_in_background(self._link, *reductions.layout(bucket.mask))
        self._kept[bucket.model, bucket.mask] = entry
        oriented = functools.partial(reductions.oriented, mask=bucket.mask)
        finish = entry[1].start(oriented(list(chosen)))
        return lambda targets: finish(oriented(list(targets)))

    def _make_room(self, agreed: Agreed, new: Bucket) -> None:
        excess = new.nbytes + sum(bucket.nbytes for bucket, _ in self._kept.values())
        excess -= sum(spec.nbytes for model in agreed.models for spec in model.specs)
        planned = {(bucket.model, bucket.mask) for bucket in agreed.plan.buckets}
        for key in [key for key in self._kept if key not in planned]:
            if excess > 0 or len(self._kept) > _MOST_KEPT:
                excess -= self._kept.pop(key)[0].nbytes

"""Reads this rank's parts of each batch, from whichever kind of source `Batches` was given."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any

from instep._data import digests, sampler_order
from instep._data.layout import EpochLayout
from instep._data.loader import LoaderPool
from instep._data.stream_reader import is_read_whole
from instep._data.streams import Loaded, StreamBatches
from instep._engine.group import ReplicaGroup
from instep._parts.part import RankBatch
from instep._utils.errors import RefusalError


class BatchSource:
    """A dataset, with whatever decides the order of its samples.

    `kind` names that: the "dataset" itself, a "sampler", a "batch_sampler", or a "stream".
    """

    def __init__(
        self,
        kind: str,
        dataset: Any,
        sampler: Any,
        shuffle: bool,
        loader_options: dict[str, Any],
        group: Callable[[], ReplicaGroup],
        watches_draws: bool,
    ) -> None:
        self.kind, self.dataset, self.sampler, self.shuffle = kind, dataset, sampler, shuffle
        self._order = sampler_order.SamplerOrder(sampler)
        self._loaders = LoaderPool(dataset, loader_options, watches_draws)
        self.stream = StreamBatches(dataset, self._loaders, group)
        # A resumed run checks by these that the sampler still gives the same order. They go by epoch and batch.
        self._digests: dict[tuple[int, int], int] = {}  # of the latest batches
        self._unchecked_digest: dict[tuple[int, int], int] = {}  # of the batch before a loaded position

    @property
    def has_shards(self) -> bool:
        """Whether it is a stream that is opened as one shard for each part."""
        return self.kind == "stream" and not is_read_whole(self.dataset)

    @property
    def depends_on_parts(self) -> bool:
        """Whether another number of parts would put other samples in each batch."""
        return self.kind == "batch_sampler" or self.has_shards

    def read(
        self, layout: EpochLayout, first: int, set_epoch_length: Callable[[int | None], None]
    ) -> Generator[Loaded, None, None]:
        """Yield the epoch's batches from number `first` on. The callback gets their count once the last is loaded."""
        if self.kind == "stream":
            yield from self.stream.batches(layout, first)
            return
        rank_batches, for_loader, ahead = itertools.tee(self._rank_batches(layout, first), 3)
        with self._loaders.load_parts(part for rank_batch in for_loader for part in rank_batch.parts) as take:
            for rank_batch, following in itertools.zip_longest(rank_batches, itertools.islice(ahead, 1, None)):
                set_epoch_length(rank_batch.index + 1 if following is None else None)
                yield rank_batch, take(len(rank_batch.parts))

    def _rank_batches(self, layout: EpochLayout, first: int) -> Iterator[RankBatch]:
        if self.kind == "dataset":
            return layout.split_dataset(len(self.dataset), self.shuffle, first)
        split = layout.split_sampler if self.kind == "sampler" else layout.split_batch_sampler
        expected = self._unchecked_digest.get((layout.epoch, first - 1))
        rank_batches = split(self._order.for_epoch(layout.seed, layout.epoch), first - (expected is not None))
        if expected is not None and next((rank_batch.digest for rank_batch in rank_batches), None) != expected:
            raise RefusalError(
                f"the {self.kind} gives other samples than before the resume, so samples would be lost or repeated.\n"
                f"{digests.SEEDING_ADVICE} If it has changed on purpose, set batches.epoch, to begin an epoch afresh."
            )
        self._unchecked_digest = {}
        return rank_batches

    def keep_digest(self, epoch: int, rank_batch: RankBatch, last_used: tuple[int, int]) -> None:
        """Keep the digests of this batch and of the last one that was used, since a state may need either."""
        # With replacement, no order loses a sample.
        if self.kind.endswith("sampler") and not sampler_order.draws_with_replacement(self.sampler):
            self._digests = {key: value for key, value in self._digests.items() if key == last_used}
            self._digests[epoch, rank_batch.index] = rank_batch.digest

    def state_at(self, epoch: int, batch: int) -> dict[str, Any]:
        """Return the entries of `Batches.state_dict()` by which reading goes on at this batch."""
        if self.kind == "stream":
            return {"places": dict(sorted(self.stream.positions_at(epoch, batch).items()))}
        digest = self._digests.get((epoch, batch - 1))
        return {} if digest is None else {"digest": digest}

    def load_state(self, state: Mapping[str, Any]) -> None:
        self._digests = {(state["epoch"], state["batch"] - 1): state["digest"]} if "digest" in state else {}
        self._unchecked_digest = dict(self._digests)
        self.stream.forget()
        self.stream.add_positions(state["epoch"], state.get("places", {}))

"""Makes batches from a stream, and keeps the position of each of its shards."""

from __future__ import annotations

import bisect
import contextlib
import itertools
import operator
from collections.abc import Callable, Generator, Iterator
from typing import Any

from instep._data.layout import EpochLayout
from instep._data.loader import LoaderPool
from instep._data.stream_reader import ShardBatch, ShardPosition, ShardReader, is_read_whole
from instep._engine import shared_errors
from instep._engine.collectives.checked import gather_lists, gather_numbers
from instep._engine.group import ReplicaGroup
from instep._engine.runtime import runtime
from instep._parts.part import RankBatch
from instep._tensors.serialization import weights_only
from instep._utils.errors import RefusalError

Loaded = tuple[RankBatch, list[Any]]
_batch_of = operator.itemgetter("batch")


class StreamBatches:
    """The batches of one stream. One that every rank reads whole counts as a single shard."""

    def __init__(self, dataset: Any, loaders: LoaderPool, group: Callable[[], ReplicaGroup]) -> None:
        self._dataset, self._loaders, self._group = dataset, loaders, group
        self._epoch = 0
        # By shard, in order: the last before the cursor, and those after it. Skipped batches make those many.
        self._positions: dict[int, list[ShardPosition]] = {}
        # The iteration that the script left last, with its latest batch. A new one would read from the stream's start.
        self._paused: tuple[EpochLayout, Loaded, Generator[Loaded, None, None]] | None = None

    def positions_at(self, epoch: int, batch: int) -> dict[int, ShardPosition]:
        """Return each shard's latest position that is not beyond this batch, and forget earlier ones."""
        found = {}
        if epoch == self._epoch:
            for number, positions in self._positions.items():
                if earlier := bisect.bisect_right(positions, batch, key=_batch_of):
                    del positions[: earlier - 1]
                    found[number] = positions[0]
        return found

    def add_positions(self, epoch: int, positions: dict[int, ShardPosition]) -> None:
        if epoch != self._epoch:
            self._epoch, self._positions = epoch, {}
        for number, position in positions.items():
            # A batch that is read again, perhaps with another size, outdates the positions after it.
            known = self._positions.setdefault(number, [])
            known[bisect.bisect_left(known, position["batch"], key=_batch_of) :] = [position]

    def _add_later_positions(self, epoch: int, batch: int, positions: dict[int, ShardPosition]) -> None:
        """Take another rank's positions, where they are further on than this rank's own."""
        own = self.positions_at(epoch, batch)
        self.add_positions(
            epoch,
            {n: position for n, position in positions.items() if n not in own or own[n]["batch"] < position["batch"]},
        )

    def gather_positions(self, epoch: int, batch: int, name: str) -> None:
        """Give every rank the positions of all shards. Collective. `name` is the stream's, for an error."""
        own = weights_only.encode(self.positions_at(epoch, batch), name)
        for positions, recipe in gather_lists(self._group(), [own], "instep.save"):
            self._add_later_positions(epoch, batch, weights_only.decode(positions, recipe))

    def can_move(self, layout: EpochLayout) -> bool:
        """Say whether this rank's shards have states, from which they go on without being read again."""
        return all("state" in self._positions.get(number, [{}])[-1] for number in self._own_shards(layout))

    def _own_shards(self, layout: EpochLayout) -> range:
        return range(1) if is_read_whole(self._dataset) else layout.own_part_numbers(layout.parts)

    def forget(self) -> None:
        self._positions, self._paused = {}, None

    def batches(self, layout: EpochLayout, first: int) -> Iterator[Loaded]:
        paused, self._paused = self._paused, None
        if paused is not None and paused[0] == layout and first - paused[1][0].index in (0, 1):
            _, latest, rest = paused
            again = [latest] if latest[0].index == first else []
        else:
            del paused  # its workers end before the new ones start
            rest, again = self._read(layout, first), []
        for loaded in itertools.chain(again, rest):
            try:
                yield loaded
            except GeneratorExit:
                if self._paused is None or self._paused[0].generation <= layout.generation:
                    self._paused = layout, loaded, rest
                raise

    def _read(self, layout: EpochLayout, first: int) -> Generator[Loaded, None, None]:
        """Read the stream anew, and leave out a short last batch if `drop_last` is set."""
        with contextlib.closing(self._read_all(layout, first)) as everything:
            for loaded in everything:
                if layout.drop_last and loaded[0].size < layout.sizes.of(loaded[0].index):
                    _refuse_to_drop_more(loaded[0], everything, layout.sizes.of(loaded[0].index))
                    return
                yield loaded

    def _read_all(self, layout: EpochLayout, first: int) -> Generator[Loaded, None, None]:
        is_whole, numbers = is_read_whole(self._dataset), self._own_shards(layout)
        positions = self.positions_at(layout.epoch, first)
        reader = ShardReader(self._dataset, self._loaders.load_part, layout, numbers, first, positions)
        take = self._loaders.load_stream(reader, most_workers=len(numbers))
        for index in itertools.count(first):
            reads = sorted((read for of_worker in take() for read in of_worker), key=lambda read: read.shard)
            data = [part for read in reads for part in read.parts.values()]
            if not is_whole:
                rank_batch = self._exchange_sizes(layout, index, reads)
            elif reads[0].error:
                raise RefusalError(reads[0].error)
            else:
                rank_batch = layout.split_batch(index, range(reads[0].size)) if reads[0].size else None
                rank_batch = rank_batch and rank_batch._replace(digest=reads[0].position["digest"])
            self.add_positions(layout.epoch, {read.shard: read.position for read in reads})
            if rank_batch is None:
                return
            yield rank_batch, data

    def _exchange_sizes(self, layout: EpochLayout, index: int, reads: list[ShardBatch]) -> RankBatch | None:
        """Learn how many samples the other ranks' shards have for this batch. Return None if all have ended."""
        doing, error = f"the reading of batch {index} of a stream", next((r.error for r in reads if r.error), "")
        own = [-1 if error else sum(read.size for read in reads)]
        totals = [
            int(n) for (n,) in runtime.fault_tolerance.attempt(doing, lambda: gather_numbers(self._group(), own, doing))
        ]
        if -1 in totals:
            raise shared_errors.first_error(self._group(), doing, RefusalError(error) if error else None)
        if not any(totals):
            return None
        parts = [layout.part(index, read.shard, range(read.size)) for read in reads if read.size]
        return RankBatch(
            index, sum(totals), parts, sum(totals[: layout.rank]), 0 in totals, layout.assignment_for(layout.parts)
        )


def _refuse_to_drop_more(short: RankBatch, rest: Iterator[Loaded], batch_size: int) -> None:
    sizes = itertools.accumulate((rank_batch.size for rank_batch, _ in rest), initial=short.size)
    if any(dropped >= batch_size for dropped in sizes):
        raise RefusalError(
            f"a shard of the stream has ended at batch {short.index}, while the others still have more than a batch, "
            "which drop_last would lose.\nLeave out drop_last, also in a resumed run. Or make the shards equally long, "
            "and batch_size a multiple of parts."
        )

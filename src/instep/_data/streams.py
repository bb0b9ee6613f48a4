"""Makes batches from the shares of a stream, and keeps their places."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Generator, Iterator
from typing import Any

from instep._data.layout import EpochLayout
from instep._data.loader import Loaders
from instep._data.stream_reader import Place, Read, ShardReader, is_read_whole
from instep._engine import shared_errors
from instep._engine.collectives.checked import gather_numbers
from instep._engine.group import ReplicaGroup
from instep._engine.runtime import runtime
from instep._parts.part import RankBatch
from instep._utils.errors import RefusalError

Loaded = tuple[RankBatch, list[Any]]


class Streams:
    def __init__(self, dataset: Any, loaders: Loaders, group: Callable[[], ReplicaGroup]) -> None:
        self._dataset, self._loaders, self._group = dataset, loaders, group
        self._epoch = 0
        self._places: dict[int, list[Place]] = {}  # by share: the last before the cursor, and those after it
        # The pass that was left last, with its latest batch. Opening it again would read it from its start.
        self._left: tuple[EpochLayout, Loaded, Generator[Loaded, None, None]] | None = None

    def places_at(self, epoch: int, batch: int) -> dict[int, Place]:
        """Give the latest place of each share that is not beyond this batch. Earlier ones are forgotten."""
        found = {}
        if epoch == self._epoch:
            for number, places in self._places.items():
                if earlier := [place for place in places if place["batch"] <= batch]:
                    found[number] = max(earlier, key=lambda place: place["batch"])
                    places[:] = [place for place in places if place["batch"] >= found[number]["batch"]]
        return found

    def add_places(self, epoch: int, places: dict[int, Place]) -> None:
        if epoch != self._epoch:
            self._epoch, self._places = epoch, {}
        for number, place in places.items():
            # A batch that is read again, perhaps with another size, outdates the places after it.
            earlier = [each for each in self._places.get(number, ()) if each["batch"] < place["batch"]]
            self._places[number] = [*earlier, place]

    def learn_places(self, epoch: int, batch: int, places: dict[int, Place]) -> None:
        """Take another rank's places, where they are further on than this rank's own."""
        own = self.places_at(epoch, batch)
        self.add_places(
            epoch, {n: place for n, place in places.items() if n not in own or own[n]["batch"] < place["batch"]}
        )

    def can_move(self, layout: EpochLayout) -> bool:
        """Say whether this rank's shares have states, from which they go on without being read again."""
        return all("state" in self._places.get(number, [{}])[-1] for number in self._own_shares(layout))

    def _own_shares(self, layout: EpochLayout) -> range:
        return range(1) if is_read_whole(self._dataset) else layout.own_parts_of(layout.parts)

    def forget(self) -> None:
        self._places, self._left = {}, None

    def batches(self, layout: EpochLayout, first: int) -> Iterator[Loaded]:
        left, self._left = self._left, None
        if left is not None and left[0] == layout and first - left[1][0].index in (0, 1):
            _, latest, rest = left
            again = [latest] if latest[0].index == first else []
        else:
            del left  # its workers end before the new ones start
            rest, again = self._read(layout, first), []
        for loaded in itertools.chain(again, rest):
            try:
                yield loaded
            except GeneratorExit:
                if self._left is None or self._left[0].generation <= layout.generation:
                    self._left = layout, loaded, rest
                raise

    def _read(self, layout: EpochLayout, first: int) -> Generator[Loaded, None, None]:
        with contextlib.closing(self._read_all(layout, first)) as everything:
            for loaded in everything:
                if layout.drop_last and loaded[0].size < layout.sizes.of(loaded[0].index):
                    _refuse_to_drop_more(loaded[0], everything, layout.sizes.of(loaded[0].index))
                    return
                yield loaded

    def _read_all(self, layout: EpochLayout, first: int) -> Generator[Loaded, None, None]:
        is_whole, numbers = is_read_whole(self._dataset), self._own_shares(layout)
        places = self.places_at(layout.epoch, first)
        reader = ShardReader(self._dataset, self._loaders.collate, layout, numbers, first, places)
        take = self._loaders.streaming(reader, most_workers=len(numbers))
        for index in itertools.count(first):
            reads = sorted((read for of_worker in take() for read in of_worker), key=lambda read: read.number)
            data = [part for read in reads for part in read.parts.values()]
            if not is_whole:
                rank_batch = self._agree(layout, index, reads)
            elif reads[0].fault:
                raise RefusalError(reads[0].fault)
            else:
                rank_batch = layout.cut(index, range(reads[0].size)) if reads[0].size else None
                rank_batch = rank_batch and rank_batch._replace(digest=reads[0].place["digest"])
            self.add_places(layout.epoch, {read.number: read.place for read in reads})
            if rank_batch is None:
                return
            yield rank_batch, data

    def _agree(self, layout: EpochLayout, index: int, reads: list[Read]) -> RankBatch | None:
        """Learn what the other ranks' shares gave. The result is None when all have ended."""
        doing, fault = f"the reading of batch {index} of a stream", next((r.fault for r in reads if r.fault), "")
        own = [-1 if fault else sum(read.size for read in reads)]
        totals = [
            int(n) for (n,) in runtime.fault_tolerance.attempt(doing, lambda: gather_numbers(self._group(), own, doing))
        ]
        if -1 in totals:
            raise shared_errors.first_error(self._group(), doing, RefusalError(fault) if fault else None)
        if not any(totals):
            return None
        parts = [layout.part(index, read.number, range(read.size)) for read in reads if read.size]
        return RankBatch(
            index, sum(totals), parts, sum(totals[: layout.rank]), 0 in totals, layout.assignment_of(layout.parts)
        )


def _refuse_to_drop_more(short: RankBatch, rest: Iterator[Loaded], batch_size: int) -> None:
    sizes = itertools.accumulate((rank_batch.size for rank_batch, _ in rest), initial=short.size)
    if any(dropped >= batch_size for dropped in sizes):
        raise RefusalError(
            f"a share of the stream has ended at batch {short.index}, while the others still have more than a batch, "
            "which drop_last would lose.\nLeave out drop_last, also in a resumed run. Or make the shares equally long, "
            "and batch_size a multiple of parts."
        )

"""Makes batches from the shares of a stream, and keeps their places."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Generator, Iterator
from typing import Any

from instep._base.errors import RefusalError
from instep._job.data.cutting import Pass, Portion
from instep._job.data.part_loader import Loaders
from instep._job.data.stream_reader import Place, Read, Reader, is_read_whole
from instep._runtime import Group, gather_numbers, gather_values, runtime

Loaded = tuple[Portion, list[Any]]


class Streams:
    def __init__(self, dataset: Any, loaders: Loaders, group: Callable[[], Group]) -> None:
        self._dataset, self._loaders, self._group = dataset, loaders, group
        self._epoch = 0
        self._places: dict[int, list[Place]] = {}  # by share: the last before the cursor, and those after it
        # The pass that was left last, with its latest batch. Opening it again would read it from its start.
        self._left: tuple[Pass, Loaded, Generator[Loaded, None, None]] | None = None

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

    def can_move(self, cutting: Pass) -> bool:
        """Say whether this rank's shares have states, from which they go on without being read again."""
        return all("state" in self._places.get(number, [{}])[-1] for number in self._own_shares(cutting))

    def _own_shares(self, cutting: Pass) -> range:
        return range(1) if is_read_whole(self._dataset) else cutting.own_of(cutting.parts)

    def forget(self) -> None:
        self._places, self._left = {}, None

    def batches(self, cutting: Pass, first: int) -> Iterator[Loaded]:
        left, self._left = self._left, None
        if left is not None and left[0] == cutting and first - left[1][0].index in (0, 1):
            _, latest, rest = left
            again = [latest] if latest[0].index == first else []
        else:
            del left  # its workers end before the new ones start
            rest, again = self._read(cutting, first), []
        for loaded in itertools.chain(again, rest):
            try:
                yield loaded
            except GeneratorExit:
                if self._left is None or self._left[0].generation <= cutting.generation:
                    self._left = cutting, loaded, rest
                raise

    def _read(self, cutting: Pass, first: int) -> Generator[Loaded, None, None]:
        with contextlib.closing(self._read_all(cutting, first)) as everything:
            for loaded in everything:
                if cutting.drop_last and loaded[0].size < cutting.sizes.of(loaded[0].index):
                    _refuse_to_drop_more(loaded[0], everything, cutting.sizes.of(loaded[0].index))
                    return
                yield loaded

    def _read_all(self, cutting: Pass, first: int) -> Generator[Loaded, None, None]:
        is_whole, numbers = is_read_whole(self._dataset), self._own_shares(cutting)
        places = self.places_at(cutting.epoch, first)
        reader = Reader(self._dataset, self._loaders.collate, cutting, numbers, first, places)
        take = self._loaders.streaming(reader, most_workers=len(numbers))
        for index in itertools.count(first):
            reads = sorted((read for of_worker in take() for read in of_worker), key=lambda read: read.number)
            data = [part for read in reads for part in read.parts.values()]
            if not is_whole:
                portion = self._agree(cutting, index, reads)
            elif reads[0].fault:
                raise RefusalError(reads[0].fault)
            else:
                portion = cutting.cut(index, range(reads[0].size)) if reads[0].size else None
                portion = portion and portion._replace(digest=reads[0].place["digest"])
            self.add_places(cutting.epoch, {read.number: read.place for read in reads})
            if portion is None:
                return
            yield portion, data

    def _agree(self, cutting: Pass, index: int, reads: list[Read]) -> Portion | None:
        """Learn what the other ranks' shares gave. The result is None when all have ended."""
        doing, fault = f"the reading of batch {index} of a stream", next((r.fault for r in reads if r.fault), "")
        own = [-1 if fault else sum(read.size for read in reads)]
        totals = [int(n) for (n,) in runtime.guard.attempt(doing, lambda: gather_numbers(self._group(), own, doing))]
        if -1 in totals:
            raise RefusalError(next(filter(None, gather_values(self._group(), fault, doing).values())))
        if not any(totals):
            return None
        parts = [cutting.part(index, read.number, range(read.size)) for read in reads if read.size]
        return Portion(
            index, sum(totals), parts, sum(totals[: cutting.rank]), 0 in totals, cutting.deal_of(cutting.parts)
        )


def _refuse_to_drop_more(short: Portion, rest: Iterator[Loaded], batch_size: int) -> None:
    sizes = itertools.accumulate((portion.size for portion, _ in rest), initial=short.size)
    if any(dropped >= batch_size for dropped in sizes):
        raise RefusalError(
            f"a share of the stream has ended at batch {short.index}, while the others still have more than a batch, "
            "which drop_last would lose.\nLeave out drop_last, also in a resumed run. Or make the shares equally long, "
            "and batch_size a multiple of parts."
        )

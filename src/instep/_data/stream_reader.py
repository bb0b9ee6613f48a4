"""Reads shares of a stream, in a worker or in the rank itself. What a share gives depends on neither."""

from __future__ import annotations

import copy
import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from rich.console import Console
from rich.progress import track
from torch.utils.data import IterableDataset, get_worker_info

from instep._data import digests
from instep._data.layout import EpochLayout
from instep._data.source_copy import SourceCopy
from instep._parts.part import even_split
from instep._torch import rng
from instep._torch.loaders import as_if_no_worker
from instep._utils.errors import first_line
from instep._utils.launchers import variables_set

# The `batch` that a share is to give next; the `digest` of its last; and its `state` there if it has one, or None if it
# has ended.
Place = dict[str, Any]
_PROGRESS_AFTER_S = 3.0
_ALONE = {"RANK": "0", "WORLD_SIZE": "1"}  # WebDataset cuts a stream by these


class Read(NamedTuple):
    """What one share gave for one batch."""

    number: int
    size: int
    parts: dict[int, Any]  # collated, by their numbers
    place: Place  # after it
    fault: str


def _layers(thing: Any) -> list[Any]:
    """List the stages of one of Hugging Face's datasets. Anything else has none."""
    layers = [thing._ex_iterable] if hasattr(thing, "_ex_iterable") else []
    for layer in layers:
        inner = getattr(layer, "ex_iterables", None) or [getattr(layer, "ex_iterable", None)]
        layers += [each for each in inner if each is not None]
    return layers


def _has_whole_state(thing: Any) -> bool:
    """Say whether it can resume by itself. The state of Hugging Face's datasets leaves out their shuffle buffer."""
    is_buffered = any("BufferShuffled" in type(layer).__name__ for layer in _layers(thing))
    return hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict") and not is_buffered


class _Share:
    """The generators are seeded anew for each batch, so a place needs no state of theirs."""

    def __init__(self, reader: ShardReader, number: int) -> None:
        self._reader, self._layout, self._number = reader, reader.cutting, number
        self._place = place = reader.places.get(number, {"batch": 0})
        self._has_ended = "state" in place and place["state"] is None
        self.fault = ""  # which the ranks raise together
        rng.seed_from("opening", self._layout.seed, self._layout.epoch, number)
        self._twin = SourceCopy(() if self._has_ended else self._opened())
        source = self._twin.copy
        if hasattr(source, "set_epoch"):
            source.set_epoch(self._layout.epoch)
        self._stateful: Any = source if _has_whole_state(source) else None
        # Such a dataset maps some rows again when it resumes, and would draw other numbers for them.
        self._must_not_draw = bool(_layers(source))
        if self._stateful is not None and "state" in place:
            self._stateful.load_state_dict(copy.deepcopy(place["state"]))
        self._items = iter(source)
        if self._stateful is None and _has_whole_state(self._items):
            self._stateful = self._items
            if "state" in place:
                self._stateful.load_state_dict(copy.deepcopy(place["state"]))
        is_in_place = self._has_ended or (self._stateful is not None and "state" in place)
        self._read_again(range(place["batch"] if is_in_place else 0, reader.first))

    def _opened(self) -> Any:
        try:
            return self._reader.open(self._number)
        except IndexError as error:
            self.fault = (
                f"share {self._number} of {self._layout.parts} of the stream could not be opened "
                f"({first_line(error)}). It may have fewer files, or shards, than there are parts.\n"
                "Pass fewer parts, or cut it into more files."
            )
            return ()

    def _read_again(self, batches: range) -> None:
        deadline, rest = time.monotonic() + _PROGRESS_AFTER_S, iter(batches)
        shows_progress = self._number == 0 and self._layout.rank == 0
        for batch in rest:
            self._pass_over(batch)
            if shows_progress and time.monotonic() > deadline:
                title, left = "instep: reading the stream up to its place", batches.stop - batch - 1
                for later in track(rest, title, left, console=Console(stderr=True)):
                    self._pass_over(later)

    def _pass_over(self, batch: int) -> None:
        items, place = self._take(batch), self._place
        if batch + 1 == place["batch"] and "digest" in place and place["digest"] != self._digest(items):
            self.fault = self.fault or (
                f"the stream gave other samples in batch {batch} when it was read again, so samples would be lost or "
                f"repeated.\n{digests.SEED_IT} Keep no open iterator in the dataset. If the data has changed, set "
                "batches.epoch, to begin an epoch afresh."
            )

    def _digest(self, items: list[Any]) -> int:
        return digests.of(items if self._reader.is_whole else items[:1] + items[-1:])

    def _take(self, batch: int) -> list[Any]:
        if self._has_ended:
            return []
        layout = self._layout
        wanted = layout.sizes.of(batch)
        if not self._reader.is_whole:
            wanted = len(even_split(wanted, layout.parts, self._number))
        self._twin.follow()
        rng.seed_from("streaming", layout.seed, layout.epoch, batch, self._number)
        before = rng.fingerprint() if self._must_not_draw and self._stateful is not None else None
        items = list(itertools.islice(self._items, wanted))
        if before is not None and before != rng.fingerprint():
            self._stateful = None
        self._has_ended = len(items) < wanted
        return items

    def read(self, batch: int) -> tuple[list[Any], Place]:
        items = self._take(batch)
        place: Place = {"batch": batch + 1, "digest": self._digest(items)}
        if self._has_ended or self._stateful is not None:
            place["state"] = None if self._has_ended else copy.deepcopy(self._stateful.state_dict())
        return items, place


class ShardReader(IterableDataset[list[Read]]):
    """Gives, for ever, what a worker's shares have for one batch after another. So the workers stay in turn."""

    def __init__(
        self,
        dataset: Any,
        collate: Callable[[list[Any]], Any],
        layout: EpochLayout,
        numbers: Iterable[int],
        first: int,
        places: dict[int, Place],
    ) -> None:
        self.dataset, self._collate, self.cutting = dataset, collate, layout
        self.numbers, self.first, self.places = list(numbers), first, places
        self.is_whole = is_read_whole(dataset)

    def open(self, number: int) -> Any:
        return self.dataset if self.is_whole else self.dataset(number, self.cutting.parts)

    def __iter__(self) -> Iterator[list[Read]]:
        worker = get_worker_info()
        numbers = self.numbers if worker is None else self.numbers[worker.id :: worker.num_workers]
        shares: dict[int, _Share] = {}
        for batch in itertools.count(self.first):
            with as_if_no_worker(), variables_set(_ALONE):
                shares = shares or {number: _Share(self, number) for number in numbers}
                taken = {number: each.read(batch) for number, each in shares.items()}
            yield [
                Read(number, len(items), self._collated(batch, number, items), place, shares[number].fault)
                for number, (items, place) in taken.items()
            ]

    def _collated(self, batch: int, number: int, items: list[Any]) -> dict[int, Any]:
        if not items:
            return {}
        parts = self.cutting.cut(batch, items).parts if self.is_whole else [self.cutting.part(batch, number, items)]
        collated = {}
        for part in parts:
            rng.seed_from("loading", *part.key)
            collated[part.key[-1]] = self._collate(list(part.samples))
        return collated


def is_read_whole(dataset: Any) -> bool:
    """Say whether it is one stream, and not a function that opens shares."""
    return isinstance(dataset, Iterable) or not callable(dataset)

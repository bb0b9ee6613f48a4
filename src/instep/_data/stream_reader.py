"""Reads shards of a stream, in a DataLoader's worker or in the rank itself. A shard's samples depend on neither.

A stream is a function `(index, count)` that opens one shard for each part. Or it is an iterable, which counts as a
single shard that every rank reads whole.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset, get_worker_info

from instep._data import digests
from instep._data.layout import EpochLayout
from instep._data.source_copy import SourceCopy, copied_state
from instep._parts.part import Collated, Part, even_split
from instep._torch import rng
from instep._torch.loaders import worker_info_hidden
from instep._utils.errors import first_line
from instep._utils.launchers import temporary_environment

# A shard's position, as checkpoints store it: the `batch` that comes next, the `digest` of the one before, and, if the
# shard can resume by itself, its `state`. That is None once it has ended.
ShardPosition = dict[str, Any]
_PROGRESS_AFTER_S = 3.0
_SINGLE_RANK_ENV = {"RANK": "0", "WORLD_SIZE": "1"}  # or WebDataset would split a shard among the ranks again


class ShardBatch(NamedTuple):
    """What one shard has yielded for one batch."""

    shard: int  # of the shard
    size: int  # in samples
    parts: dict[int, Any]  # collated, by their numbers
    position: ShardPosition  # after this batch
    error: str  # the text of an error, which the ranks raise together


def _hugging_face_stages(source: Any) -> list[Any]:
    """List the stages of one of Hugging Face's datasets. Anything else has none."""
    stages = [source._ex_iterable] if hasattr(source, "_ex_iterable") else []
    for stage in stages:
        inner = getattr(stage, "ex_iterables", None) or [getattr(stage, "ex_iterable", None)]
        stages += [each for each in inner if each is not None]
    return stages


def _can_resume(source: Any) -> bool:
    """Say whether the source can resume from a `state_dict`. A Hugging Face dataset's lacks its shuffle buffer."""
    is_buffered = any("BufferShuffled" in type(stage).__name__ for stage in _hugging_face_stages(source))
    return hasattr(source, "state_dict") and hasattr(source, "load_state_dict") and not is_buffered


class _OpenShard:
    """One open shard, which starts at the reader's first batch.

    It gets there from its saved state, or else by reading the earlier batches again. The RNGs are seeded anew for each
    batch, so a position needs no RNG state.
    """

    def __init__(self, reader: ShardReader, number: int) -> None:
        self._reader, self._layout, self._number = reader, reader.layout, number
        self._saved = saved = reader.positions.get(number, {"batch": 0})
        self._has_ended = "state" in saved and saved["state"] is None
        self.error = ""
        rng.seed_from("opening", self._layout.seed, self._layout.epoch, number)
        self._source = SourceCopy(() if self._has_ended else self._opened())
        source = self._source.copy
        if hasattr(source, "set_epoch"):
            source.set_epoch(self._layout.epoch)
        self._stateful: Any = source if _can_resume(source) else None
        # A Hugging Face dataset maps some rows again when it resumes, and would draw other random numbers for them.
        # So its state is used only as long as it draws none.
        self._must_not_draw = bool(_hugging_face_stages(source))
        self._load_saved_state()
        self._items = iter(source)
        if self._stateful is None and _can_resume(self._items):
            self._stateful = self._items  # the iterator keeps the state, and not the iterable
            self._load_saved_state()
        has_resumed = self._has_ended or (self._stateful is not None and "state" in saved)
        self._fast_forward(range(saved["batch"] if has_resumed else 0, reader.first))

    def _load_saved_state(self) -> None:
        if self._stateful is not None and "state" in self._saved:
            self._stateful.load_state_dict(copied_state(self._saved["state"]))

    def _opened(self) -> Any:
        try:
            return self._reader.open(self._number)
        except IndexError as error:
            self.error = (
                f"shard {self._number} of {self._layout.parts} of the stream could not be opened "
                f"({first_line(error)}). The stream may have fewer files than there are parts.\n"
                "Pass fewer parts, or cut it into more files."
            )
            return ()

    def _fast_forward(self, batches: range) -> None:
        """Read and drop these batches, with a progress bar if that takes long."""
        deadline, rest = time.monotonic() + _PROGRESS_AFTER_S, iter(batches)
        shows_progress = self._number == 0 and self._layout.rank == 0
        for batch in rest:
            self._skip(batch)
            if shows_progress and time.monotonic() > deadline:
                from rich.console import Console  # here, so that no other run waits for rich to load
                from rich.progress import track

                title, left = "instep: reading the stream up to its position", batches.stop - batch - 1
                for later in track(rest, title, left, console=Console(stderr=True)):
                    self._skip(later)

    def _skip(self, batch: int) -> None:
        """Read and drop a batch. If it is the last before the saved position, check that its samples are the same."""
        items, saved = self._take(batch), self._saved
        if batch + 1 == saved["batch"] and "digest" in saved and saved["digest"] != self._digest(items):
            self.error = self.error or (
                f"the stream gave other samples in batch {batch} when it was read again, so samples would be lost or "
                f"repeated.\n{digests.SEEDING_ADVICE} Keep no open iterator in the dataset. If the data has changed, "
                "set batches.epoch, to begin an epoch afresh."
            )

    def _digest(self, items: list[Any]) -> int:
        return digests.of_samples(items if self._reader.is_whole else items[:1] + items[-1:])

    def _take(self, batch: int) -> list[Any]:
        if self._has_ended:
            return []
        layout = self._layout
        wanted = layout.sizes.of(batch)
        if not self._reader.is_whole:
            wanted = len(even_split(wanted, layout.parts, self._number))
        self._source.copy_new_attributes()
        rng.seed_from("streaming", layout.seed, layout.epoch, batch, self._number)
        before = rng.fingerprint() if self._must_not_draw and self._stateful is not None else None
        items = list(itertools.islice(self._items, wanted))
        if before is not None and before != rng.fingerprint():
            self._stateful = None
        self._has_ended = len(items) < wanted
        return items

    def read(self, batch: int) -> tuple[list[Any], ShardPosition]:
        """Return the shard's samples for this batch, and its position after them."""
        items = self._take(batch)
        position: ShardPosition = {"batch": batch + 1, "digest": self._digest(items)}
        if self._has_ended or self._stateful is not None:
            position["state"] = None if self._has_ended else copied_state(self._stateful.state_dict())
        return items, position


class ShardReader(IterableDataset[list[ShardBatch]]):
    """The dataset of a stream's DataLoader. Each worker yields, batch by batch, what its own shards have.

    It goes on yielding after its shards have ended, so that the loader keeps taking one item from each worker in order.
    """

    def __init__(
        self,
        dataset: Any,
        load_part: Callable[[Part, Callable[[], Any]], Collated],
        layout: EpochLayout,
        numbers: Iterable[int],
        first: int,
        positions: dict[int, ShardPosition],
    ) -> None:
        self.dataset, self._load_part, self.layout = dataset, load_part, layout
        self.numbers, self.first, self.positions = list(numbers), first, positions
        self.is_whole = is_read_whole(dataset)

    def open(self, number: int) -> Any:
        return self.dataset if self.is_whole else self.dataset(number, self.layout.parts)

    def __iter__(self) -> Iterator[list[ShardBatch]]:
        worker = get_worker_info()
        numbers = self.numbers if worker is None else self.numbers[worker.id :: worker.num_workers]
        with _as_the_only_reader():
            shards = {number: _OpenShard(self, number) for number in numbers}
        for batch in itertools.count(self.first):
            yield [self._read(batch, number, shard) for number, shard in shards.items()]

    def _read(self, batch: int, number: int, shard: _OpenShard) -> ShardBatch:
        """Read and collate one shard's samples, so that they are freed before the next shard's are read."""
        with _as_the_only_reader():
            items, position = shard.read(batch)
        return ShardBatch(number, len(items), self._collated(batch, number, items), position, shard.error)

    def _collated(self, batch: int, number: int, items: list[Any]) -> dict[int, Any]:
        """Collate this rank's parts among a shard's samples, and return them by their numbers."""
        if not items:
            return {}
        parts = (
            self.layout.split_batch(batch, items).parts if self.is_whole else [self.layout.part(batch, number, items)]
        )
        return {part.key[-1]: self._load_part(part, functools.partial(list, part.samples)) for part in parts}


@contextlib.contextmanager
def _as_the_only_reader() -> Iterator[None]:
    """Hide the other workers and ranks from a stream, which would otherwise split its shard among them."""
    with worker_info_hidden(), temporary_environment(_SINGLE_RANK_ENV):
        yield


def is_read_whole(dataset: Any) -> bool:
    """Say whether a stream is one iterable, and not a function that opens shards."""
    return isinstance(dataset, Iterable) or not callable(dataset)

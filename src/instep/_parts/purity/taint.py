"""The data of the taint analysis: for each storage, which call wrote its values, and what they depend on."""

from __future__ import annotations

import weakref
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage

from instep._torch.operators import Indexing, disable_dispatch_modes


@dataclass(eq=False, slots=True)
class PartCall:
    """One call of the user's function on one part. Two passes over the same part are two calls."""

    part: Hashable


class Taint(NamedTuple):
    """What a value depends on. A weight, a constant or a cache depends on none of these."""

    depends_on_part: bool = False  # on a part's data or random numbers
    leak: WriteRecord | None = None  # on this write, which another part made
    buffers: frozenset[Hashable] = frozenset()  # on the values that these buffers had when the call began

    def union(self, other: Taint) -> Taint:
        if other is self or other is UNTAINTED:
            return self
        if self is UNTAINTED:
            return other
        return Taint(
            self.depends_on_part or other.depends_on_part, self.leak or other.leak, self.buffers | other.buffers
        )


UNTAINTED, PART_TAINT = Taint(), Taint(depends_on_part=True)


@dataclass(eq=False, slots=True)
class WriteRecord:
    """The record of one write to a storage."""

    call: PartCall
    taint: Taint
    line: str  # of the user's code, or "" if the values are a part's data
    predecessor: WriteRecord | None = (
        None  # an earlier part's write that this one updates without any data, as a counter does
    )
    checksum: int | None = None  # of the storage when the latest part began; only for what may be a counter
    is_summed_loss: bool = False  # the value comes from a loss function with `reduction="sum"`

    def taint_for(self, reader: PartCall) -> Taint:
        """Return the taint that a call picks up by reading the written values."""
        if reader is self.call:
            return self.taint
        if not self.taint.depends_on_part:
            return UNTAINTED
        is_same_part = reader.part == self.call.part
        return Taint(depends_on_part=True, leak=self.taint.leak if is_same_part else self)


class _Region(NamedTuple):
    """The elements of a storage that a view covers, or those of them that an index selects."""

    itemsize: int
    layout: tuple[torch.Size, tuple[int, ...], int]  # the arguments of `as_strided`
    indexing: Indexing | None

    @classmethod
    def of(cls, tensor: Tensor, indexing: Indexing | None) -> _Region:
        return cls(tensor.itemsize, (tensor.shape, tensor.stride(), int(tensor.storage_offset())), indexing)

    def select(self, elements: Tensor) -> Tensor:
        """Take this region from a flat tensor that has one entry for each element of the storage."""
        view = elements.as_strided(*self.layout)
        return view if self.indexing is None else self.indexing(view)


class StorageHistory:
    """The writes that make up one storage's values: the last write to all its elements, and the partial ones since."""

    __slots__ = ("_distinct", "_last_writer", "_partial_writes", "_replayed", "full_write", "storage", "version")

    def __init__(self, storage: UntypedStorage) -> None:
        self.storage = weakref.ref(storage)
        self.overwrite(None)

    def overwrite(self, write: WriteRecord | None) -> None:
        """Forget all earlier writes. With None, the storage becomes untainted."""
        self.full_write = write
        self.version: int | None = None  # of the tensor that was written last, just after that write
        self._partial_writes: list[tuple[_Region, WriteRecord]] = []
        self._distinct: dict[tuple[PartCall, Taint], WriteRecord] = {}  # the last partial write of each call and taint
        # For each element, the number of the last partial write to it, from 1, or else 0. It is built on demand.
        self._last_writer: Tensor | None = None
        self._replayed = 0  # the count of partial writes that `_last_writer` includes

    def add_write(self, tensor: Tensor, indexing: Indexing | None, write: WriteRecord) -> None:
        full = self.full_write
        if indexing is None and covers_its_storage(tensor):
            self.overwrite(write)
        elif full is not None and full.call is write.call and full.taint.depends_on_part:
            self.full_write = WriteRecord(write.call, full.taint.union(write.taint), write.line)
        else:
            self._partial_writes.append((_Region.of(tensor, indexing), write))
            self._distinct[write.call, write.taint] = write

    @property
    def has_partial_writes(self) -> bool:
        return bool(self._partial_writes)

    def is_fully_written_by(self, call: PartCall) -> bool:
        return self.full_write is not None and self.full_write.call is call

    def writes(self) -> list[WriteRecord]:
        """List the full write, and one partial write for each call and taint."""
        return [*filter(None, [self.full_write]), *self._distinct.values()]

    def taint_for(self, reader: PartCall, tensor: Tensor, indexing: Indexing | None) -> Taint:
        """Return the taint that a call picks up by reading a tensor in this storage."""
        if not self._partial_writes:
            return UNTAINTED if self.full_write is None else self.full_write.taint_for(reader)
        taint = _taint_of_all(self.writes(), reader)
        if taint.leak is None:
            return taint
        # Parts may each keep their own rows in one tensor. So only the elements that are read can show a leak.
        return _taint_of_all(self._writes_in(_Region.of(tensor, indexing)), reader)

    def _writes_in(self, region: _Region) -> list[WriteRecord]:
        """List the last writes to a region's elements, or all writes if the elements cannot be told apart."""
        storage, new_writes = self.storage(), self._partial_writes[self._replayed :]
        if storage is None or any(written.itemsize != region.itemsize for written, _ in new_writes):
            return self.writes()
        with disable_dispatch_modes(), torch.inference_mode(False), torch.device("cpu"):
            last_writer = self._update_last_writer(storage.nbytes() // region.itemsize)
            numbers = region.select(last_writer).unique().tolist()
        writes = (self._partial_writes[number - 1][1] if number else self.full_write for number in numbers)
        return list(filter(None, writes))

    def _update_last_writer(self, length: int) -> Tensor:
        if self._last_writer is None or len(self._last_writer) != length:
            self._last_writer, self._replayed = torch.zeros(length, dtype=torch.int32), 0
        for number, (written, _) in enumerate(self._partial_writes[self._replayed :], self._replayed + 1):
            if written.indexing is None:
                written.select(self._last_writer).fill_(number)
            else:
                self._last_writer[written.select(torch.arange(length))] = number
        self._replayed = len(self._partial_writes)
        return self._last_writer


def _taint_of_all(writes: list[WriteRecord], reader: PartCall) -> Taint:
    taint = UNTAINTED
    for write in writes:
        taint = taint.union(write.taint_for(reader))
    return taint


def covers_its_storage(tensor: Tensor) -> bool:
    return tensor.is_nested or tensor.nbytes >= tensor.untyped_storage().nbytes()


def storage_of(tensor: Tensor) -> UntypedStorage | None:
    """Return a tensor's storage. A sparse or lazy tensor has none, and so is not tracked."""
    try:
        return tensor.untyped_storage()
    except (NotImplementedError, ValueError):
        return None


class HistoryTable:
    """Maps each tracked storage to its history, and keeps no storage alive."""

    def __init__(self) -> None:
        self._by_storage: weakref.WeakKeyDictionary[UntypedStorage, StorageHistory] = weakref.WeakKeyDictionary()

    def find(self, tensor: Tensor) -> StorageHistory | None:
        return None if (storage := storage_of(tensor)) is None else self._by_storage.get(storage)

    def find_or_add(self, tensor: Tensor) -> StorageHistory | None:
        if (storage := storage_of(tensor)) is None:
            return None
        if (history := self._by_storage.get(storage)) is None:
            history = self._by_storage[storage] = StorageHistory(storage)
        return history

    def share(self, history: StorageHistory | None, tensor: Tensor) -> None:
        """Let a fake tensor use the history of the real one that it stands for."""
        if history is not None and (storage := storage_of(tensor)) is not None:
            self._by_storage[storage] = history

    def transfer(self, history: StorageHistory | None, tensor: Tensor) -> None:
        """Give a real tensor the history of the fake one that stood for it."""
        if history is not None and (storage := storage_of(tensor)) is not None:
            history.storage, self._by_storage[storage] = weakref.ref(storage), history

"""What is known of the values in each storage: which part wrote them, and what they depend on."""

from __future__ import annotations

import weakref
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage

from instep._torch.operators import Indexing, without_modes


@dataclass(eq=False, slots=True)
class Call:
    """One call of a function on one part."""

    part: Hashable


class Origin(NamedTuple):
    """What a value depends on. A weight, a constant or a cache depends on nothing here."""

    is_of_a_part: bool = False  # on its data or its random numbers
    leftover: Mark | None = None  # on what another part has left behind
    buffers: frozenset[Hashable] = frozenset()  # on the values that this call found in these buffers

    def merged(self, other: Origin) -> Origin:
        if other is self or other is CONSTANT:
            return self
        if self is CONSTANT:
            return other
        return Origin(
            self.is_of_a_part or other.is_of_a_part, self.leftover or other.leftover, self.buffers | other.buffers
        )


CONSTANT, OF_A_PART = Origin(), Origin(is_of_a_part=True)


@dataclass(eq=False, slots=True)
class Mark:
    """One write."""

    call: Call
    origin: Origin
    line: str  # of the user's code, or "" for a part's data
    predecessor: Mark | None = None  # an earlier part's write that this one updates without any data, as a counter does
    checksum: int | None = None  # of its values, as the latest part found them
    is_a_summed_loss: bool = False

    def origin_for(self, reader: Call) -> Origin:
        if reader is self.call:
            return self.origin
        if not self.origin.is_of_a_part:
            return CONSTANT
        return Origin(True, self.origin.leftover if reader.part == self.call.part else self)


class _Region(NamedTuple):
    """Some elements of a storage."""

    itemsize: int
    layout: tuple[torch.Size, tuple[int, ...], int]
    indexing: Indexing | None

    @classmethod
    def of(cls, tensor: Tensor, indexing: Indexing | None) -> _Region:
        return cls(tensor.itemsize, (tensor.shape, tensor.stride(), int(tensor.storage_offset())), indexing)

    def within(self, elements: Tensor) -> Tensor:
        view = elements.as_strided(*self.layout)
        return view if self.indexing is None else self.indexing(view)


class Memory:
    """The marks of one storage. Writes to some of its elements lie on top of the last write to all of them."""

    __slots__ = ("_kinds", "_replayed", "_writers", "_writes", "storage", "version", "whole")

    def __init__(self, storage: UntypedStorage) -> None:
        self.storage = weakref.ref(storage)
        self.overwrite(None)

    def move_to(self, storage: UntypedStorage) -> None:
        self.storage = weakref.ref(storage)

    def overwrite(self, mark: Mark | None) -> None:
        self.whole = mark
        self.version: int | None = None  # of the tensor that was written last, afterwards
        self._writes: list[tuple[_Region, Mark]] = []
        self._kinds: dict[tuple[Call, Origin], Mark] = {}  # one of each kind among those writes
        self._writers: Tensor | None = None  # for each element, its last write's place in that list, plus one
        self._replayed = 0

    def write(self, tensor: Tensor, indexing: Indexing | None, mark: Mark) -> None:
        whole = self.whole
        if indexing is None and covers_its_storage(tensor):
            self.overwrite(mark)
        elif whole is not None and whole.call is mark.call and whole.origin.is_of_a_part:
            self.whole = Mark(mark.call, whole.origin.merged(mark.origin), mark.line)
        else:
            self._writes.append((_Region.of(tensor, indexing), mark))
            self._kinds[mark.call, mark.origin] = mark

    def marks(self) -> list[Mark]:
        return [*filter(None, [self.whole]), *self._kinds.values()]

    def origin_for(self, reader: Call, tensor: Tensor, indexing: Indexing | None) -> Origin:
        if not self._writes:
            return CONSTANT if self.whole is None else self.whole.origin_for(reader)
        origin = _merged(self.marks(), reader)
        # Parts may each keep their own rows in one tensor. So only the elements that are read can show a leftover.
        return origin if origin.leftover is None else _merged(self._marks_in(_Region.of(tensor, indexing)), reader)

    def _marks_in(self, region: _Region) -> list[Mark]:
        storage = self.storage()
        if storage is None or any(each.itemsize != region.itemsize for each, _ in self._writes[self._replayed :]):
            return self.marks()
        length = storage.nbytes() // region.itemsize
        with without_modes(), torch.inference_mode(False), torch.device("cpu"):
            if self._writers is None or len(self._writers) != length:
                self._writers, self._replayed = torch.zeros(length, dtype=torch.int32), 0
            for place, (written, _) in enumerate(self._writes[self._replayed :], self._replayed + 1):
                if written.indexing is None:
                    written.within(self._writers).fill_(place)
                else:
                    self._writers[written.within(torch.arange(length))] = place
            self._replayed, places = len(self._writes), region.within(self._writers).unique().tolist()
        return [mark for place in places if (mark := self._writes[place - 1][1] if place else self.whole)]


def _merged(marks: list[Mark], reader: Call) -> Origin:
    origin = CONSTANT
    for mark in marks:
        origin = origin.merged(mark.origin_for(reader))
    return origin


def covers_its_storage(tensor: Tensor) -> bool:
    return tensor.is_nested or tensor.nbytes >= tensor.untyped_storage().nbytes()


def storage_of(tensor: Tensor) -> UntypedStorage | None:
    """A sparse or lazy tensor has none, and is not followed."""
    try:
        return tensor.untyped_storage()
    except (NotImplementedError, ValueError):
        return None


class Table:
    """The marks of all storages. It keeps none of them alive."""

    def __init__(self) -> None:
        self.by_storage: weakref.WeakKeyDictionary[UntypedStorage, Memory] = weakref.WeakKeyDictionary()

    def find(self, tensor: Tensor) -> Memory | None:
        return None if (storage := storage_of(tensor)) is None else self.by_storage.get(storage)

    def find_or_add(self, tensor: Tensor) -> Memory | None:
        if (storage := storage_of(tensor)) is None:
            return None
        if (memory := self.by_storage.get(storage)) is None:
            memory = self.by_storage[storage] = Memory(storage)
        return memory

"""Moves CPU tensors when all ranks share a host.

CPU ranks have no idle cycles to overlap with, so tensors are streamed at the end of backward
through a window that stays in cache.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from instep._tensors import packing
from instep._transport.data import Add, Averager, Data, Publisher, Vector
from instep._transport.shm.parcels import Packed, Parcel, Piece
from instep._transport.shm.window import Window

_PACKED_BELOW_BYTES = 64 << 10


def keep_freed_gradients_mapped() -> None:
    """Spare each step the page faults of gradients that glibc has just given back to the kernel.

    It keeps twice the largest block that it has seen freed, up to 32 MB. This one is never touched.
    """
    torch.empty(31 << 20, dtype=torch.uint8, device="cpu")


class SharedMemoryData(Data):
    """Tensors on other devices go through `group`."""

    def __init__(self, window: Window, group: Data) -> None:
        self._window, self._group = window, group
        scratch = torch.empty(self._window.box_bytes, dtype=torch.uint8, device="cpu")
        # Layers that are alike, and the paths of a supernet, share their places in the scratch memory.
        self._pack = functools.lru_cache(16)(lambda shapes, dtype: packing.Pack(scratch.view(dtype), shapes))
        keep_freed_gradients_mapped()

    def averager(self, shapes: Sequence[torch.Size], dtype: torch.dtype, device: torch.device) -> Averager:
        if device.type != "cpu":
            return self._group.averager(shapes, dtype, device)
        sizes = [shape.numel() * dtype.itemsize for shape in shapes]
        large = [index for index, size in enumerate(sizes) if size >= _PACKED_BELOW_BYTES]
        small = ((index, size) for index, size in enumerate(sizes) if size < _PACKED_BELOW_BYTES)
        pickers = map(packing.picker, packing.runs(small, self._window.box_bytes))
        packs = [(pick, self._pack(tuple(pick(shapes)), dtype)) for pick in pickers]

        def average(tensors: Sequence[Tensor], divisor: int) -> None:
            for pick, pack in packs:
                picked = pick(tensors)
                pack.load(picked)
                self._window.average(packing.as_real(pack.flat), divisor)
                pack.store(picked)
            for index in large:
                # Ranks may differ in strides, so the chunks must be those of the plain tensor.
                dense = packing.plain(tensor := tensors[index]).to(dtype)
                self._window.average(packing.as_real(dense.view(-1)), divisor)
                if dense is not tensor:
                    tensor.copy_(dense)

        return average

    def publisher(
        self, shapes: Sequence[torch.Size], dtype: torch.dtype, device: torch.device, owners: Sequence[int]
    ) -> Publisher:
        if device.type != "cpu":
            return self._group.publisher(shapes, dtype, device, owners)
        window, capacity = self._window, self._window.box_bytes // dtype.itemsize
        owned = ([index for index, owner in enumerate(owners) if owner == rank] for rank in range(window.size))
        turns = list(itertools.zip_longest(*(self._parcels(indices, shapes, dtype) for indices in owned)))

        def publish(tensors: Sequence[Tensor]) -> None:
            for parcels in turns:
                outboxes = window.outboxes(dtype, capacity)
                if (own := parcels[window.rank]) is not None:
                    own.put(tensors, outboxes[window.rank])
                window.barrier()
                for parcel, outbox in zip(parcels, outboxes, strict=True):
                    if parcel is not None and parcel is not own:
                        parcel.take(tensors, outbox)

        return publish

    def add_in_order(self, vectors: Iterable[Vector], counts: Sequence[int], add: Add) -> None:
        rest = iter(vectors)
        for vector in rest:
            if vector.total.is_cpu:
                self._window.add_in_order(vector.terms, vector.total, counts, add)
                vector.when_done()
            else:
                self._group.add_in_order(itertools.chain([vector], rest), counts, add)

    def _parcels(self, indices: list[int], shapes: Sequence[torch.Size], dtype: torch.dtype) -> list[Parcel]:
        """Group one rank's tensors, in lots that fit its outbox."""
        sizes, box = {index: shapes[index].numel() * dtype.itemsize for index in indices}, self._window.box_bytes
        small = ((index, size) for index, size in sizes.items() if size < _PACKED_BELOW_BYTES)
        pickers = map(packing.picker, packing.runs(small, box))
        parcels: list[Parcel] = [Packed(pick, self._pack(tuple(pick(shapes)), dtype)) for pick in pickers]
        for index in (index for index, size in sizes.items() if size >= _PACKED_BELOW_BYTES):
            length, most = shapes[index].numel(), box // dtype.itemsize
            parcels += [Piece(index, start, min(most, length - start)) for start in range(0, length, most)]
        return parcels

    def broadcast(self, tensors: Sequence[Tensor], source: int) -> None:
        window = self._window
        for pack in packing.broadcast_packs(tensors, window.box_bytes):
            if pack[0].device.type != "cpu":
                self._group.broadcast(pack, source)
                continue
            data = packing.pack_bytes(pack, filled=self._window.rank == source)
            for chunk in data.split(window.box_bytes):
                outbox = window.outboxes(torch.uint8, chunk.numel())[source]
                if self._window.rank == source:
                    outbox.copy_(chunk)
                window.barrier()
                if self._window.rank != source:
                    chunk.copy_(outbox)
            if self._window.rank != source:
                packing.unpack_bytes(pack, data)

    def send(self, tensors: Sequence[Tensor], source: int, target: int) -> None:
        self._group.send(tensors, source, target)

    def all_gather(self, tensor: Tensor) -> Tensor:
        if tensor.device.type != "cpu":
            return self._group.all_gather(tensor)
        gathered = tensor.new_empty((self._window.size, *tensor.shape))
        if tensor.numel():
            window = self._window
            rows = packing.as_bytes(gathered).view(self._window.size, -1).split(window.box_bytes, dim=1)
            for chunk, target in zip(packing.as_bytes(tensor).split(window.box_bytes), rows, strict=True):
                outboxes = window.outboxes(torch.uint8, chunk.numel())
                outboxes[self._window.rank].copy_(chunk)
                window.barrier()
                for rank, outbox in enumerate(outboxes):
                    target[rank] = outbox
        return gathered

"""The data plane that moves CPU tensors through shared memory, when all ranks are on one host.

CPU ranks have no idle cycles to overlap with, so tensors are streamed at the end of backward
through a window that stays in cache.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from instep._tensors import packing
from instep._transport.data import AddFn, AllReduceFn, DataPlane, OrderedSum, OwnerBroadcastFn
from instep._transport.shm.window import Window

_PACKED_BELOW_BYTES = 64 << 10


class _TensorSlice(NamedTuple):
    """A slice of one large tensor, which fits an outbox."""

    position: int  # of the tensor
    start: int
    length: int

    def _of(self, tensors: Sequence[Tensor]) -> Tensor:
        return tensors[self.position].view(-1)[self.start : self.start + self.length]

    def write(self, tensors: Sequence[Tensor], box: Tensor) -> None:
        box[: self.length] = self._of(tensors)

    def read(self, tensors: Sequence[Tensor], box: Tensor) -> None:
        self._of(tensors).copy_(box[: self.length])


class _SmallTensors(NamedTuple):
    """Several small tensors, which fit an outbox together."""

    pick: Callable[[Sequence[Tensor]], Sequence[Tensor]]
    pack: packing.TensorPack

    def write(self, tensors: Sequence[Tensor], box: Tensor) -> None:
        self.pack.copy_from(self.pick(tensors))
        box[: len(self.pack.flat)] = self.pack.flat

    def read(self, tensors: Sequence[Tensor], box: Tensor) -> None:
        self.pack.flat.copy_(box[: len(self.pack.flat)])
        self.pack.copy_to(self.pick(tensors))


def _keep_freed_gradients_mapped() -> None:
    """Stop glibc from giving freed gradients back to the kernel, which would cost page faults in every step.

    Glibc keeps twice the largest block that it has seen freed, up to 32 MB. So this frees one, without touching it.
    """
    torch.empty(31 << 20, dtype=torch.uint8, device="cpu")


class SharedMemoryDataPlane(DataPlane):
    """Streams CPU tensors through the window. Tensors on other devices, and `send`, go through `fallback`."""

    def __init__(self, window: Window, fallback: DataPlane) -> None:
        self._window, self._fallback = window, fallback
        scratch = torch.empty(window.box_bytes, dtype=torch.uint8, device="cpu")
        # Cached, so that equal layers, and the paths of a supernet, share their views of the scratch memory.
        self._pack = functools.lru_cache(16)(lambda shapes, dtype: packing.TensorPack(scratch.view(dtype), shapes))
        _keep_freed_gradients_mapped()

    def prepare_all_reduce(self, shapes: Sequence[torch.Size], dtype: torch.dtype, device: torch.device) -> AllReduceFn:
        if device.type != "cpu":
            return self._fallback.prepare_all_reduce(shapes, dtype, device)
        packs, large = self._pack_small(range(len(shapes)), shapes, dtype)

        def all_reduce(tensors: Sequence[Tensor], divisor: int) -> None:
            for pick, pack in packs:
                picked = pick(tensors)
                pack.copy_from(picked)
                self._window.all_reduce(packing.as_real(pack.flat), divisor)
                pack.copy_to(picked)
            for index in large:
                # Ranks may differ in strides, so the chunks must be those of the plain tensor.
                dense = packing.materialised(tensor := tensors[index]).to(dtype)
                self._window.all_reduce(packing.as_real(dense.view(-1)), divisor)
                if dense is not tensor:
                    tensor.copy_(dense)

        return all_reduce

    def prepare_owner_broadcast(
        self, shapes: Sequence[torch.Size], dtype: torch.dtype, device: torch.device, owners: Sequence[int]
    ) -> OwnerBroadcastFn:
        if device.type != "cpu":
            return self._fallback.prepare_owner_broadcast(shapes, dtype, device, owners)
        window, capacity = self._window, self._window.box_bytes // dtype.itemsize
        owned = ([index for index, owner in enumerate(owners) if owner == rank] for rank in range(window.world_size))
        # At each barrier, every rank sends one chunk, until it has none left.
        schedule = list(itertools.zip_longest(*(self._split_into_chunks(indices, shapes, dtype) for indices in owned)))

        def broadcast_from_owners(tensors: Sequence[Tensor]) -> None:
            for chunks in schedule:
                outboxes = window.outboxes(dtype, capacity)
                if (own := chunks[window.rank]) is not None:
                    own.write(tensors, outboxes[window.rank])
                window.barrier()
                for chunk, outbox in zip(chunks, outboxes, strict=True):
                    if chunk is not None and chunk is not own:
                        chunk.read(tensors, outbox)

        return broadcast_from_owners

    def _pack_small(
        self, indices: Iterable[int], shapes: Sequence[torch.Size], dtype: torch.dtype
    ) -> tuple[list[_SmallTensors], list[int]]:
        """Group the small tensors among `indices` into packs. Return the packs, and the large tensors' indices."""
        sizes = [(index, shapes[index].numel() * dtype.itemsize) for index in indices]
        small = ((index, size) for index, size in sizes if size < _PACKED_BELOW_BYTES)
        pickers = map(packing.sequence_getter, packing.chunk_by_size(small, self._window.box_bytes))
        packs = [_SmallTensors(pick, self._pack(tuple(pick(shapes)), dtype)) for pick in pickers]
        return packs, [index for index, size in sizes if size >= _PACKED_BELOW_BYTES]

    def _split_into_chunks(
        self, indices: list[int], shapes: Sequence[torch.Size], dtype: torch.dtype
    ) -> list[_SmallTensors | _TensorSlice]:
        """Split one rank's tensors into chunks that each fit its outbox."""
        packs, large = self._pack_small(indices, shapes, dtype)
        capacity, slices = self._window.box_bytes // dtype.itemsize, []
        for index in large:
            length = shapes[index].numel()
            for start in range(0, length, capacity):
                slices.append(_TensorSlice(index, start, min(capacity, length - start)))
        return [*packs, *slices]

    def add_in_order(self, sums: Iterable[OrderedSum], counts: Sequence[int], add: AddFn) -> None:
        remaining = iter(sums)
        for current in remaining:
            if current.total.is_cpu:
                self._window.add_in_order(current.terms, current.total, counts, add)
                current.when_done()
            else:
                self._fallback.add_in_order(itertools.chain([current], remaining), counts, add)

    def broadcast(self, tensors: Sequence[Tensor], source: int) -> None:
        window, is_source = self._window, self._window.rank == source
        for pack in packing.group_for_broadcast(tensors, window.box_bytes):
            if pack[0].device.type != "cpu":
                self._fallback.broadcast(pack, source)
                continue
            data = packing.pack_bytes(pack, filled=is_source)
            for chunk in data.split(window.box_bytes):
                outbox = window.outboxes(torch.uint8, chunk.numel())[source]
                if is_source:
                    outbox.copy_(chunk)
                window.barrier()
                if not is_source:
                    chunk.copy_(outbox)
            if not is_source:
                packing.unpack_bytes(pack, data)

    def send(self, tensors: Sequence[Tensor], source: int, target: int) -> None:
        self._fallback.send(tensors, source, target)

    def all_gather(self, tensor: Tensor) -> Tensor:
        if tensor.device.type != "cpu":
            return self._fallback.all_gather(tensor)
        window = self._window
        gathered = tensor.new_empty((window.world_size, *tensor.shape))
        if tensor.numel():
            targets = packing.as_bytes(gathered).view(window.world_size, -1).split(window.box_bytes, dim=1)
            for chunk, target in zip(packing.as_bytes(tensor).split(window.box_bytes), targets, strict=True):
                outboxes = window.outboxes(torch.uint8, chunk.numel())
                outboxes[window.rank].copy_(chunk)
                window.barrier()
                for rank, outbox in enumerate(outboxes):
                    target[rank] = outbox
        return gathered

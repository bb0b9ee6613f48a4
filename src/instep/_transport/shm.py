"""The transport for CPU tensors when all ranks share a host.

CPU ranks have no idle cycles to overlap with, so tensors are streamed at the end of backward
through a window that stays in cache. Each rank has two outboxes, and all ranks change over at each
barrier. What a rank writes before one barrier, the others read before the next.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from instep._transport import packing
from instep._transport.base import Averager, Bucket, Transport
from instep._transport.group import GroupTransport
from instep._transport.segment import Segment

_PACKED_BELOW_BYTES = 64 << 10


def outbox_bytes(size: int) -> int:
    """Small enough for a core's own cache, and for a window of about 16 MB up to 64 ranks."""
    return max(128 << 10, min(512 << 10, (1 << 23) >> (size - 1).bit_length()))


def payload_bytes(size: int) -> int:
    return (2 * size + 1) * outbox_bytes(size)


def keep_freed_gradients_mapped() -> None:
    """Spare each step the page faults of gradients that glibc has just given back to the kernel.

    It keeps twice the largest block that it has seen freed, up to 32 MB. This one is never touched.
    """
    torch.empty(31 << 20, dtype=torch.uint8, device="cpu")


class _Window:
    """The segment seen as one dtype: `outboxes[turn][rank]`, and one box for results."""

    def __init__(self, segment: Segment, size: int, dtype: torch.dtype) -> None:
        boxes = torch.frombuffer(segment.payload, dtype=torch.uint8).view(dtype).view(2 * size + 1, -1)
        self.length = boxes.size(1)
        self.outboxes = [list(boxes[:size]), list(boxes[size:-1])]
        self.result = boxes[-1]


class SharedMemoryTransport(Transport):
    """Tensors on other devices go through `group`."""

    def __init__(self, segment: Segment, group: GroupTransport) -> None:
        super().__init__(group.rank, group.names)
        self._segment = segment
        self._group = group
        self._waiter = group.waiter
        self._turn = 0
        self._box_bytes = outbox_bytes(self.size)
        self._window = functools.cache(functools.partial(_Window, segment, self.size))
        self._scratch = torch.empty(self._box_bytes, dtype=torch.uint8, device="cpu")
        keep_freed_gradients_mapped()

    def _barrier(self) -> int:
        """Wait for all ranks, and return which outboxes they have just written."""
        self._waiter.check()
        self._segment.arrive()
        self._waiter.wait(self._segment.all_arrived)
        self._turn ^= 1
        return self._turn ^ 1

    def _combine(self, bits: int, size: int) -> int:
        data, box, memory = bits.to_bytes(size, "little"), self._box_bytes, self._segment.payload
        for offset in range(0, size, box):
            part = data[offset : offset + box]
            first = self._turn * self.size * box
            own = first + self.rank * box
            memory[own : own + len(part)] = part
            self._barrier()
            for start in range(first, first + self.size * box, box):
                bits |= int.from_bytes(memory[start : start + len(part)], "little") << 8 * offset
        return bits

    def averager(self, shapes: Sequence[torch.Size], dtype: torch.dtype, device: torch.device) -> Averager:
        if device.type != "cpu":
            return self._group.averager(shapes, dtype, device)
        sizes = [shape.numel() * dtype.itemsize for shape in shapes]
        large = [index for index, size in enumerate(sizes) if size >= _PACKED_BELOW_BYTES]
        small = ((index, size) for index, size in enumerate(sizes) if size < _PACKED_BELOW_BYTES)
        packs = [self._pack(run, shapes, dtype) for run in packing.runs(small, self._box_bytes)]

        def average(tensors: Sequence[Tensor]) -> None:
            for pack in packs:
                pack(tensors)
            for index in large:
                self._stream(tensors[index])

        return average

    def _pack(self, run: list[int], shapes: Sequence[torch.Size], dtype: torch.dtype) -> Averager:
        """Averages small tensors together, in private scratch memory."""
        pack, pick = packing.Pack(self._scratch.view(dtype), [shapes[index] for index in run]), packing.picker(run)
        real = packing.as_real(pack.flat)

        def average(tensors: Sequence[Tensor]) -> None:
            picked = pick(tensors)
            pack.load(picked)
            self._average_chunk(real, self._window(real.dtype))
            pack.store(picked)

        return average

    def _stream(self, tensor: Tensor) -> None:
        if packing.is_plain(tensor):
            flat = packing.as_real(tensor.view(-1))
            window = self._window(flat.dtype)
            for chunk in flat.split(window.length) if flat.numel() > window.length else (flat,):
                self._average_chunk(chunk, window)
            return
        # Ranks may differ in strides, so the chunks must be those of the plain tensor.
        dense = packing.plain(tensor)
        self._stream(dense)
        tensor.copy_(dense)

    def _average_chunk(self, chunk: Tensor, window: _Window) -> None:
        length, outboxes = chunk.numel(), window.outboxes[self._turn]
        if length < window.length:
            outboxes = [outbox[:length] for outbox in outboxes]
        narrow = chunk.itemsize < 4
        if narrow:
            outboxes[self.rank].copy_(chunk)
        else:
            torch.mul(chunk, 1 / self.size, out=outboxes[self.rank])
        self._barrier()
        if self.size == 2 and not narrow:
            torch.add(*outboxes, out=chunk)
            return
        # Each rank sums one slice, in rank order.
        own = slice(length * self.rank // self.size, length * (self.rank + 1) // self.size)
        first, second, *others = (outbox[own] for outbox in outboxes)
        if narrow:
            total = first.float().mul_(1 / self.size)
            for part in (second, *others):
                total.add_(part.float(), alpha=1 / self.size)
            window.result[own] = total
        else:
            total = torch.add(first, second, out=window.result[own])
            for part in others:
                total += part
        self._barrier()
        chunk.copy_(window.result[:length])

    def broadcast(self, tensors: Sequence[Tensor], source: int) -> None:
        window = self._window(torch.uint8)
        for pack in packing.broadcast_packs(tensors, window.length):
            if pack[0].device.type != "cpu":
                self._group.broadcast(pack, source)
                continue
            data = packing.pack_bytes(pack, filled=self.rank == source)
            for chunk in data.split(window.length):
                outbox = window.outboxes[self._turn][source][: len(chunk)]
                if self.rank == source:
                    outbox.copy_(chunk)
                self._barrier()
                if self.rank != source:
                    chunk.copy_(outbox)
            if self.rank != source:
                packing.unpack_bytes(pack, data)

    def all_gather(self, tensor: Tensor) -> Tensor:
        if tensor.device.type != "cpu":
            return self._group.all_gather(tensor)
        gathered = tensor.new_empty((self.size, *tensor.shape))
        if tensor.numel():
            window = self._window(torch.uint8)
            rows = packing.as_bytes(gathered).view(self.size, -1).split(window.length, dim=1)
            for chunk, target in zip(packing.as_bytes(tensor).split(window.length), rows, strict=True):
                window.outboxes[self._turn][self.rank][: len(chunk)] = chunk
                for rank, outbox in enumerate(window.outboxes[self._barrier()]):
                    target[rank] = outbox[: len(chunk)]
        return gathered

    def overlaps(self, device: torch.device) -> bool:
        return device.type != "cpu"

    def bucket(self, shapes: Sequence[torch.Size], dtype: torch.dtype, device: torch.device) -> Bucket:
        return self._group.bucket(shapes, dtype, device)

    def wait_for(self, future: torch.futures.Future[Any]) -> Any:
        return self._group.wait_for(future)

    def set_timeout(self, seconds: float) -> None:
        self._group.set_timeout(seconds)

    def abandon(self, cause: BaseException) -> None:
        self._group.abandon(cause)

    def close(self) -> None:
        self._group.close()

    def disown(self) -> None:
        self._group.disown()

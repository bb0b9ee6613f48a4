"""The boxes of shared memory through which tensors are streamed, and the sums that are made in them.

Each rank has two outboxes, and all ranks change over at each barrier. What a rank writes before one
barrier, the others read before the next. Every element is summed by one rank alone, so all get the
same bits.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from instep._transport.data import Add
from instep._transport.peers.waiting import Waiter
from instep._transport.shm.segment import Segment


def box_bytes(size: int) -> int:
    """Small enough for a core's own cache, and for a window of about 16 MB up to 64 ranks."""
    return max(128 << 10, min(512 << 10, (1 << 23) >> (size - 1).bit_length()))


def payload_bytes(size: int) -> int:
    """Two outboxes for each rank, and one box for results."""
    return (2 * size + 1) * box_bytes(size)


def _boxes(segment: Segment, size: int, dtype: torch.dtype, length: int) -> tuple[Tensor, ...]:
    return torch.frombuffer(segment.payload, dtype=dtype).view(2 * size + 1, -1)[:, :length].unbind()


class Window:
    def __init__(self, segment: Segment, waiter: Waiter, rank: int, size: int) -> None:
        self.box_bytes = box_bytes(size)
        self._segment, self._waiter = segment, waiter
        self.rank, self.size = rank, size
        self._first = 0  # of this turn's outboxes
        self._boxes = functools.lru_cache(max(4, 256 // size))(functools.partial(_boxes, segment, size))
        # Torch would turn a Python number into such a tensor at each call.
        self._shares = {
            (dtype, divisor): torch.tensor(1 / divisor, dtype=dtype, device="cpu")
            for dtype in (torch.float32, torch.float64)
            for divisor in (1, size)
        }

    def outboxes(self, dtype: torch.dtype, length: int) -> tuple[Tensor, ...]:
        """Give the start of each rank's outbox, for the next barrier."""
        return self._boxes(dtype, length)[self._first : self._first + self.size]

    def barrier(self, meanwhile: Callable[[], None] | None = None) -> None:
        self._waiter.check()
        self._segment.arrive()
        self._waiter.wait(self._segment.all_arrived, meanwhile)
        self._first = self.size - self._first

    def combine(self, bits: int, size: int, meanwhile: Callable[[], None] | None) -> int:
        """Give the bitwise OR of all ranks' numbers, which take `size` bytes."""
        data, box, memory = bits.to_bytes(size, "little"), self.box_bytes, self._segment.payload
        for offset in range(0, size, box):
            part = data[offset : offset + box]
            starts = range(self._first * box, (self._first + self.size) * box, box)
            memory[starts[self.rank] : starts[self.rank] + len(part)] = part
            self.barrier(meanwhile)
            for start in starts:
                bits |= int.from_bytes(memory[start : start + len(part)], "little") << 8 * offset
        return bits

    def average(self, flat: Tensor, divisor: int) -> None:
        """Replace a real, contiguous vector by its sum over the ranks, divided by 1 or by their number."""
        in_halves = self.size == 2 and (flat.dtype, divisor) in self._shares
        together = 2 if in_halves else 1
        count = together * max(1, -(-flat.nbytes // (together * self.box_bytes)))
        parts = flat.tensor_split(count) if count > 1 else (flat,)
        if in_halves:
            for own, other in zip(parts[self.rank :: 2], parts[1 - self.rank :: 2], strict=True):
                self._average_halves(own, other, divisor)
        else:
            for part in parts:
                self._average_slices(part, divisor)

    def add_in_order(self, terms: Sequence[Tensor], total: Tensor, counts: Sequence[int], add: Add) -> None:
        """Each rank adds one slice of all terms. A rank's terms lie side by side in its outbox."""
        most = self.box_bytes // total.itemsize // max(counts)
        for start in range(0, len(total), most):
            length = len(target := total[start : start + most])
            outboxes, result = self.outboxes(total.dtype, length * max(counts)), self._boxes(total.dtype, length)[-1]
            for place, term in enumerate(terms):
                outboxes[self.rank][place * length : (place + 1) * length] = term[start : start + most]
            self.barrier()
            first, end = length * self.rank // self.size, length * (self.rank + 1) // self.size
            places = ((box, n * length) for box, count in zip(outboxes, counts, strict=True) for n in range(count))
            result[first:end] = add([box[offset + first : offset + end] for box, offset in places])
            self.barrier()
            target.copy_(result)

    def _average_halves(self, own: Tensor, other: Tensor, divisor: int) -> None:
        """Two ranks: each adds its own half into the other's outbox, and so touches the least memory."""
        outgoing = self.outboxes(own.dtype, other.numel())[self.rank]
        incoming = self.outboxes(own.dtype, own.numel())[1 - self.rank]
        torch.mul(other, self._shares[own.dtype, divisor], out=outgoing)
        self.barrier()
        own.copy_(incoming.add_(own, alpha=1 / divisor))
        self.barrier()
        other.copy_(outgoing)

    def _average_slices(self, chunk: Tensor, divisor: int) -> None:
        """Average by slices. Each rank sums one slice, in rank order. Half precision is summed in float32."""
        length, share = chunk.numel(), self._shares.get((chunk.dtype, divisor))
        outboxes, result = self.outboxes(chunk.dtype, length), self._boxes(chunk.dtype, length)[-1]
        own = slice(length * self.rank // self.size, length * (self.rank + 1) // self.size)
        first, second, *others = (outbox[own] for outbox in outboxes)
        if share is None:
            outboxes[self.rank].copy_(chunk)
            self.barrier()
            total = first.float().mul_(self._shares[torch.float32, divisor])
            for part in (second, *others):
                total.add_(part.float(), alpha=1 / divisor)
            result[own] = total
        else:
            torch.mul(chunk, share, out=outboxes[self.rank])
            self.barrier()
            total = torch.add(first, second, out=result[own])
            for part in others:
                total += part
        self.barrier()
        chunk.copy_(result)

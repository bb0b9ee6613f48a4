"""The window: the small buffers ("boxes") in shared memory through which tensors are streamed and summed.

Each rank has two outboxes, and all ranks switch to the other one at each barrier. What a rank writes before one
barrier, the others read before the next. One more box holds results. Every element is summed by one rank alone, so
all ranks get the same bits.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from instep._transport.data import AddFn
from instep._transport.peers.waiting import Waiter
from instep._transport.shm.segment import Segment


def box_bytes(world_size: int) -> int:
    """Return the size of a box. It fits a core's own cache, and keeps the window at about 16 MB up to 64 ranks."""
    return max(128 << 10, min(512 << 10, (1 << 23) >> (world_size - 1).bit_length()))


def window_bytes(world_size: int) -> int:
    """Return the size of the window: two outboxes for each rank, and one box for results."""
    return (2 * world_size + 1) * box_bytes(world_size)


def _boxes(segment: Segment, world_size: int, dtype: torch.dtype, length: int) -> tuple[Tensor, ...]:
    """Return a view of the first `length` elements of each box. The box for results is the last."""
    return torch.frombuffer(segment.payload, dtype=dtype).view(2 * world_size + 1, -1)[:, :length].unbind()


class Window:
    """A rank's view of the boxes, and the collectives that run in them."""

    def __init__(self, segment: Segment, waiter: Waiter, rank: int, world_size: int) -> None:
        self.box_bytes = box_bytes(world_size)
        self._segment, self._waiter = segment, waiter
        self.rank, self.world_size = rank, world_size
        self._first_outbox = 0  # the index of rank 0's current outbox
        self._boxes = functools.lru_cache(max(4, 256 // world_size))(functools.partial(_boxes, segment, world_size))
        # Torch would turn a Python number into such a tensor at each call.
        self._scales = {
            (dtype, divisor): torch.tensor(1 / divisor, dtype=dtype, device="cpu")
            for dtype in (torch.float32, torch.float64)
            for divisor in (1, world_size)
        }

    def outboxes(self, dtype: torch.dtype, length: int) -> tuple[Tensor, ...]:
        """Return the first `length` elements of each rank's current outbox, which is read after the next barrier."""
        return self._boxes(dtype, length)[self._first_outbox : self._first_outbox + self.world_size]

    def barrier(self, while_waiting: Callable[[], None] | None = None) -> None:
        """Wait for all ranks, and switch to the other outboxes."""
        self._waiter.raise_if_failed()
        self._segment.arrive()
        self._waiter.wait(self._segment.all_arrived, while_waiting)
        self._first_outbox = self.world_size - self._first_outbox

    def all_reduce_or(self, bits: int, nbytes: int, while_waiting: Callable[[], None] | None) -> int:
        """Return the bitwise OR of all ranks' bits, which take `nbytes` bytes."""
        data, box, memory = bits.to_bytes(nbytes, "little"), self.box_bytes, self._segment.payload
        for offset in range(0, nbytes, box):
            chunk = data[offset : offset + box]
            starts = range(self._first_outbox * box, (self._first_outbox + self.world_size) * box, box)
            memory[starts[self.rank] : starts[self.rank] + len(chunk)] = chunk
            self.barrier(while_waiting)
            for start in starts:
                bits |= int.from_bytes(memory[start : start + len(chunk)], "little") << 8 * offset
        return bits

    def all_reduce(self, flat: Tensor, divisor: int) -> None:
        """Replace a real, contiguous vector by its sum over the ranks, divided by 1 or by their number."""
        in_pairs = self.world_size == 2 and (flat.dtype, divisor) in self._scales
        at_once = 2 if in_pairs else 1  # chunks, each of which fits a box
        count = at_once * max(1, -(-flat.nbytes // (at_once * self.box_bytes)))
        chunks = flat.tensor_split(count) if count > 1 else (flat,)
        if in_pairs:
            for own, other in zip(chunks[self.rank :: 2], chunks[1 - self.rank :: 2], strict=True):
                self._all_reduce_pair(own, other, divisor)
        else:
            for chunk in chunks:
                self._all_reduce_in_slices(chunk, divisor)

    def _all_reduce_pair(self, own: Tensor, other: Tensor, divisor: int) -> None:
        """All-reduce two chunks between two ranks.

        Each rank adds its `own` chunk into the other rank's outbox, and so touches the least memory.
        """
        outgoing = self.outboxes(own.dtype, other.numel())[self.rank]
        incoming = self.outboxes(own.dtype, own.numel())[1 - self.rank]
        torch.mul(other, self._scales[own.dtype, divisor], out=outgoing)
        self.barrier()
        own.copy_(incoming.add_(own, alpha=1 / divisor))
        self.barrier()
        other.copy_(outgoing)

    def _all_reduce_in_slices(self, chunk: Tensor, divisor: int) -> None:
        """All-reduce one chunk. Each rank sums one slice of it, in rank order. Half precision is summed in float32."""
        length, scale = chunk.numel(), self._scales.get((chunk.dtype, divisor))
        outboxes, result = self.outboxes(chunk.dtype, length), self._boxes(chunk.dtype, length)[-1]
        own = slice(length * self.rank // self.world_size, length * (self.rank + 1) // self.world_size)
        first, second, *others = (outbox[own] for outbox in outboxes)
        if scale is None:
            outboxes[self.rank].copy_(chunk)
            self.barrier()
            total = first.float().mul_(self._scales[torch.float32, divisor])
            for term in (second, *others):
                total.add_(term.float(), alpha=1 / divisor)
            result[own] = total
        else:
            torch.mul(chunk, scale, out=outboxes[self.rank])
            self.barrier()
            total = torch.add(first, second, out=result[own])
            for term in others:
                total += term
        self.barrier()
        chunk.copy_(result)

    def add_in_order(self, terms: Sequence[Tensor], total: Tensor, counts: Sequence[int], add: AddFn) -> None:
        """Sum all ranks' terms into `total` with `add`. Each rank adds up one slice of every term."""
        chunk_length = self.box_bytes // total.itemsize // max(counts)
        for start in range(0, len(total), chunk_length):
            target = total[start : start + chunk_length]
            length = len(target)
            outboxes = self.outboxes(total.dtype, length * max(counts))
            result = self._boxes(total.dtype, length)[-1]
            for index, term in enumerate(terms):  # side by side in the outbox
                outboxes[self.rank][index * length : (index + 1) * length] = term[start : start + chunk_length]
            self.barrier()
            first, end = length * self.rank // self.world_size, length * (self.rank + 1) // self.world_size
            sources = ((box, n * length) for box, count in zip(outboxes, counts, strict=True) for n in range(count))
            result[first:end] = add([box[offset + first : offset + end] for box, offset in sources])
            self.barrier()
            target.copy_(result)

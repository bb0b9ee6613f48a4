"""Adds up vectors in an order that the caller gives. No library's all-reduce promises one."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from instep._tensors import packing
from instep._transport.c10d.link import Link
from instep._transport.data import Add, Vector

HAVE_ALL_TO_ALL = {"gloo", "nccl", "ucc", "xccl"}  # a registered backend may have only what DDP needs
_CPU_CHUNK_BYTES, _CHUNK_BYTES, _SMALL_BYTES = 4 << 20, 32 << 20, 1 << 10
Steps = Iterator[bool]  # of one chunk, which yields after each of its two launches


class InOrder:
    """Each rank gets one slice of all terms, adds them, and sends the sum to all. That is what a ring sends."""

    def __init__(
        self, link: Link, rank: int, counts: Sequence[int], add: Add, all_gather: Callable[[Tensor], Tensor]
    ) -> None:
        self._link, self._rank, self._counts, self._add, self._all_gather = link, rank, counts, add, all_gather

    def run(self, vectors: Iterable[Vector]) -> None:
        """Each chunk is a step behind the one before it. All ranks take the same steps, and so launch in one order."""
        under_way: list[Steps] = []
        for chunk in itertools.chain(self._chunks(vectors), [iter(())] * 2):
            under_way = [steps for steps in (*under_way, chunk) if next(steps, False)]

    def _chunks(self, vectors: Iterable[Vector]) -> Iterator[Steps]:
        for rows, total, store in vectors:
            has_slices = total.nbytes > _SMALL_BYTES and self._link.library_name(total.device.type) in HAVE_ALL_TO_ALL
            at_once = max(self._counts) * (1 if has_slices else len(self._counts))
            length = max(1, (_CPU_CHUNK_BYTES if total.is_cpu else _CHUNK_BYTES) // total.itemsize // at_once)
            starts = range(0, len(total), length)
            for start in starts:
                own, target = [row[start : start + length] for row in rows], total[start : start + length]
                then = store if start == starts[-1] else lambda: None
                yield (self._by_slices if has_slices else self._whole)(own, target, then)

    def _by_slices(self, rows: list[Tensor], target: Tensor, then: Callable[[], None]) -> Steps:
        size = len(self._counts)
        edges = [len(target) * rank // size for rank in range(size + 1)]
        widths = [end - start for start, end in itertools.pairwise(edges)]
        pieces = [row[start:end] for start, end in itertools.pairwise(edges) for row in rows]
        sent = rows[0] if len(rows) == 1 else torch.cat(pieces or [target[:0]])
        width, received = widths[self._rank], target.new_empty(sum(self._counts), widths[self._rank])
        trade = functools.partial(self._trade, target.itemsize)
        wait = trade(received, [count * width for count in self._counts], sent, [len(rows) * each for each in widths])
        yield True
        wait()
        copies = received[:size] if len(received) >= size else target.new_empty(size, width)
        copies[1:] = copies[0].copy_(self._add(received.unbind()))
        wait = trade(target, widths, copies, [width] * size)
        yield True
        wait()
        then()

    def _trade(
        self, itemsize: int, into: Tensor, coming: list[int], sent: Tensor, going: list[int]
    ) -> Callable[[], None]:
        flats, sizes = map(packing.as_bytes, (into, sent)), ([itemsize * n for n in each] for each in (coming, going))
        return self._link.carrier(into.device).launch("alltoall_base", dist.AllToAllOptions(), *flats, *sizes)

    def _whole(self, rows: list[Tensor], target: Tensor, then: Callable[[], None]) -> Steps:
        """Every rank gets all terms."""
        gathered = self._all_gather(torch.stack(rows + [target] * (max(self._counts) - len(rows))))
        target.copy_(self._add([row for own, count in zip(gathered, self._counts, strict=True) for row in own[:count]]))
        then()
        yield from ()

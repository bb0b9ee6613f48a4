"""Sums vectors over the ranks in an order that the caller decides. No backend's all-reduce promises an order."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from instep._tensors import packing
from instep._transport.c10d.link import Link
from instep._transport.data import AddFn, OrderedSum

HAVE_ALL_TO_ALL = {"gloo", "nccl", "ucc", "xccl"}  # a registered backend may have only what DDP needs
_CPU_CHUNK_BYTES, _CHUNK_BYTES, _SMALL_BYTES = 4 << 20, 32 << 20, 1 << 10
Stages = Iterator[bool]  # sums one chunk, and yields True after each collective that it launches


class OrderedReducer:
    """Computes sums in chunks. `counts` has each rank's number of terms.

    Each rank gets one slice of all terms, adds them, and sends the sum to all. With one term a rank, that is as much
    traffic as a ring all-reduce.
    """

    def __init__(
        self, link: Link, rank: int, counts: Sequence[int], add: AddFn, all_gather: Callable[[Tensor], Tensor]
    ) -> None:
        self._link, self._rank, self._counts, self._add, self._all_gather = link, rank, counts, add, all_gather

    def run(self, sums: Iterable[OrderedSum]) -> None:
        """Compute the sums in a pipeline, in which each chunk is one stage behind the one before it.

        All ranks go through the same stages, and so launch their collectives in one order.
        """
        in_flight: list[Stages] = []
        drain: list[Stages] = [iter(())] * 2  # empty chunks, for the last two stages of the last real one
        for chunk in itertools.chain(self._chunks(sums), drain):
            in_flight = [stages for stages in (*in_flight, chunk) if next(stages, False)]

    def _chunks(self, sums: Iterable[OrderedSum]) -> Iterator[Stages]:
        for terms, total, when_done in sums:
            in_slices = total.nbytes > _SMALL_BYTES and self._link.backend_name(total.device.type) in HAVE_ALL_TO_ALL
            sum_chunk = self._sum_in_slices if in_slices else self._sum_gathered
            terms_in_memory = max(self._counts) * (1 if in_slices else len(self._counts))
            length = max(1, (_CPU_CHUNK_BYTES if total.is_cpu else _CHUNK_BYTES) // total.itemsize // terms_in_memory)
            starts = range(0, len(total), length)
            for start in starts:
                chunk, is_last = slice(start, start + length), start == starts[-1]
                yield sum_chunk([term[chunk] for term in terms], total[chunk], when_done if is_last else lambda: None)

    def _sum_in_slices(self, terms: list[Tensor], total: Tensor, when_done: Callable[[], None]) -> Stages:
        """Sum one chunk with two all-to-alls: one for the slices of the terms, and one for the slices of the sum."""
        world_size = len(self._counts)
        bounds = list(itertools.pairwise(len(total) * rank // world_size for rank in range(world_size + 1)))
        widths = [end - start for start, end in bounds]
        own_width = widths[self._rank]

        slices = [term[start:end] for start, end in bounds for term in terms]
        sent = terms[0] if len(terms) == 1 else torch.cat(slices or [total[:0]])
        received = total.new_empty(sum(self._counts), own_width)
        received_lengths = [count * own_width for count in self._counts]
        wait = self._start_all_to_all(received, received_lengths, sent, [len(terms) * width for width in widths])
        yield True
        wait()

        copies = received[:world_size] if len(received) >= world_size else total.new_empty(world_size, own_width)
        copies[1:] = copies[0].copy_(self._add(received.unbind()))
        wait = self._start_all_to_all(total, widths, copies, [own_width] * world_size)
        yield True
        wait()
        when_done()

    def _start_all_to_all(
        self, received: Tensor, received_lengths: list[int], sent: Tensor, sent_lengths: list[int]
    ) -> Callable[[], None]:
        """Start an all-to-all of the tensors' bytes, and return the call that waits for it."""
        flats = packing.as_bytes(received), packing.as_bytes(sent)
        splits = ([received.itemsize * length for length in lengths] for lengths in (received_lengths, sent_lengths))
        return self._link.group_for(received.device).launch("alltoall_base", dist.AllToAllOptions(), *flats, *splits)

    def _sum_gathered(self, terms: list[Tensor], total: Tensor, when_done: Callable[[], None]) -> Stages:
        """Sum one chunk in a single stage, in which every rank gathers all terms."""
        padding = [total] * (max(self._counts) - len(terms))
        gathered = self._all_gather(torch.stack(terms + padding))
        all_terms = [term for of_rank, count in zip(gathered, self._counts, strict=True) for term in of_rank[:count]]
        total.copy_(self._add(all_terms))
        when_done()
        yield from ()

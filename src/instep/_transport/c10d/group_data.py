"""Moves tensors with the collectives of `torch.distributed`."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from instep._tensors import packing
from instep._torch.distributed import allgather_options
from instep._transport.c10d.bucket import mean_in_background
from instep._transport.c10d.in_order import InOrder
from instep._transport.c10d.link import Link
from instep._transport.control import Control
from instep._transport.data import Add, Averager, Data, Publisher, Vector

_PACK_BYTES = 32 << 20
_CPU_PACK_BYTES = 4 << 20
_LEAST_PACK_BYTES = 256 << 10
_PACKS_IN_FLIGHT = 8
_TREE_ROW_BYTES = 1 << 10  # rows up to this size travel as control traffic


def _runs(indices: Iterable[int], sizes: Sequence[int], limit: int) -> list[list[int]]:
    """Group the tensors that travel together. A large one goes alone, and in place."""
    solid = [(index, sizes[index]) for index in indices if sizes[index]]
    large = [[index] for index, size in solid if size >= limit // 4]
    return large + list(packing.runs(((index, size) for index, size in solid if size < limit // 4), limit))


def _finish_in_turn(starts: Iterable[Callable[[], None]], most_in_flight: int) -> None:
    """Taking an item starts a collective, and the item finishes it."""
    in_flight: deque[Callable[[], None]] = deque()
    for finish in starts:
        in_flight.append(finish)
        if len(in_flight) == most_in_flight:
            in_flight.popleft()()
    for finish in in_flight:
        finish()


class GroupData(Data):
    def __init__(self, link: Link, control: Control) -> None:
        self._link, self._control = link, control

    def averager(self, shapes: Sequence[torch.Size], dtype: torch.dtype, device: torch.device) -> Averager:
        sizes = [shape.numel() * dtype.itemsize for shape in shapes]
        # On an accelerator this takes no more memory than the largest gradient, and the host need not run ahead.
        limit = _CPU_PACK_BYTES if device.type == "cpu" else min(_PACK_BYTES, max([_LEAST_PACK_BYTES, *sizes]))
        runs, in_flight = _runs(range(len(sizes)), sizes, limit), _PACKS_IN_FLIGHT if device.type == "cpu" else 1

        def start_large(tensor: Tensor, divisor: int) -> Callable[[], None]:
            dense = packing.plain(tensor).to(dtype)
            wait = self._link.start_divided_sum(packing.as_real(dense.view(-1)), divisor)

            def finish() -> None:
                wait()
                if dense is not tensor:
                    tensor.copy_(dense)

            return finish

        def start_pack(tensors: list[Tensor], divisor: int) -> Callable[[], None]:
            mean = mean_in_background(self._link, [tensor.shape for tensor in tensors], dtype, device)
            finish = mean.start(tensors, divisor)
            return lambda: finish(tensors)

        def start(tensors: Sequence[Tensor], run: list[int], divisor: int) -> Callable[[], None]:
            members = [tensors[index] for index in run]
            return start_large(members[0], divisor) if len(run) == 1 else start_pack(members, divisor)

        return lambda tensors, divisor: _finish_in_turn((start(tensors, run, divisor) for run in runs), in_flight)

    def publisher(
        self, shapes: Sequence[torch.Size], dtype: torch.dtype, device: torch.device, owners: Sequence[int]
    ) -> Publisher:
        owned: dict[int, list[int]] = {}
        for index, owner in enumerate(owners):
            owned.setdefault(owner, []).append(index)
        sizes = [shape.numel() * dtype.itemsize for shape in shapes]
        limit = _CPU_PACK_BYTES if device.type == "cpu" else _PACK_BYTES
        # The owners take turns, so that all links are busy.
        turns = itertools.zip_longest(*(_runs(indices, sizes, limit) for indices in owned.values()))
        runs = [run for turn in turns for run in turn if run is not None]

        def start(tensors: Sequence[Tensor], run: list[int]) -> Callable[[], None]:
            members, source = [tensors[index] for index in run], owners[run[0]]
            if len(run) == 1:
                return self._start_broadcast(packing.as_bytes(members[0]), source)
            pack = packing.Pack.new([member.shape for member in members], dtype, device)
            if self._control.rank == source:
                pack.load(members)
            wait = self._start_broadcast(packing.as_bytes(pack.flat), source)

            def finish() -> None:
                wait()
                if self._control.rank != source:
                    pack.store(members)

            return finish

        return lambda tensors: _finish_in_turn((start(tensors, run) for run in runs), _PACKS_IN_FLIGHT)

    def add_in_order(self, vectors: Iterable[Vector], counts: Sequence[int], add: Add) -> None:
        InOrder(self._link, self._control.rank, counts, add, self.all_gather).run(vectors)

    def _start_broadcast(self, data: Tensor, source: int) -> Callable[[], None]:
        options = dist.BroadcastOptions()
        options.rootRank = source
        return self._link.carrier(data.device).launch("broadcast", options, [data])

    def broadcast(self, tensors: Sequence[Tensor], source: int) -> None:
        def carry(data: Tensor) -> None:
            if data.is_cpu and source == 0:
                self._link.gloo.pass_down(data)
            else:
                self._start_broadcast(data, source)()

        self._in_packs(tensors, source, carry)

    def send(self, tensors: Sequence[Tensor], source: int, target: int) -> None:
        self._in_packs(tensors, source, lambda data: self._link.gloo.send(data, source, target))

    def _in_packs(self, tensors: Sequence[Tensor], source: int, carry: Callable[[Tensor], None]) -> None:
        for pack in packing.broadcast_packs(tensors, _PACK_BYTES):
            data = packing.pack_bytes(pack, filled=self._control.rank == source)
            carry(data)
            if self._control.rank != source:
                packing.unpack_bytes(pack, data)

    def all_gather(self, tensor: Tensor) -> Tensor:
        if tensor.is_cpu and 0 < tensor.nbytes <= _TREE_ROW_BYTES:
            return packing.stacked(self._control.gather_bytes(packing.to_bytes(tensor)), like=tensor)
        gathered = tensor.new_empty((self._control.size, *tensor.shape))
        if tensor.numel():
            flats = packing.as_bytes(gathered), packing.as_bytes(tensor)
            self._link.carrier(tensor.device).launch("_allgather_base", allgather_options(), *flats)()
        return gathered

"""The data plane that moves tensors with the collectives of `torch.distributed`."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from instep._tensors import packing
from instep._torch.distributed import allgather_options
from instep._transport.c10d.async_all_reduce import make_async_all_reduce
from instep._transport.c10d.link import Link
from instep._transport.c10d.ordered_sum import OrderedReducer
from instep._transport.control import ControlPlane
from instep._transport.data import AddFn, AllReduceFn, DataPlane, OrderedSum, OwnerBroadcastFn

_PACK_BYTES = 32 << 20
_CPU_PACK_BYTES = 4 << 20
_MIN_PACK_BYTES = 256 << 10
_PACKS_IN_FLIGHT = 8
_CONTROL_GATHER_BYTES = 1 << 10  # a CPU tensor up to this size is gathered by the control plane


def _group_into_packs(indices: Iterable[int], sizes: Sequence[int], limit: int) -> list[list[int]]:
    """Group tensors' indices into packs of up to `limit` bytes. A large tensor goes alone, and needs no copy."""
    non_empty = [(index, sizes[index]) for index in indices if sizes[index]]
    large = [[index] for index, size in non_empty if size >= limit // 4]
    return large + list(packing.chunk_by_size(((index, size) for index, size in non_empty if size < limit // 4), limit))


def _run_pipelined(starts: Iterable[Callable[[], None]], max_in_flight: int) -> None:
    """Run collectives, a few at a time. Iterating over `starts` starts each, and yields the call that finishes it."""
    in_flight: deque[Callable[[], None]] = deque()
    for finish in starts:
        in_flight.append(finish)
        if len(in_flight) == max_in_flight:
            in_flight.popleft()()
    for finish in in_flight:
        finish()


class C10dDataPlane(DataPlane):
    """Sends small tensors in packs and large ones in place, with several collectives in flight."""

    def __init__(self, link: Link, control: ControlPlane, spans_hosts: bool = False) -> None:
        self._link, self._control, self.spans_hosts = link, control, spans_hosts

    def prepare_all_reduce(self, shapes: Sequence[torch.Size], dtype: torch.dtype, device: torch.device) -> AllReduceFn:
        sizes = [shape.numel() * dtype.itemsize for shape in shapes]
        # On an accelerator this takes no more memory than the largest gradient, and the host need not run ahead.
        limit = _CPU_PACK_BYTES if device.type == "cpu" else min(_PACK_BYTES, max([_MIN_PACK_BYTES, *sizes]))
        packs = _group_into_packs(range(len(sizes)), sizes, limit)
        in_flight = _PACKS_IN_FLIGHT if device.type == "cpu" else 1

        def start_large(tensor: Tensor, divisor: int) -> Callable[[], None]:
            dense = packing.materialised(tensor).to(dtype)
            wait = self._link.start_divided_sum(packing.as_real(dense.view(-1)), divisor)

            def finish() -> None:
                wait()
                if dense is not tensor:
                    tensor.copy_(dense)

            return finish

        def start_pack(tensors: list[Tensor], divisor: int) -> Callable[[], None]:
            pack = make_async_all_reduce(self._link, [tensor.shape for tensor in tensors], dtype, device)
            finish = pack.start(tensors, divisor)
            return lambda: finish(tensors)

        def start(tensors: Sequence[Tensor], indices: list[int], divisor: int) -> Callable[[], None]:
            picked = [tensors[index] for index in indices]
            return start_large(picked[0], divisor) if len(indices) == 1 else start_pack(picked, divisor)

        def all_reduce(tensors: Sequence[Tensor], divisor: int) -> None:
            _run_pipelined((start(tensors, indices, divisor) for indices in packs), in_flight)

        return all_reduce

    def prepare_owner_broadcast(
        self, shapes: Sequence[torch.Size], dtype: torch.dtype, device: torch.device, owners: Sequence[int]
    ) -> OwnerBroadcastFn:
        owned: dict[int, list[int]] = {}
        for index, owner in enumerate(owners):
            owned.setdefault(owner, []).append(index)
        sizes = [shape.numel() * dtype.itemsize for shape in shapes]
        limit = _CPU_PACK_BYTES if device.type == "cpu" else _PACK_BYTES
        # The owners take turns, so that all network links are busy.
        turns = itertools.zip_longest(*(_group_into_packs(indices, sizes, limit) for indices in owned.values()))
        packs = [indices for turn in turns for indices in turn if indices is not None]

        def start(tensors: Sequence[Tensor], indices: list[int]) -> Callable[[], None]:
            picked, source = [tensors[index] for index in indices], owners[indices[0]]
            if len(indices) == 1:
                return self._start_broadcast(packing.as_bytes(picked[0]), source)
            pack = packing.TensorPack.new([tensor.shape for tensor in picked], dtype, device)
            if self._control.rank == source:
                pack.copy_from(picked)
            wait = self._start_broadcast(packing.as_bytes(pack.flat), source)

            def finish() -> None:
                wait()
                if self._control.rank != source:
                    pack.copy_to(picked)

            return finish

        return lambda tensors: _run_pipelined((start(tensors, indices) for indices in packs), _PACKS_IN_FLIGHT)

    def add_in_order(self, sums: Iterable[OrderedSum], counts: Sequence[int], add: AddFn) -> None:
        OrderedReducer(self._link, self._control.rank, counts, add, self.all_gather).run(sums)

    def _start_broadcast(self, data: Tensor, source: int) -> Callable[[], None]:
        options = dist.BroadcastOptions()
        options.rootRank = source
        return self._link.group_for(data.device).launch("broadcast", options, [data])

    def broadcast(self, tensors: Sequence[Tensor], source: int) -> None:
        def transfer(data: Tensor) -> None:
            if data.is_cpu and source == 0:
                self._link.gloo.broadcast_from_rank_0(data)
            else:
                self._start_broadcast(data, source)()

        self._in_packs(tensors, source, transfer)

    def send(self, tensors: Sequence[Tensor], source: int, target: int) -> None:
        self._in_packs(tensors, source, lambda data: self._link.gloo.send(data, source, target))

    def _in_packs(self, tensors: Sequence[Tensor], source: int, transfer: Callable[[Tensor], None]) -> None:
        """Pack the tensors into bytes on the source rank, `transfer` each pack, and unpack it on the other ranks."""
        for pack in packing.group_for_broadcast(tensors, _PACK_BYTES):
            data = packing.pack_bytes(pack, filled=self._control.rank == source)
            transfer(data)
            if self._control.rank != source:
                packing.unpack_bytes(pack, data)

    def all_gather(self, tensor: Tensor) -> Tensor:
        if tensor.is_cpu and 0 < tensor.nbytes <= _CONTROL_GATHER_BYTES:
            return packing.stack_from_bytes(self._control.gather_bytes(packing.to_bytes(tensor)), like=tensor)
        gathered = tensor.new_empty((self._control.world_size, *tensor.shape))
        if tensor.numel():
            flats = packing.as_bytes(gathered), packing.as_bytes(tensor)
            self._link.group_for(tensor.device).launch("_allgather_base", allgather_options(), *flats)()
        return gathered

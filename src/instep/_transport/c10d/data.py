"""Moves tensors with the collectives of `torch.distributed`."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from instep._tensors import packing
from instep._torch.distributed import allgather_options
from instep._transport.c10d.bucket import PackedMean
from instep._transport.c10d.link import Link
from instep._transport.control import Control
from instep._transport.data import Averager, Data

_PACK_BYTES = 32 << 20
_CPU_PACK_BYTES = 4 << 20
_PACKS_IN_FLIGHT = 8
_TREE_ROW_BYTES = 1 << 10  # rows up to this size travel as control traffic


class GroupData(Data):
    def __init__(self, link: Link, control: Control) -> None:
        self._link, self._control = link, control

    def averager(self, shapes: Sequence[torch.Size], dtype: torch.dtype, device: torch.device) -> Averager:
        limit = _CPU_PACK_BYTES if device.type == "cpu" else _PACK_BYTES
        sizes = [shape.numel() * dtype.itemsize for shape in shapes]
        large = [index for index, size in enumerate(sizes) if size >= limit // 4]
        packs = list(packing.runs(((i, size) for i, size in enumerate(sizes) if size < limit // 4), limit))

        def start_large(tensor: Tensor) -> Callable[[], None]:
            dense = packing.plain(tensor)
            wait = self._link.start_sum(packing.as_real(dense.view(-1)).mul_(self._link.share))

            def finish() -> None:
                wait()
                if dense is not tensor:
                    tensor.copy_(dense)

            return finish

        def start_pack(tensors: list[Tensor]) -> Callable[[], None]:
            bucket = PackedMean(self._link, [tensor.shape for tensor in tensors], dtype, device)
            bucket.start(tensors)
            return lambda: bucket.finish(tensors)

        def average(tensors: Sequence[Tensor]) -> None:
            in_flight: deque[Callable[[], None]] = deque()
            for run in [*([index] for index in large), *packs]:
                if len(in_flight) == _PACKS_IN_FLIGHT:
                    in_flight.popleft()()
                members = [tensors[index] for index in run]
                in_flight.append(start_large(members[0]) if len(run) == 1 else start_pack(members))
            for finish in in_flight:
                finish()

        return average

    def broadcast(self, tensors: Sequence[Tensor], source: int) -> None:
        for pack in packing.broadcast_packs(tensors, _PACK_BYTES):
            data = packing.pack_bytes(pack, filled=self._control.rank == source)
            options = dist.BroadcastOptions()
            options.rootRank = source
            self._link.carrier(data.device).launch("broadcast", options, [data])()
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

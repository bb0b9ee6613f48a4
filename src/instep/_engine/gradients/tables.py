"""Reduces gradients that are mostly zero, such as an embedding's, without sending the zeros.

`_protocol/tables.py` defines tables and blocks, and has the rules. After the header exchange, the ranks OR their flags
of the blocks that are not zero, and reduce just those blocks. The others are zero everywhere, and so are their own sum.

Tables are found by a sample, now and then, of each large gradient *after* its reduction. That shows the rows that all
ranks together have read. A rank names its tables in its header, which keeps them out of the buckets.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from instep._engine.gradients.dense import DenseReducer
from instep._protocol import tables as rules
from instep._protocol.masks import NOTHING, ModelMask
from instep._tensors import blocks
from instep._torch.device_events import DeviceEvent
from instep._transport.connect import Transport

_SAMPLED_BLOCKS = 512
Terms = Sequence[Sequence[Tensor | None]]  # what this rank adds to a sum. Each term has an item for each gradient
# Takes terms and targets, and writes the sum of all ranks' terms to the targets.
ReduceFn = Callable[[Terms, Sequence[Tensor]], None]


class _Sample(NamedTuple):
    """Says which of some blocks of a gradient were not zero."""

    position: int
    flags: Tensor  # kept alive until they have been copied
    flags_on_host: Tensor
    copied: DeviceEvent | None  # None on the CPU


class TableReducer:
    """Finds and reduces the tables of one model, for the same specs as `dense`."""

    def __init__(self, transport: Transport, dense: DenseReducer) -> None:
        self.tables = NOTHING  # during a sync, the agreed ones. Between syncs, those that this rank will name
        self.skipped_bytes = 0  # in this sync
        self._transport, self._dense = transport, dense
        self._syncs, self._due = 0, NOTHING
        self._samples: list[_Sample] = []
        self._dense_syncs = Counter[int]()  # by position: how often in a row a table has been sent whole

    def begin_sync(self, tables: ModelMask) -> None:
        """Take the tables that follow from the reduced header."""
        self.tables, self.skipped_bytes = tables, 0

    def average(self, gradients: Sequence[Tensor | None], mask: ModelMask, divisor: int) -> None:
        """Like `DenseReducer.average`, for tables. Collective."""
        for alike in self._dense.by_device_and_dtype(mask):
            own = self._dense.in_memory_order(alike.select(gradients), alike)
            self.reduce(alike, [own], own, functools.partial(self._all_reduce, alike, divisor))

    def _all_reduce(self, mask: ModelMask, divisor: int, terms: Terms, targets: Sequence[Tensor]) -> None:
        """All-reduce the targets in place. They are this rank's only term."""
        _, dtype, device = self._dense.wire_format(mask)
        self._transport.data.prepare_all_reduce([each.shape for each in targets], dtype, device)(targets, divisor)

    def reduce(self, mask: ModelMask, terms: Terms, targets: Sequence[Tensor], reduce: ReduceFn) -> None:
        """Have `reduce` sum the tables in `mask`, less the blocks that are zero in all ranks' tensors. Collective.

        The tables have one dtype and device, and are in memory order. A target may also appear in a term.
        """
        positions, columns = mask.positions(), list(zip(*terms, targets, strict=True))
        sizes = list(map(self._block_bytes, positions))
        distinct = [{id(each): each for each in column if each is not None} for column in columns]
        flags = [
            functools.reduce(torch.logical_or, (blocks.nonzero_flags(blocks.as_blocks(t, size)) for t in own.values()))
            for own, size in zip(distinct, sizes, strict=True)
        ]
        union = self._union_on_host(flags) if flags[0].is_cpu else self._union_on_device(flags)

        stand_ins: dict[int, Tensor] = {}  # by the id of the tensor whose blocks they have
        for position, own, size, own_flags, indices in zip(positions, distinct, sizes, flags, union, strict=True):
            if self._skips_zeros(position, len(indices), len(own_flags)):
                stand_ins |= {key: blocks.gather(tensor, size, indices) for key, tensor in own.items()}
        reduce(
            [[stand_ins.get(id(each), each) for each in term] for term in terms],
            [stand_ins.get(id(each), each) for each in targets],
        )
        wire_itemsize = self._dense.wire_format(mask)[1].itemsize
        for target, size, indices in zip(targets, sizes, union, strict=True):
            if (reduced := stand_ins.get(id(target))) is not None:
                blocks.scatter(target, size, indices, reduced)
                self.skipped_bytes += (target.numel() - reduced.numel()) * wire_itemsize

    def _union_on_host(self, flags: Sequence[Tensor]) -> list[Tensor]:
        """Return, for each table, the indices of the blocks that any rank has flagged. Collective."""
        own = np.packbits(torch.cat(list(flags)).numpy()).tobytes()
        bits = self._transport.control.all_reduce_or(int.from_bytes(own, "little"), 8 * len(own))
        self.skipped_bytes -= len(own)
        union = np.unpackbits(np.frombuffer(bits.to_bytes(len(own), "little"), np.uint8)).view(np.bool_)
        ends = np.cumsum([len(each) for each in flags])
        return [torch.from_numpy(np.flatnonzero(each)) for each in np.split(union, ends)[:-1]]

    def _union_on_device(self, flags: Sequence[Tensor]) -> list[Tensor]:
        """Like `_union_on_host`. Here the host waits for the device, since it must know the indices' number."""
        counts = torch.cat(list(flags)).half()  # NCCL has no OR. A sum of ones may round, but never to zero
        self._transport.data.prepare_all_reduce([counts.shape], counts.dtype, counts.device)([counts], 1)
        self.skipped_bytes -= counts.nbytes
        return [each.nonzero().view(-1) for each in counts.split([len(each) for each in flags])]

    def _skips_zeros(self, position: int, nonzero: int, total: int) -> bool:
        """Say whether a table's zeros are left out in this sync. Drop a table that has stayed dense."""
        skips = rules.skips_zeros(nonzero, total, self._block_bytes(position), self._limits(position))
        self._dense_syncs[position] = 0 if skips else self._dense_syncs[position] + 1
        if self._dense_syncs[position] >= rules.DENSE_SYNCS_TO_DROP:
            self.tables -= ModelMask.at([position])
        return skips

    # Finding tables

    def find_tables(self, gradients: Sequence[Tensor | None], reduced: ModelMask) -> None:
        """Read the last sync's samples, and sample those of the `reduced` gradients that are due. This is local."""
        for sample in self._samples:
            self._read(sample)
        self._samples = []
        if self._syncs % rules.SAMPLE_EVERY_SYNCS == 0:
            self._due = self._large_enough
        self._syncs += 1
        if self._due and (due := self._due & reduced):
            self._due -= due
            due -= self.tables
            own = self._dense.in_memory_order(due.select(gradients), due)
            self._samples = list(map(self._sample, due.positions(), own))

    def _sample(self, position: int, gradient: Tensor) -> _Sample:
        whole = blocks.as_blocks(gradient, self._block_bytes(position))
        stride = len(whole) // _SAMPLED_BLOCKS | 1  # odd, so that it does not stay in the same columns
        flags = blocks.nonzero_flags(whole[::stride])
        on_host = flags.to("cpu", non_blocking=True)
        return _Sample(position, flags, on_host, None if flags.is_cpu else DeviceEvent(flags.device))

    def _read(self, sample: _Sample) -> None:
        # This leaves no device idle, since a backward pass has been queued behind the sample. To read it only once it
        # is ready would let timing choose the step at which a sum's order, and so its rounding, changes.
        if sample.copied is not None and not sample.copied.event.query():
            sample.copied.event.synchronize()
        position, flags = sample.position, sample.flags_on_host
        nonzero = int(flags.count_nonzero())
        if rules.looks_like_a_table(nonzero, len(flags), self._block_bytes(position), self._limits(position)):
            self.tables |= ModelMask.at([position])
            self._dense_syncs[position] = 0

    @functools.cached_property
    def _large_enough(self) -> ModelMask:
        if self._transport.link is None:
            return NOTHING
        return ModelMask.of(spec.nbytes >= self._limits(at).min_bytes for at, spec in enumerate(self._dense.specs))

    def _limits(self, position: int) -> rules.Limits:
        device = self._dense.devices[self._dense.specs[position].place]
        return rules.limits_for(self._transport.name(device.type), self._transport.data.spans_hosts)

    def _block_bytes(self, position: int) -> int:
        return rules.block_bytes(self._dense.specs[position], self._limits(position))

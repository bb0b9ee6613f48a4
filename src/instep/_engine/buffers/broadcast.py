"""Gives all ranks one rank's buffers, at once or, for the drop-in, at its next forward pass."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor

from instep._engine.buffers.writes import BufferVersions
from instep._tensors.packing import TensorPack
from instep._torch.tensors import dense_components
from instep._transport.connect import Transport

_PACKED_BELOW_BYTES = 64 << 10

Packs = Sequence[tuple[list[str], TensorPack]]  # each with the names of the buffers in it


class BufferBroadcast:
    """Broadcasts a fixed set of buffers. The small dense ones are packed, since BatchNorm brings hundreds."""

    def __init__(self, transport: Transport, buffers: Mapping[str, Tensor], dense: Collection[str]) -> None:
        self._rank, self._data = transport.control.rank, transport.data
        self._unpacked: list[str] = []
        groups: dict[tuple[str, torch.dtype], list[str]] = {}
        for name, buffer in buffers.items():
            if name in dense and 0 < buffer.nbytes < _PACKED_BELOW_BYTES:
                groups.setdefault((buffer.device.type, buffer.dtype), []).append(name)
            else:
                self._unpacked.append(name)
        self._packs: Packs = [
            (names, TensorPack.new([buffers[name].shape for name in names], dtype, buffers[names[0]].device))
            for (_, dtype), names in groups.items()
        ]

    def run(self, source: int, buffers: Mapping[str, Tensor]) -> None:
        """Overwrite the buffers with the source's. Collective."""
        if self._rank == source:
            self._load_packs(buffers)
        self._send(source, [piece for name in self._unpacked for piece in dense_components(buffers[name])])
        if self._rank != source:
            for names, pack in self._packs:
                pack.copy_to([buffers[name].data for name in names])

    def defer(self, source: int, buffers: Mapping[str, Tensor]) -> DeferredBroadcast:
        """Receive the source's packed buffers, but write none yet. Collective."""
        self._load_packs(buffers)
        deferred = DeferredBroadcast(self._packs, buffers)
        self._send(source, [])
        return deferred

    def _load_packs(self, buffers: Mapping[str, Tensor]) -> None:
        for names, pack in self._packs:
            pack.copy_from([buffers[name] for name in names])

    def _send(self, source: int, unpacked: list[Tensor]) -> None:
        if tensors := [pack.flat for _, pack in self._packs] + unpacked:
            self._data.broadcast(tensors, source)


class DeferredBroadcast:
    """The source's small buffers as of the last backward pass, which a rank can apply without communicating.

    So the drop-in evaluates with rank 0's buffers, as stock DDP does, even if a rank evaluates alone.
    """

    def __init__(self, packs: Packs, buffers: Mapping[str, Tensor]) -> None:
        """The packs hold this rank's values now, and the source's by the time of `apply`."""
        self._packs, self._own_values = packs, [pack.flat.clone() for _, pack in packs]
        self._versions = BufferVersions(list(buffers), buffers)

    def apply(self, buffers: Mapping[str, Tensor]) -> list[str]:
        """Write the source's values to unchanged buffers, and return the names of those that the script has set."""
        written = self._versions.written(buffers)
        skipped = set(written)
        for (names, pack), own_values in zip(self._packs, self._own_values, strict=True):
            for name, theirs, own in zip(names, pack.views, pack.views_of(own_values), strict=True):
                if name not in skipped:  # a write through `.data` or by a collective shows only in the values
                    buffer = buffers[name].data
                    buffer.copy_(torch.where((buffer == own).all(), theirs, buffer))
        return written

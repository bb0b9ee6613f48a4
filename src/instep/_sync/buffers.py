"""Gives a model's buffers one rank's values."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from instep._model.scan import Scan
from instep._tensors import packing
from instep._tensors.kinds import Snapshot, dtype_named, form, is_lazy, is_ordinary
from instep._torch.tensors import is_held_by_torch, plain_parts
from instep._transport.connect import Transport

_PACKED_BELOW_BYTES = 64 << 10


def describe(buffers: dict[str, Tensor]) -> dict[str, list[Any]]:
    return {
        name: [None if is_lazy(buffer) else list(buffer.shape), form(buffer), buffer.device.type]
        for name, buffer in buffers.items()
    }


class Buffers:
    """Buffers are matched by name. Writes go through `.data`, so they bump no version."""

    def __init__(self, scan: Scan, transport: Transport) -> None:
        self._scan, self._control, self._data = scan, transport.control, transport.data
        self._known: tuple[list[str], Snapshot] | None = None
        self._packs: list[tuple[list[str], packing.Pack]] = []  # BatchNorm brings hundreds of small ones
        self._loose: list[str] = []

    def state(self, retains_graph: bool) -> tuple[bool, bool]:
        """Whether the buffers have changed in kind since the last copy, and whether a graph may still read one."""
        buffers = self._scan.buffers()
        tensors = list(buffers.values())
        same = self._known is not None and self._known[0] == list(buffers) and self._known[1].matches(tensors)
        return not same, any(retains_graph or (not is_lazy(tensor) and is_held_by_torch(tensor)) for tensor in tensors)

    def copy(self, source: int, changed: bool, transient: bool = False) -> None:
        buffers, is_source = self._scan.buffers(transient), self._control.rank == source
        if changed:
            self._agree(source, buffers)
        for names, pack in self._packs if is_source else ():
            pack.load([buffers[name] for name in names])
        loose = [part for name in self._loose for part in plain_parts(buffers[name])]
        if self._packs or loose:
            self._data.broadcast([pack.flat for _, pack in self._packs] + loose, source)
        for names, pack in () if is_source else self._packs:
            pack.store([buffers[name].data for name in names])

    def _agree(self, source: int, buffers: dict[str, Tensor]) -> None:
        reports = self._control.gather([describe(buffers), [n for n, b in buffers.items() if _is_simple(b)]])
        described, simple = [report[0] for report in reports], [set(report[1]) for report in reports]
        small: dict[tuple[str, torch.dtype], list[str]] = {}
        persistent = self._scan.buffers()
        self._loose = []
        for name in sorted(set(buffers).intersection(*described)):
            facts = [description[name] for description in described]
            made = [rank for rank in (source, *range(self._control.size)) if facts[rank][0] is not None]
            if not made or len({device_type for _, _, device_type in facts}) > 1:
                continue
            is_simple = all(name in names for names in simple)
            if facts.count(facts[0]) < len(facts):
                # A persistent buffer takes the source's shape too. A cache of another size stays.
                if not is_simple or name not in persistent:
                    continue
                shape, dtype, _ = facts[made[0]]
                _reshape(buffers[name], shape, dtype_named(dtype))
                if made[0] != source:  # a lazy module that the source has not run
                    self._data.broadcast([buffers[name].data], made[0])
            if is_simple and 0 < buffers[name].nbytes < _PACKED_BELOW_BYTES:
                small.setdefault((buffers[name].device.type, buffers[name].dtype), []).append(name)
            else:
                self._loose.append(name)
        self._packs = [(names, _pack_for([buffers[name] for name in names])) for names in small.values()]
        self._known = list(buffers), Snapshot(list(buffers.values()))


def _pack_for(alike: list[Tensor]) -> packing.Pack:
    return packing.Pack(alike[0].new_empty(sum(map(Tensor.numel, alike))), [buffer.shape for buffer in alike])


def _is_simple(buffer: Tensor) -> bool:
    return is_lazy(buffer) or (is_ordinary(buffer) and not buffer.is_quantized and 0 not in buffer.stride())


def _reshape(buffer: Any, shape: list[int], dtype: torch.dtype) -> None:
    if is_lazy(buffer):
        buffer.materialize(shape, dtype=dtype)
    elif list(buffer.shape) != shape or buffer.dtype != dtype:
        buffer.data = torch.empty(shape, dtype=dtype, device=buffer.device)

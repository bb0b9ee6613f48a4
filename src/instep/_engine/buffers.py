"""Gives a model's buffers one rank's values."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from instep._engine.tree import Tree
from instep._tensors import packing
from instep._tensors.kinds import Snapshot, form, is_lazy, is_ordinary
from instep._torch.tensors import is_held_by_torch, plain_parts
from instep._transport.base import Transport

_PACKED_BELOW_BYTES = 64 << 10


def describe(buffers: dict[str, Tensor]) -> dict[str, list[Any]]:
    return {
        name: [None if is_lazy(buffer) else list(buffer.shape), form(buffer), buffer.device.type]
        for name, buffer in buffers.items()
    }


class _Pack:
    """Small buffers of one device, side by side. BatchNorm brings hundreds, at every step."""

    def __init__(self, buffers: dict[str, Tensor]) -> None:
        self._kinds: list[tuple[list[str], list[Tensor]]] = []
        # The widest dtype goes first, which keeps all of them aligned.
        dtypes = sorted({b.dtype for b in buffers.values()}, key=lambda dtype: (-dtype.itemsize, str(dtype)))
        device = next(iter(buffers.values())).device
        self.bytes = rest = torch.empty(sum(b.nbytes for b in buffers.values()), dtype=torch.uint8, device=device)
        for dtype in dtypes:
            alike = {name: buffer for name, buffer in buffers.items() if buffer.dtype == dtype}
            size = sum(buffer.nbytes for buffer in alike.values())
            self._kinds.append((list(alike), packing.views(rest[:size].view(dtype), [b.shape for b in alike.values()])))
            rest = rest[size:]

    def load(self, buffers: dict[str, Tensor]) -> None:
        for names, views in self._kinds:
            torch._foreach_copy_(views, [buffers[name] for name in names])

    def store(self, buffers: dict[str, Tensor]) -> None:
        for names, views in self._kinds:
            torch._foreach_copy_([buffers[name].data for name in names], views)


class Buffers:
    """Buffers are matched by name. Writes go through `.data`, so they bump no version."""

    def __init__(self, tree: Tree) -> None:
        self.owed = False  # a copy was put off, because a graph might still read them
        self._tree = tree
        self._known: tuple[list[str], Snapshot] | None = None
        self._packs: list[_Pack] = []
        self._loose: list[str] = []

    @property
    def any_shared(self) -> bool:
        return bool(self._packs or self._loose)

    def state(self) -> tuple[bool, bool]:
        """Whether the buffers have changed in kind since the last copy, and whether a graph holds one."""
        buffers = self._tree.buffers()
        tensors = list(buffers.values())
        same = self._known is not None and self._known[0] == list(buffers) and self._known[1].matches(tensors)
        return not same, any(not is_lazy(tensor) and is_held_by_torch(tensor) for tensor in tensors)

    def copy(self, transport: Transport, source: int, changed: bool, transient: bool = False) -> None:
        buffers = self._tree.buffers(transient)
        if changed:
            self._agree(transport, source, buffers)
        for pack in self._packs if transport.rank == source else ():
            pack.load(buffers)
        loose = [part for name in self._loose for part in plain_parts(buffers[name])]
        if self._packs or loose:
            transport.broadcast([pack.bytes for pack in self._packs] + loose, source)
        for pack in self._packs if transport.rank != source else ():
            pack.store(buffers)
        self.owed = False

    def _agree(self, transport: Transport, source: int, buffers: dict[str, Tensor]) -> None:
        reports = transport.gather([describe(buffers), [n for n, b in buffers.items() if _is_simple(b)]])
        described, simple = [report[0] for report in reports], [set(report[1]) for report in reports]
        small: dict[str, dict[str, Tensor]] = {}
        persistent = self._tree.buffers()
        self._loose = []
        for name in sorted(set(buffers).intersection(*described)):
            facts = [description[name] for description in described]
            made = [rank for rank in (source, *range(transport.size)) if facts[rank][0] is not None]
            if not made or len({device_type for _, _, device_type in facts}) > 1:
                continue
            is_simple = all(name in names for names in simple)
            if facts.count(facts[0]) < len(facts):
                # A persistent buffer takes the source's shape too. A cache of another size stays.
                if not is_simple or name not in persistent:
                    continue
                shape, dtype, _ = facts[made[0]]
                _reshape(buffers[name], shape, getattr(torch, dtype))
                if made[0] != source:  # a lazy module that the source has not run
                    transport.broadcast([buffers[name].data], made[0])
            if is_simple and 0 < buffers[name].nbytes < _PACKED_BELOW_BYTES:
                small.setdefault(buffers[name].device.type, {})[name] = buffers[name]
            else:
                self._loose.append(name)
        self._packs = [_Pack(alike) for alike in small.values()]
        self._known = list(buffers), Snapshot(list(buffers.values()))


def _is_simple(buffer: Tensor) -> bool:
    return is_lazy(buffer) or (is_ordinary(buffer) and not buffer.is_quantized and 0 not in buffer.stride())


def _reshape(buffer: Any, shape: list[int], dtype: torch.dtype) -> None:
    if is_lazy(buffer):
        buffer.materialize(shape, dtype=dtype)
    elif list(buffer.shape) != shape or buffer.dtype != dtype:
        buffer.data = torch.empty(shape, dtype=dtype, device=buffer.device)

"""Detects writes to buffers, by the script or by a broadcast, without making the host wait for the device."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from instep._engine.buffers.comparison_schedule import is_worth_comparing
from instep._engine.model.gradient_state import TensorVersions
from instep._protocol.masks import ModelMask
from instep._tensors import checksum, packing
from instep._tensors.kinds import is_lazy, is_plain_dense
from instep._torch.device_events import DeviceEvent
from instep._torch.tensors import dense_components, flatten_dense

_COPIED_BELOW_BYTES = 16 << 10


class BufferVersions:
    """The version counters of some buffers at one moment. A write through `.data`, or by BatchNorm, bumps none."""

    def __init__(self, names: list[str], buffers: Mapping[str, Tensor]) -> None:
        self._names, self._versions = names, TensorVersions.of(list(map(buffers.get, names)))

    def written(self, buffers: Mapping[str, Tensor]) -> list[str]:
        """Return the names of the buffers that have since been replaced, or written in place."""
        if not self._names:
            return []
        now = TensorVersions.of(list(map(buffers.get, self._names)))
        changed = self._versions.changed_in(now, ModelMask.full(len(self._names)))
        return [name for name in changed.select(self._names) if name in buffers] if changed else []


class _Fingerprints(NamedTuple):
    """The fingerprints of some buffers, end to end."""

    names: list[str]
    sizes: list[int]  # in bytes
    data: Tensor


class _PendingComparison(NamedTuple):
    """A comparison of fingerprints that the device may not have made yet."""

    names: list[str]
    sizes: list[int]
    differs: Tensor  # for each byte
    any_differs: Tensor  # on the host
    done: DeviceEvent | None  # None on the CPU

    def is_done(self, wait: bool) -> bool:
        if self.done is not None and wait:
            self.done.event.synchronize()
        return self.done is None or self.done.event.query()


class OverwriteDetector:
    """Finds the buffers of one model whose values a broadcast has changed on this rank.

    Small buffers are compared at every broadcast, and large ones ever more seldom. On an accelerator, the host waits
    for the first comparison only, and reads a later one when the device has made it.
    """

    def __init__(self) -> None:
        self.overwritten: set[str] = set()
        self._broadcasts = 0
        self._pending: deque[_PendingComparison] = deque()

    @contextlib.contextmanager
    def watching(self, buffers: Mapping[str, Tensor]) -> Iterator[None]:
        """Surround a broadcast, and add the buffers that it changes to `overwritten`, now or at a later one."""
        before = self._fingerprints(buffers)
        yield
        self._pending.extend(_compare(each, buffers) for each in before)
        changed: set[str] = set()
        # Once a buffer has changed, an error follows, and waiting lets it name them all.
        while self._pending and self._pending[0].is_done(wait=bool(changed) or not self._broadcasts):
            names, sizes, differs, any_differs, _ = self._pending.popleft()
            if any_differs:
                changed.update(name for name, own in zip(names, differs.cpu().split(sizes), strict=True) if own.any())
        self.overwritten |= changed
        self._broadcasts += 1

    def _fingerprints(self, buffers: Mapping[str, Tensor]) -> list[_Fingerprints]:
        groups: dict[tuple[torch.device, torch.dtype], dict[str, Tensor]] = {}
        for name, buffer in buffers.items():
            if not is_lazy(buffer) and (_is_small(buffer) or is_worth_comparing(self._broadcasts)):
                fingerprint = _fingerprint(buffer)
                groups.setdefault((fingerprint.device, fingerprint.dtype), {})[name] = fingerprint
        return [
            _Fingerprints(list(group), [each.nbytes for each in group.values()], _copy_bytes(list(group.values())))
            for group in groups.values()
        ]


def _compare(before: _Fingerprints, buffers: Mapping[str, Tensor]) -> _PendingComparison:
    differs = _copy_bytes([_fingerprint(buffers[name]) for name in before.names]) != before.data
    any_differs = differs.any().to("cpu", non_blocking=True)
    done = None if differs.is_cpu else DeviceEvent(differs.device)
    return _PendingComparison(before.names, before.sizes, differs, any_differs, done)


def _is_small(buffer: Tensor) -> bool:
    return is_plain_dense(buffer) and not buffer.is_quantized and 0 < buffer.nbytes < _COPIED_BELOW_BYTES


def _fingerprint(buffer: Tensor) -> Tensor:
    """Return a small buffer itself, and a checksum of any other."""
    if _is_small(buffer):
        return buffer
    pieces = dense_components(buffer.int_repr() if buffer.is_quantized else buffer)
    total = checksum.of_bytes([packing.as_bytes(piece) for piece in pieces])
    return total if isinstance(total, Tensor) else torch.tensor(total, device="cpu")


def _copy_bytes(tensors: list[Tensor]) -> Tensor:
    return packing.as_bytes(flatten_dense(tensors)).clone()

"""Finds the buffers whose values a copy from another rank has changed, without making the host wait for the device."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from instep._engine.diagnostics.schedule import is_worth_comparing
from instep._tensors import checksum, packing
from instep._tensors.kinds import is_lazy, is_ordinary
from instep._torch.tensors import joined, plain_parts
from instep._utils.device_events import DeviceEvent

_COPIED_BELOW_BYTES = 16 << 10


class _Copy(NamedTuple):
    """The bytes of some small buffers, or the checksums of large ones."""

    names: list[str]
    sizes: list[int]
    data: Tensor


class _Verdict(NamedTuple):
    differences: _Copy  # with a flag for each byte
    is_any: Tensor  # on the host
    arrival: DeviceEvent | None


class Overwrites:
    """Those of one model. Small buffers are compared at every copy, and large ones ever more seldom.

    On an accelerator, a comparison after the first is read once the device has made it.
    """

    def __init__(self) -> None:
        self._comparisons = 0
        self._verdicts: deque[_Verdict] = deque()

    def changed_since(self, before: list[_Copy], buffers: Mapping[str, Tensor]) -> list[str]:
        for copy in before:
            self._compare(copy, buffers)
        changed: set[str] = set()
        while self._verdicts and self._has_arrived(self._verdicts[0], waits=bool(changed) or not self._comparisons):
            (names, sizes, flags), is_any, _ = self._verdicts.popleft()
            if is_any:
                changed.update(name for name, own in zip(names, flags.cpu().split(sizes), strict=True) if own.any())
        self._comparisons += 1
        return sorted(changed)

    def before_copy(self, buffers: Mapping[str, Tensor]) -> list[_Copy]:
        alike: dict[object, dict[str, Tensor]] = {}
        for name, buffer in buffers.items():
            if not is_lazy(buffer) and (_is_small(buffer) or is_worth_comparing(self._comparisons)):
                sample = _sample(buffer)
                alike.setdefault((sample.device, sample.dtype), {})[name] = sample
        return [
            _Copy(list(samples), [each.nbytes for each in samples.values()], _bytes(list(samples.values())))
            for samples in alike.values()
        ]

    def _compare(self, before: _Copy, buffers: Mapping[str, Tensor]) -> None:
        flags = _bytes([_sample(buffers[name]) for name in before.names]) != before.data
        is_any = flags.any().to("cpu", non_blocking=True)
        self._verdicts.append(
            _Verdict(before._replace(data=flags), is_any, None if flags.is_cpu else DeviceEvent(flags.device))
        )

    @staticmethod
    def _has_arrived(verdict: _Verdict, waits: bool) -> bool:
        if verdict.arrival is not None and waits:
            verdict.arrival.event.synchronize()
        return verdict.arrival is None or verdict.arrival.event.query()


def _is_small(buffer: Tensor) -> bool:
    return is_ordinary(buffer) and not buffer.is_quantized and 0 < buffer.nbytes < _COPIED_BELOW_BYTES


def _sample(buffer: Tensor) -> Tensor:
    if _is_small(buffer):
        return buffer
    parts = plain_parts(buffer.int_repr() if buffer.is_quantized else buffer)
    total = checksum.of_bytes([packing.as_bytes(part) for part in parts])
    return total if isinstance(total, Tensor) else torch.tensor(total, device="cpu")


def _bytes(alike: list[Tensor]) -> Tensor:
    return packing.as_bytes(joined(alike)).clone()

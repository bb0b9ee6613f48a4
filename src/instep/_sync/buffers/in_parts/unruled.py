"""Finds the buffers that a part has changed though they have no rule. A write through `.data` shows only in values."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from instep._base.moments import Moment
from instep._model.ledger import Stamps
from instep._sync.rounds.remarks import is_worth_comparing
from instep._tensors import checksum, packing
from instep._tensors.kinds import is_lazy, is_ordinary
from instep._torch.tensors import joined, plain_parts

_COPIED_BELOW_BYTES = 16 << 10


class _Copy(NamedTuple):
    """The bytes of some small buffers, or the checksums of large ones."""

    names: list[str]
    sizes: list[int]
    data: Tensor


class _Verdict(NamedTuple):
    differences: _Copy  # with a flag for each byte
    is_any: Tensor  # on the host
    arrival: Moment | None


class Found(NamedTuple):
    """The buffers at the start of a loop."""

    forms: dict[str, object]
    large: list[str]
    stamps: Stamps  # of the large ones
    copies: list[_Copy]


class Unruled:
    """Those of one model. Small ones are compared in every loop, and large ones ever more seldom.

    On an accelerator, a comparison after the first loop's is read once the device has made it.
    """

    def __init__(self) -> None:
        self._loops = 0
        self._verdicts: deque[_Verdict] = deque()

    def before_loop(self, buffers: Mapping[str, Tensor]) -> Found:
        made = {name: buffer for name, buffer in buffers.items() if not is_lazy(buffer)}
        large = [name for name, buffer in made.items() if not _is_small(buffer)]
        forms: dict[str, object] = {name: _form(buffer) if name in made else None for name, buffer in buffers.items()}
        return Found(forms, large, Stamps.of([made[name] for name in large]), self._copies(made))

    def changed_since(self, found: Found, buffers: Mapping[str, Tensor]) -> list[str]:
        made = [name for name, buffer in buffers.items() if found.forms.get(name, True) and not is_lazy(buffer)]
        changed = {name for name in made if _form(buffers[name]) != found.forms.get(name)}
        stamps = zip(*Stamps.of([buffers.get(name) for name in found.large]), strict=True)
        for name, now, before in zip(found.large, stamps, zip(*found.stamps, strict=True), strict=True):
            if name in buffers and (now[0] is not before[0] or now[1] != before[1]):
                changed.add(name)
        for before_copy in found.copies:
            self._compare(before_copy, {name: buffers[name] for name in made if name not in changed})
        while self._verdicts and self._has_arrived(self._verdicts[0], waits=bool(changed) or not self._loops):
            (names, sizes, flags), is_any, _ = self._verdicts.popleft()
            if is_any:
                changed.update(name for name, own in zip(names, flags.cpu().split(sizes), strict=True) if own.any())
        self._loops += 1
        return sorted(changed)

    def _copies(self, buffers: Mapping[str, Tensor]) -> list[_Copy]:
        alike: dict[object, dict[str, Tensor]] = {}
        for name, buffer in buffers.items():
            if _is_small(buffer) or is_worth_comparing(self._loops):
                sample = _sample(buffer)
                alike.setdefault((sample.device, sample.dtype), {})[name] = sample
        return [
            _Copy(list(samples), [each.nbytes for each in samples.values()], _bytes(list(samples.values())))
            for samples in alike.values()
        ]

    def _compare(self, before: _Copy, buffers: Mapping[str, Tensor]) -> None:
        if all(name in buffers for name in before.names):
            now = _bytes([_sample(buffers[name]) for name in before.names])
        else:  # those that are gone, or known to have changed, count as equal
            pieces = zip(before.names, before.data.split(before.sizes), strict=True)
            now = torch.cat([_bytes([_sample(buffers[name])]) if name in buffers else old for name, old in pieces])
        flags = now != before.data
        is_any = flags.any().to("cpu", non_blocking=True)
        self._verdicts.append(
            _Verdict(before._replace(data=flags), is_any, None if flags.is_cpu else Moment(flags.device))
        )

    @staticmethod
    def _has_arrived(verdict: _Verdict, waits: bool) -> bool:
        if verdict.arrival is not None and waits:
            verdict.arrival.event.synchronize()
        return verdict.arrival is None or verdict.arrival.event.query()


def _form(buffer: Tensor) -> object:
    return buffer.shape, buffer.dtype, buffer.device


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

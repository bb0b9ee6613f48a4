"""Averages that run in the background on a process group, in memory of their own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from instep._tensors import packing
from instep._torch.tensors import owns_memory_alone
from instep._transport.c10d.link import Link
from instep._transport.data import Finish


class Mean(Protocol):
    def start(self, tensors: Sequence[Tensor | None]) -> Finish:
        """Copy the tensors, with None for zeros, and begin. This never waits for another rank."""


def mean_in_background(link: Link, shapes: Sequence[torch.Size], dtype: torch.dtype, device: torch.device) -> Mean:
    return _HostMean(link, shapes, dtype) if device.type == "cpu" else _DeviceMean(link, shapes, dtype, device)


class _HostMean:
    """It keeps its memory, since new pages would each cost a fault."""

    def __init__(self, link: Link, shapes: Sequence[torch.Size], dtype: torch.dtype) -> None:
        self._link, self._pack = link, packing.Pack.new(shapes, dtype, torch.device("cpu"))

    def start(self, tensors: Sequence[Tensor | None]) -> Finish:
        flat, first = self._pack.flat, tensors[0]
        if len(tensors) == 1 and first is not None and first.dtype == flat.dtype and not first.is_complex():
            torch.mul(first, self._link.share, out=flat.view(first.shape))  # one pass through a large tensor
        else:
            self._pack.load(tensors)
            packing.as_real(flat).mul_(self._link.share)
        wait = self._link.start_sum(packing.as_real(flat))

        def finish(targets: Sequence[Tensor | None]) -> None:
            wait()
            self._store(targets)

        return finish

    def _store(self, tensors: Sequence[Tensor | None]) -> None:
        flat, first = self._pack.flat, tensors[0]
        is_alike = len(tensors) == 1 and first is not None and first.dtype == flat.dtype and first.is_contiguous()
        if is_alike and first is not None and owns_memory_alone(first):
            # Nothing else could notice, so they trade memory. That saves 2% of a dense step over Gloo.
            self._pack, first.data = packing.Pack(first.data.view(-1), [first.shape]), flat.view(first.shape)
        else:
            self._pack.store(tensors)


class _DeviceMean:
    """It has memory only from start to finish, which is memory that the activations have just freed."""

    def __init__(self, link: Link, shapes: Sequence[torch.Size], dtype: torch.dtype, device: torch.device) -> None:
        self._link, self._shapes, self._dtype, self._device = link, shapes, dtype, device
        # Of the ways to cut new memory into these shapes, `as_strided` costs the host least.
        model = packing.views(torch.empty(sum(map(torch.Size.numel, shapes)), device="meta"), shapes)
        self._strides, self._offsets = [view.stride() for view in model], [view.storage_offset() for view in model]

    def start(self, tensors: Sequence[Tensor | None]) -> Finish:
        flat = packing.end_to_end(tensors, self._shapes, self._dtype, self._device)
        maker = torch.accelerator.current_stream(self._device.index)
        wait = self._link.start_sum(packing.as_real(flat).mul_(self._link.share))

        def finish(targets: Sequence[Tensor | None]) -> None:
            wait()
            packing.copy_present(targets, list(map(flat.as_strided, self._shapes, self._strides, self._offsets)))
            packing.give_back(flat, maker)

        return finish

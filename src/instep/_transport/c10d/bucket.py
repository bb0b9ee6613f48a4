"""An average that runs in the background on a process group, in memory of its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from instep._tensors import packing
from instep._torch.tensors import owns_memory_alone
from instep._transport.c10d.link import Link


class PackedMean:
    def __init__(self, link: Link, shapes: Sequence[torch.Size], dtype: torch.dtype, device: torch.device) -> None:
        self._link, self._pack = link, packing.Pack.new(shapes, dtype, device)
        self._waits: list[Callable[[], None]] = []

    def start(self, tensors: Sequence[Tensor | None]) -> None:
        """Copy the tensors, with None for zeros, and begin. This never waits for another rank."""
        flat, first = self._pack.flat, tensors[0]
        if len(tensors) == 1 and first is not None and not first.is_complex():
            torch.mul(first, self._link.share, out=flat.view(first.shape))  # one pass through a large tensor
        else:
            self._pack.load(tensors)
            packing.as_real(flat).mul_(self._link.share)
        self._waits = [self._link.start_sum(packing.as_real(flat))]

    def finish(self, tensors: Sequence[Tensor | None]) -> None:
        """Wait, and write each mean to the tensor in its place, where there is one."""
        self._waits.pop()()
        flat, first = self._pack.flat, tensors[0]
        if (
            len(tensors) == 1
            and first is not None
            and first.is_cpu
            and first.is_contiguous()
            and owns_memory_alone(first)
        ):
            # Nothing else could notice, so they trade memory. That saves 2% of a dense step over Gloo.
            self._pack, first.data = packing.Pack(first.data.view(-1), [first.shape]), flat.view(first.shape)
        else:
            self._pack.store(tensors)

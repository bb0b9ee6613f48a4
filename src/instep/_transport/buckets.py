"""Averages that run in the background on a process group, in memory of their own."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from instep._torch.tensors import owns_memory_alone
from instep._transport import packing

# Starts to sum a flat, real tensor over the ranks, and returns the call that waits for that.
StartSum = Callable[[Tensor], Callable[[], None]]


class _Base:
    """Each rank's values are scaled by its `share` before the sum, which keeps half precision from overflowing."""

    def __init__(self, start_sum: StartSum, share: float) -> None:
        self._start_sum, self._share = start_sum, share
        self._waiting: Callable[[], None] = lambda: None

    def _wait(self) -> None:
        wait, self._waiting = self._waiting, lambda: None
        wait()


class Packed(_Base):
    def __init__(
        self, start_sum: StartSum, share: float, shapes: Sequence[torch.Size], dtype: torch.dtype, device: torch.device
    ) -> None:
        super().__init__(start_sum, share)
        memory = torch.empty(sum(shape.numel() for shape in shapes), dtype=dtype, device=device)
        self._pack = packing.Pack(memory, shapes)

    def start(self, tensors: Sequence[Tensor | None]) -> None:
        self._pack.load(tensors)
        self._waiting = self._start_sum(packing.as_real(self._pack.flat).mul_(self._share))

    def finish(self, tensors: Sequence[Tensor | None]) -> None:
        self._wait()
        self._pack.store(tensors)


class Single(_Base):
    """One CPU tensor. It trades memory with the bucket where nothing else could notice, which saves a copy."""

    def __init__(
        self, start_sum: StartSum, share: float, shapes: Sequence[torch.Size], dtype: torch.dtype, device: torch.device
    ) -> None:
        super().__init__(start_sum, share)
        self._memory = torch.empty(shapes[0], dtype=dtype, device=device)

    def start(self, tensors: Sequence[Tensor | None]) -> None:
        (tensor,) = tensors
        if tensor is None:
            self._memory.zero_()
        elif tensor.is_complex():  # a complex product would turn one infinite part into two NaNs
            torch.view_as_real(self._memory.copy_(tensor)).mul_(self._share)
        else:
            torch.mul(tensor, self._share, out=self._memory)
        self._waiting = self._start_sum(packing.as_real(self._memory.view(-1)))

    def finish(self, tensors: Sequence[Tensor | None]) -> None:
        self._wait()
        (tensor,) = tensors
        if tensor is None:
            return
        if tensor.stride() == self._memory.stride() and owns_memory_alone(tensor):
            tensor.data, self._memory = self._memory, tensor.data
        else:
            tensor.copy_(self._memory)

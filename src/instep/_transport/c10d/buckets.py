"""Averages that run in the background on a process group, in memory of their own."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from instep._tensors import packing
from instep._torch.tensors import owns_memory_alone

# Starts to sum a flat, real tensor over the ranks, and returns the call that waits for that.
StartSum = Callable[[Tensor], Callable[[], None]]
# Glibc maps a bigger block anew each time, at the cost of its page faults. A smaller one, if kept,
# would lie between freed gradients and keep their memory from being reused.
_KEPT_FROM_BYTES = 32 << 20


class Bucket(ABC):
    """Each rank's values are scaled by its `share` before the sum, which keeps half precision from overflowing."""

    def __init__(self, start_sum: StartSum, share: float) -> None:
        self._start_sum, self._share = start_sum, share
        self._waiting: Callable[[], None] = lambda: None

    @abstractmethod
    def start(self, tensors: Sequence[Tensor | None]) -> None:
        """Copy the tensors, with None for zeros, and begin. This never waits for another rank."""

    @abstractmethod
    def finish(self, tensors: Sequence[Tensor | None]) -> None:
        """Wait, and write each mean to the tensor in its place, where there is one."""

    def _wait(self) -> None:
        wait, self._waiting = self._waiting, lambda: None
        wait()


class Packed(Bucket):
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


class Single(Bucket):
    """One CPU tensor. Where nothing else could notice, it trades memory with the bucket, which saves a copy."""

    def __init__(
        self, start_sum: StartSum, share: float, shapes: Sequence[torch.Size], dtype: torch.dtype, device: torch.device
    ) -> None:
        super().__init__(start_sum, share)
        self._allocate = functools.partial(torch.empty, shapes[0], dtype=dtype, device=device)
        self._memory: Tensor | None = None

    def start(self, tensors: Sequence[Tensor | None]) -> None:
        (tensor,), memory = tensors, self._allocate() if self._memory is None else self._memory
        if tensor is None:
            memory.zero_()
        elif tensor.is_complex():  # a complex product would turn one infinite part into two NaNs
            torch.view_as_real(memory.copy_(tensor)).mul_(self._share)
        else:
            torch.mul(tensor, self._share, out=memory)
        self._memory, self._waiting = memory, self._start_sum(packing.as_real(memory.view(-1)))

    def finish(self, tensors: Sequence[Tensor | None]) -> None:
        self._wait()
        (tensor,), memory = tensors, self._memory
        assert memory is not None
        if tensor is not None and tensor.stride() == memory.stride() and owns_memory_alone(tensor):
            tensor.data, memory = memory, tensor.data
        elif tensor is not None:
            tensor.copy_(memory)
        self._memory = memory if memory.nbytes >= _KEPT_FROM_BYTES else None

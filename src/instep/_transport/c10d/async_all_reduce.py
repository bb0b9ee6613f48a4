"""Asynchronous all-reduces of gradient buckets. Each works on a copy, so the backward pass can go on meanwhile."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from instep._tensors import packing
from instep._torch.tensors import has_exclusive_memory
from instep._transport.c10d.link import Link
from instep._transport.data import FinishFn


class AsyncAllReduce(Protocol):
    """An all-reduce of tensors of fixed shapes, which can be started again once it has finished."""

    def start(self, tensors: Sequence[Tensor | None], divisor: int) -> FinishFn:
        """Copy the tensors, where None stands for zeros, and start to sum them. This never waits for another rank."""


def make_async_all_reduce(
    link: Link, shapes: Sequence[torch.Size], dtype: torch.dtype, device: torch.device
) -> AsyncAllReduce:
    if device.type != "cpu":
        return _DeviceAllReduce(link, shapes, dtype, device)
    if len(shapes) == 1 and not dtype.is_complex:
        return _CpuSingleTensorAllReduce(link, shapes[0], dtype)
    return _CpuPackedAllReduce(link, shapes, dtype)


class _CpuPackedAllReduce:
    """All-reduces CPU tensors in one buffer, which is kept, since each new page would cost a page fault."""

    def __init__(self, link: Link, shapes: Sequence[torch.Size], dtype: torch.dtype) -> None:
        self._link, self._pack = link, packing.TensorPack.new(shapes, dtype, torch.device("cpu"))

    def start(self, tensors: Sequence[Tensor | None], divisor: int) -> FinishFn:
        self._pack.copy_from(tensors)
        wait = self._link.start_divided_sum(packing.as_real(self._pack.flat), divisor)

        def finish(targets: Sequence[Tensor | None]) -> None:
            wait()
            self._pack.copy_to(targets)

        return finish


class _CpuSingleTensorAllReduce:
    """All-reduces one CPU tensor, which is copied and scaled in one pass, and mostly needs no copy back."""

    def __init__(self, link: Link, shape: torch.Size, dtype: torch.dtype) -> None:
        self._link, self._memory = link, torch.empty(shape, dtype=dtype, device="cpu")

    def start(self, tensors: Sequence[Tensor | None], divisor: int) -> FinishFn:
        (tensor,), memory = tensors, self._memory
        if tensor is None:
            memory.zero_()
        else:
            torch.mul(tensor.to(memory.dtype), 1 / divisor, out=memory)
        return functools.partial(self._finish, self._link.start_sum(memory.view(-1)))

    def _finish(self, wait: Callable[[], None], targets: Sequence[Tensor | None]) -> None:
        wait()
        if (target := targets[0]) is None:
            return
        if target.dtype == self._memory.dtype and target.is_contiguous() and has_exclusive_memory(target):
            # Nothing else could notice, so swap their memory. That saves 2% of a dense step over Gloo.
            self._memory, target.data = target.data, self._memory
        else:
            target.copy_(self._memory)


class _DeviceAllReduce:
    """All-reduces on an accelerator. The buffer is short-lived, in memory that the activations have just freed."""

    def __init__(self, link: Link, shapes: Sequence[torch.Size], dtype: torch.dtype, device: torch.device) -> None:
        self._link, self._shapes, self._dtype, self._device = link, shapes, dtype, device
        # Of the ways to cut new memory into these shapes, `as_strided` costs the host least.
        views = packing.split_into_views(torch.empty(sum(map(torch.Size.numel, shapes)), device="meta"), shapes)
        self._strides, self._offsets = [view.stride() for view in views], [view.storage_offset() for view in views]

    def start(self, tensors: Sequence[Tensor | None], divisor: int) -> FinishFn:
        flat = packing.flat_copy(tensors, self._shapes, self._dtype, self._device)
        allocating_stream = torch.accelerator.current_stream(self._device.index)
        wait = self._link.start_divided_sum(packing.as_real(flat), divisor)

        def finish(targets: Sequence[Tensor | None]) -> None:
            wait()
            packing.copy_present(targets, list(map(flat.as_strided, self._shapes, self._strides, self._offsets)))
            packing.release_to_stream(flat, allocating_stream)

        return finish

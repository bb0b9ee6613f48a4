"""Runs a communication hook that was written for stock DDP on the engine's buckets."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState

from instep._dropin.shims import refuse
from instep._engine.managed_model import CommHook
from instep._tensors import packing
from instep._torch.stock_ddp import has_one_collective, steps_an_optimizer


def check_hook(hook: Any) -> None:
    """Make stock DDP's checks, with its messages, except the one that bfloat16 needs NCCL."""
    if not callable(hook):
        raise TypeError("Communication hook must be callable.")
    signature = inspect.signature(hook)
    bucket, returned = signature.parameters.get("bucket"), signature.return_annotation
    if bucket and not isinstance(bucket.annotation, str) and bucket.annotation not in (bucket.empty, dist.GradBucket):
        raise ValueError("Communication hook: bucket annotation should be dist.GradBucket.")
    if not isinstance(returned, str) and returned not in (signature.empty, torch.futures.Future[Tensor]):
        raise ValueError("Communication hook: return annotation should be torch.futures.Future[torch.Tensor].")
    if steps_an_optimizer(hook):
        refuse(f"the hook {hook.__qualname__}, which steps an optimizer", "Step it after backward() returns.")


class GradBucket:
    """Has the methods of `dist.GradBucket`, which Python cannot construct."""

    def __init__(self, index: int, is_last: bool, parameters: list[Tensor], buffer: Tensor) -> None:
        self._index, self._is_last, self._parameters, self._buffer = index, is_last, parameters, buffer

    def index(self) -> int:
        return self._index

    def is_last(self) -> bool:
        return self._is_last

    def buffer(self) -> Tensor:
        return self._buffer

    def set_buffer(self, tensor: Tensor) -> None:
        self._buffer = tensor

    def parameters(self) -> list[Tensor]:
        return self._parameters

    def gradients(self) -> list[Tensor]:
        return packing.split_into_views(self._buffer, [parameter.shape for parameter in self._parameters])


def adapt(state: Any, hook: Callable[..., Any]) -> CommHook:
    """Wrap `hook(state, bucket)` in the form in which the engine calls it."""

    def start(index: int, is_last: bool, parameters: list[Tensor], buffer: Tensor) -> Any:
        future = hook(state, GradBucket(index, is_last, parameters, buffer))
        if not hasattr(future, "add_done_callback"):
            kind = type(future).__name__
            raise RuntimeError(f"Communication hook: callback must return a torch.futures.Future, but got {kind}")
        if isinstance(state, PowerSGDState) and future.done():
            # PowerSGD frees its copy of the bucket while a CUDA side stream may still read it, so this one must wait.
            future.wait()
        return future

    return CommHook(start, has_one_collective(hook))

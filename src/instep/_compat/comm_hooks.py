"""Runs a DDP communication hook in place of the engine's mean.

Hooks keep state for each bucket, so these buckets change only when the model does. They run after
backward and one at a time: a hook uses the user's own group, where order is everything.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from instep._compat.shims import refuse
from instep._runtime import Group, Replica, Spec
from instep._tensors import packing
from instep._tensors.kinds import dtype_named
from instep._torch.ddp import steps_an_optimizer


def check_hook(hook: Any) -> None:
    """Stock DDP's checks, in its words, less its demand that bfloat16 needs NCCL."""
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
    """What a hook knows as `dist.GradBucket`, which Python cannot construct."""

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
        return packing.views(self._buffer, [parameter.shape for parameter in self._parameters])


class HookReducer:
    def __init__(
        self, group: Group, replica: Replica, state: Any, hook: Callable[..., Any], caps: Sequence[int]
    ) -> None:
        self._group, self._replica, self._state, self._hook, self._caps = group, replica, state, hook, caps
        self._specs: Sequence[Spec] = ()
        self._buckets: list[list[Spec]] = []

    def __call__(self, agreed: Sequence[Spec], gradients: dict[str, Tensor]) -> None:
        placed = {spec.name for bucket in self._buckets for spec in bucket}
        if self._specs != agreed or not gradients.keys() <= placed:
            self._lay_out(agreed, list(gradients))
        parameters = self._replica.named_parameters()
        for index, specs in enumerate(self._buckets):
            members = [parameters[spec.name] for spec in specs]
            flat = members[0].new_zeros(sum(member.numel() for member in members), dtype=dtype_named(specs[0].dtype))
            bucket = GradBucket(index, index == len(self._buckets) - 1, members, flat)
            for spec, view in zip(specs, bucket.gradients(), strict=True):
                if spec.name in gradients:
                    view.copy_(gradients[spec.name])
            bucket.set_buffer(self._result(self._hook(self._state, bucket), flat.device))
            for spec, view in zip(specs, bucket.gradients(), strict=True):
                if spec.name in gradients:
                    gradients[spec.name].copy_(view)

    def _result(self, future: Any, device: torch.device) -> Tensor:
        if not hasattr(future, "add_done_callback"):
            kind = type(future).__name__
            raise RuntimeError(f"Communication hook: callback must return a torch.futures.Future, but got {kind}")
        link = self._group.transport.link
        result = future.wait() if link is None else link.wait_for(future, device)
        return (result[0] if isinstance(result, list | tuple) else result).reshape(-1)  # type: ignore[no-any-return]

    def _lay_out(self, agreed: Sequence[Spec], reached: list[str]) -> None:
        """Last parameter first, which is about the order in which stock DDP ends up."""
        root, parameters = self._replica.scan.root(), self._replica.named_parameters()
        names = {id(parameter): name for name, parameter in parameters.items()}
        trained = [names[id(p)] for p in (root.parameters() if root else ()) if p.requires_grad and id(p) in names]
        everyones = [name for theirs in self._group.transport.control.gather(trained[::-1]) for name in theirs]
        self._specs, self._buckets = agreed, []
        specs = {spec.name: spec for spec in self._specs if spec.shape is not None}
        filling: dict[tuple[str, str], tuple[list[Spec], int]] = {}
        for spec in (specs[name] for name in dict.fromkeys([*everyones, *reached]) if name in specs):
            bucket, room = filling.pop((spec.place, spec.dtype), ([], 0))
            if not bucket:
                room = self._caps[min(len(self._buckets), len(self._caps) - 1)]
                self._buckets.append(bucket)
            bucket.append(spec)
            if room > spec.nbytes:
                filling[spec.place, spec.dtype] = bucket, room - spec.nbytes

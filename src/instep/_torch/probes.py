"""Shows, at the first `replicate`, that torch behaves as instep reads it. Each of these could fail in silence."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from instep._torch.optim import in_nested_step, in_own_step, only_global_hook
from instep._torch.requirements import refuse_torch
from instep._torch.tensors import identities, in_functional_call, versions


def probe_observations() -> None:
    with torch.inference_mode(False):
        if not _sees_writes():
            refuse_torch("does not show when a gradient is written or replaced")
        if _nesting_of_steps() != [(False, False), (True, False), (False, False), (True, True)]:
            refuse_torch("does not show when an optimizer steps, or steps inside another")
        if _Asker()() or not torch.func.functional_call(_Asker(), {}, ()):
            refuse_torch("does not show when functional_call has lent a module other tensors")


def _sees_writes() -> bool:
    parameter = nn.Parameter(torch.zeros(1, device="cpu"))
    parameter.grad = torch.zeros_like(parameter)
    (identity,), (version,) = identities([parameter.grad]), versions([parameter.grad])
    parameter.grad[0] = 1
    if identities([parameter.grad])[0] is not identity or versions([parameter.grad]) == [version]:
        return False
    parameter.grad = None
    parameter.grad = torch.zeros_like(parameter)
    return identities([parameter.grad])[0] is not identity


def _nesting_of_steps() -> list[tuple[bool, bool]]:
    class Outer(Optimizer):
        def step(self, inner: Any = None) -> Any:
            return inner and inner.step()

    seen: list[tuple[bool, bool]] = []
    outer, inner = (Outer([torch.zeros(1, device="cpu")], {}) for _ in range(2))
    with only_global_hook(lambda optimizer, *_: seen.append((in_nested_step(), in_own_step(optimizer)))):
        outer.step(inner)
        outer.step(outer)
    return seen


class _Asker(nn.Module):
    def forward(self) -> bool:
        return in_functional_call()

"""Shows, at the first `replicate`, that torch behaves as instep reads it. Each of these could fail in silence."""

from __future__ import annotations

from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from instep._torch.optim import in_nested_step
from instep._torch.requirements import refuse_torch
from instep._torch.tensors import identities, in_functional_call, versions


def probe_observations() -> None:
    with torch.inference_mode(False):
        if not _sees_writes():
            refuse_torch("does not show when a gradient is written or replaced")
        if _nesting_of_steps() != [False, True]:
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


def _nesting_of_steps() -> list[bool]:
    class Outer(Optimizer):
        def step(self, inner: Any = None) -> Any:
            return inner and inner.step()

    seen: list[bool] = []
    outer, inner = (Outer([torch.zeros(1, device="cpu")], {}) for _ in range(2))
    hooks = {0: lambda *_: seen.append(in_nested_step())}
    # The user's own global hooks must not hear of these steps.
    with (
        mock.patch.dict(_global_optimizer_pre_hooks, hooks, True),
        mock.patch.dict(_global_optimizer_post_hooks, (), True),
    ):
        outer.step(inner)
    return seen


class _Asker(nn.Module):
    def forward(self) -> bool:
        return in_functional_call()

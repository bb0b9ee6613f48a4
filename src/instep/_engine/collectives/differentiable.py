"""A sum over the ranks through which gradients flow."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from instep._engine.collectives.checked import sum_tensors
from instep._engine.group import ReplicaGroup
from instep._engine.runtime import runtime
from instep._torch.autograd import apply_function


class SumOverRanks(torch.autograd.Function):
    """Sums a tensor over the ranks. Every rank's loss depends on every rank's term, so the gradients are summed too.

    `dummy_leaf` gives the sum a graph on a rank whose own term has none, so that this rank joins the backward pass.
    """

    @staticmethod
    def forward(context: Any, term: Tensor, dummy_leaf: Tensor | None, group: ReplicaGroup, doing: str) -> Tensor:
        context.group, context.doing = group, doing
        if any(context.needs_input_grad):
            runtime.diagnostics.same_seed.mark_loss_as_shared()
        return sum_tensors(group, term, doing)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        total = sum_of_gradients(gradient, context.group, context.doing)
        return total if context.needs_input_grad[0] else None, None, None, None


def sum_of_gradients(gradient: Tensor, group: ReplicaGroup, doing: str) -> Tensor:
    """Sum all ranks' gradients of a result that they share. The sum can be differentiated again."""
    return apply_function(SumOverRanks, gradient, None, group, f"the backward pass of {doing}")

"""Adds up the gradients of those tensors in `inputs=` that are in no replicated model."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from instep._engine.runtime import runtime
from instep._parts.loop_end import LoopEnd
from instep._tensors.kinds import dtype_name
from instep._utils.errors import MismatchError, rank_table


class UnreplicatedInputs:
    """Collects the gradients.

    `.grad` stays as the batch found it until `finish`, so a part that fails spoils nothing.
    """

    def __init__(self, inputs: Sequence[object]) -> None:
        tensors = {id(each): each for each in inputs if isinstance(each, Tensor)}
        unknown = frozenset(tensors).difference(*(replica.scan.ids for replica in runtime.replicas()))
        self._tensors = (
            runtime.not_local_on_purpose([tensors[key] for key in tensors if key in unknown]) if unknown else []
        )
        self._terms: list[list[Tensor | None]] = [[] for _ in self._tensors]
        self._totals: list[Tensor | None] = []

    def __bool__(self) -> bool:
        return bool(self._tensors)

    def set_aside(self) -> list[Tensor | None]:
        """Clear `.grad` before a part's backward pass, and return what it held."""
        earlier = [_gradient_of(each) for each in self._tensors]
        for each in self._tensors:
            each.grad = None
        return earlier

    @torch.no_grad()
    def collect(self, earlier: list[Tensor | None], keeps_terms: bool) -> None:
        """Take a part's gradients, and put back the `earlier` ones. `bitwise` adds the terms in an order of its own."""
        for tensor, before, terms in zip(self._tensors, earlier, self._terms, strict=True):
            gradient, tensor.grad = _gradient_of(tensor), before
            if keeps_terms or not terms or terms[0] is None:
                own = None if gradient is None else gradient.to_dense().clone()
                terms[:] = [*terms, own] if keeps_terms else [own]
            elif gradient is not None:
                terms[0] += gradient

    def add_up(self, end: LoopEnd) -> None:
        """Sum the gradients over all ranks' parts. Collective."""
        shapes = [f"{list(each.shape)}, {dtype_name(each.dtype)}" for each in self._tensors]
        with end.group.collective_scope():
            own = [shapes, [any(term is not None for term in terms) for terms in self._terms]]
            reports = end.group.control.gather_by_rank(own)
            if any(theirs != shapes for theirs, _ in reports.values()):
                table = rank_table({rank: ["; ".join(theirs)] for rank, (theirs, _) in reports.items()})
                raise MismatchError(f"the ranks pass different tensors in inputs=.\n{table}\nPass the same on all.")
            are_reached = map(any, zip(*(flags for _, flags in reports.values()), strict=True))
            self._totals = [
                end.summation.add_up(end.exchange.transport, terms, torch.zeros_like(tensor)) if is_reached else None
                for tensor, terms, is_reached in zip(self._tensors, self._terms, are_reached, strict=True)
            ]

    @torch.no_grad()
    def finish(self) -> None:
        for tensor, total in zip(self._tensors, self._totals, strict=False):
            if total is not None:
                tensor.grad = total if (earlier := _gradient_of(tensor)) is None else earlier.add_(total)


def _gradient_of(tensor: Tensor) -> Tensor | None:
    if tensor.requires_grad and not tensor.is_leaf:
        tensor.retain_grad()  # as `Tensor.backward` does for its inputs
    return tensor.grad

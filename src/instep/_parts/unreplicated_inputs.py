"""Adds up the gradients of those tensors in `inputs=` that are in no replicated model."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from instep._engine.runtime import runtime
from instep._parts.loop_end import LoopEnd
from instep._tensors.kinds import dtype_name
from instep._utils.errors import MismatchError, rank_table


class LooseInputs:
    """Their `.grad` stays as the batch found it until `finish`, so a failed part spoils nothing."""

    def __init__(self, inputs: Sequence[object]) -> None:
        loose = {id(each): each for each in inputs if isinstance(each, Tensor)}
        unknown = frozenset(loose).difference(*(replica.scan.ids for replica in runtime.replicas()))
        self._tensors = runtime.not_local_on_purpose([loose[key] for key in loose if key in unknown]) if unknown else []
        self._terms: list[list[Tensor | None]] = [[] for _ in self._tensors]
        self._totals: list[Tensor | None] = []

    def __bool__(self) -> bool:
        return bool(self._tensors)

    def set_aside(self) -> list[Tensor | None]:
        """Call this before a part's backward pass."""
        earlier = [_gradient_of(each) for each in self._tensors]
        for each in self._tensors:
            each.grad = None
        return earlier

    @torch.no_grad()
    def take_part(self, earlier: list[Tensor | None], keeps_apart: bool) -> None:
        """`bitwise` adds the parts in an order of its own, and so `keeps_apart` their gradients."""
        for tensor, before, terms in zip(self._tensors, earlier, self._terms, strict=True):
            gradient, tensor.grad = _gradient_of(tensor), before
            if keeps_apart or not terms or terms[0] is None:
                own = None if gradient is None else gradient.to_dense().clone()
                terms[:] = [*terms, own] if keeps_apart else [own]
            elif gradient is not None:
                terms[0] += gradient

    def add_up(self, ended: LoopEnd) -> None:
        forms = [f"{list(each.shape)}, {dtype_name(each.dtype)}" for each in self._tensors]
        with ended.group.collective_scope():
            own = [forms, [any(term is not None for term in terms) for terms in self._terms]]
            reports = ended.group.control.gather_by_rank(own)
            if any(theirs != forms for theirs, _ in reports.values()):
                table = rank_table({rank: ["; ".join(theirs)] for rank, (theirs, _) in reports.items()})
                raise MismatchError(f"the ranks pass different tensors in inputs=.\n{table}\nPass the same on all.")
            are_reached = map(any, zip(*(flags for _, flags in reports.values()), strict=True))
            self._totals = [
                ended.summation.add_up(ended.exchange.transport, terms, torch.zeros_like(tensor))
                if is_reached
                else None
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

"""Norm layers that run again in the backward pass of `batch.map`'s result, as activation checkpointing has them do.

One process updates their statistics a second time, from the last part to the first. So the ranks' updates are set
aside and applied in that order, when backward has ended or has come to the results of an earlier `batch.map`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from instep._engine.group import ReplicaGroup
from instep._engine.model.gradient_state import TensorVersions
from instep._parts.buffers.norms import Statistics
from instep._parts.summation import Summation
from instep._protocol.sync_points import SyncReason
from instep._torch.autograd import call_after_backward, graph_task


class _InBackward(Statistics):
    def __init__(self, forward: Statistics) -> None:
        super().__init__(forward.layers)
        self._ran_in_parts = forward.calls_of_all_ranks > 0

    def _constants(self, values: list[Tensor]) -> tuple[Tensor, ...]:
        """A layer that ran outside the parts is recomputed alike on all ranks. It counts once, as a synced one does."""
        kept, is_even, are_synced, *rest = super()._constants(values)
        return kept * self._ran_in_parts, is_even & self._ran_in_parts, are_synced | ~self._ran_in_parts, *rest

    def _may_have_run(self, counters: list[Tensor]) -> bool:
        """A compiled or captured backward pass updates no statistics, so the values need not be waited for."""
        return not self._stamps.matches(TensorVersions.of(counters))

    def _calls_after(self, rank: int, calls: Tensor) -> Tensor:
        return calls[:rank].sum(0)


class RecomputedNorms:
    """Those of one pass of `batch.map`."""

    _latest: ClassVar[RecomputedNorms | None] = None

    def __init__(self, group: ReplicaGroup, forward: Sequence[Statistics]) -> None:
        self._group, self._forward = group, forward if group.control.size > 1 else ()
        self._watched: list[_InBackward] = []
        self._task = -1

    def begin(self) -> None:
        """Call this when backward comes to any result of the pass. Collective."""
        latest, task = RecomputedNorms._latest, graph_task()
        if not self._forward or (latest is self and self._task == task):
            return
        if latest is not None and latest._task == task:
            latest._apply()
        elif latest is not None:  # its backward pass has failed
            latest._stop_watching()
        with torch.no_grad():
            self._watched, self._task, RecomputedNorms._latest = list(map(_InBackward, self._forward)), task, self
        call_after_backward(self._apply)

    def _stop_watching(self) -> list[_InBackward]:
        watched, self._watched, RecomputedNorms._latest = self._watched, [], None
        for each in watched:
            each.close()
        return watched

    def _apply(self) -> None:
        if RecomputedNorms._latest is not self:
            return
        watched, doing = self._stop_watching(), "the norm layers in the backward pass of batch.map"
        with torch.no_grad(), self._group.collective_scope():
            for each in watched:
                each.note_part()
            exchange = self._group.barrier(
                SyncReason.COLLECTIVE, doing, doing, flag=any(each.have_run for each in watched)
            )
            for each in watched if exchange.decision.reduced.flag else ():
                each.apply(exchange.transport, Summation())

"""Handles norm layers that activation checkpointing runs again, in the backward pass of `batch.map`'s result.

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
from instep._parts.buffers.norms import NormSettings, NormUpdates
from instep._parts.summation import Summation
from instep._protocol.sync_points import SyncReason
from instep._torch.autograd import call_after_backward, graph_task_id


class _BackwardNormUpdates(NormUpdates):
    """The updates of a backward pass, in which all of a rank's calls count as one part."""

    def __init__(self, forward: NormUpdates) -> None:
        super().__init__(forward.layers)
        self._ran_in_parts = forward.calls_of_all_ranks > 0

    def _settings(self, statistics: list[Tensor]) -> NormSettings:
        # A layer that ran outside the parts is recomputed alike on all ranks. It counts once, as a synced one does.
        settings = super()._settings(statistics)
        return settings._replace(
            decay=settings.decay * self._ran_in_parts,
            is_cumulative=settings.is_cumulative & self._ran_in_parts,
            is_synced=settings.is_synced | ~self._ran_in_parts,
        )

    def _may_have_run(self, counters: list[Tensor]) -> bool:
        # A compiled or captured backward pass updates no statistics, so the versions are enough.
        return not self._counter_versions.matches(TensorVersions.of(counters))

    def _calls_of_later_ranks(self, rank: int, calls_by_rank: Tensor) -> Tensor:
        return calls_by_rank[:rank].sum(0)


class RecomputedNorms:
    """Watches the norm layers of one call of `batch.map` during the backward pass of its results."""

    _active: ClassVar[RecomputedNorms | None] = None  # only one call's layers are watched at a time

    def __init__(self, group: ReplicaGroup, forward: Sequence[NormUpdates]) -> None:
        self._group, self._forward = group, forward if group.control.world_size > 1 else ()
        self._watched: list[_BackwardNormUpdates] = []
        self._graph_task = -1

    def begin(self) -> None:
        """Start to watch, when backward comes to any result of the call. Collective."""
        active, task = RecomputedNorms._active, graph_task_id()
        if not self._forward or (active is self and self._graph_task == task):
            return
        if active is not None and active._graph_task == task:
            active._apply()
        elif active is not None:  # its backward pass has failed
            active._stop_watching()
        with torch.no_grad():
            self._watched = list(map(_BackwardNormUpdates, self._forward))
        self._graph_task, RecomputedNorms._active = task, self
        call_after_backward(self._apply)

    def _stop_watching(self) -> list[_BackwardNormUpdates]:
        watched, self._watched, RecomputedNorms._active = self._watched, [], None
        for norms in watched:
            norms.close()
        return watched

    def _apply(self) -> None:
        if RecomputedNorms._active is not self:
            return
        watched, doing = self._stop_watching(), "the norm layers in the backward pass of batch.map"
        with torch.no_grad(), self._group.collective_scope():
            for norms in watched:
                norms.end_part()
            have_run = any(norms.have_run for norms in watched)
            exchange = self._group.barrier(SyncReason.COLLECTIVE, doing, doing, flag=have_run)
            if exchange.decision.reduced.flag:
                for norms in watched:
                    norms.apply(exchange.transport, Summation())

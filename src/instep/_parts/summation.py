"""How the results of a loop's parts are added up. `bitwise=True` replaces this class by a subclass."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from instep._engine.collectives.sums import sum_over_ranks
from instep._engine.managed_model import ManagedModel
from instep._engine.model.gradient_state import GradientSnapshot
from instep._protocol.masks import ModelMask
from instep._transport.connect import Transport


class Summation:
    """Lets autograd add up a rank's parts, and an all-reduce add up the ranks, in any order."""

    is_exact = False

    def begin(self, models: Sequence[ManagedModel], others: Sequence[ManagedModel]) -> None:
        """Called before the first part. `others` are the models of other process groups."""

    def end_part(self) -> None:
        """Called after each part."""

    def end_parts(self) -> None:
        """Called after this rank's last part, before the header exchange."""

    def replace_all_reduce(
        self, transport: Transport, model: ManagedModel, now: GradientSnapshot, wanted: ModelMask
    ) -> None:
        """Call `add_gradients`. If one of its collectives is aborted, the weights stay good, as after an all-reduce."""
        with transport.bringing_no_model_state():
            self.add_gradients(transport, model, now, wanted)

    def add_gradients(
        self, transport: Transport, model: ManagedModel, now: GradientSnapshot, wanted: ModelMask
    ) -> None:
        """Sum a model's gradients over the ranks, in place of the all-reduce. Called only if `is_exact`."""

    def close(self, is_done: bool) -> None:
        """Called when the loop has ended, or has failed."""

    def add_up(self, transport: Transport, rows: Sequence[Tensor | None], zeros: Tensor) -> Tensor:
        """Sum a tensor like `zeros` for each part of the batch, given this rank's. Call it after a header exchange."""
        own = [row for row in rows if row is not None]
        return sum_over_ranks(transport, functools.reduce(torch.add, own) if own else zeros)

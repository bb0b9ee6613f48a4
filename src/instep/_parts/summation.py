"""How the parts of one loop are added up. The engine knows `bitwise` only through this."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from instep._engine.collectives.sums import added_up
from instep._engine.managed_model import ManagedModel
from instep._engine.model.gradient_state import GradientSnapshot
from instep._protocol.masks import ModelMask
from instep._transport.connect import Transport


class Summation:
    """This one lets autograd add up a rank's parts, and the engine add up the ranks, in any order."""

    is_exact = False

    def begin(self, models: Sequence[ManagedModel], others: Sequence[ManagedModel]) -> None:
        """`others` are the models of other process groups."""

    def end_part(self) -> None:
        pass

    def end_parts(self) -> None:
        """This rank has run its last part, and is about to meet the others."""

    def add_gradients(
        self, transport: Transport, model: ManagedModel, now: GradientSnapshot, wanted: ModelMask
    ) -> None:
        """Take the place of the mean, in a loop that `is_exact`."""

    def close(self, is_done: bool) -> None:
        pass

    def add_up(self, transport: Transport, rows: Sequence[Tensor | None], zeros: Tensor) -> Tensor:
        """Add up a tensor like `zeros` for each part of the batch, given this rank's. The ranks have met."""
        own = [row for row in rows if row is not None]
        return added_up(transport, functools.reduce(torch.add, own) if own else zeros)

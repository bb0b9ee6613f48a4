"""Notices writes to a model's weights that no optimizer step made, where torch's version counters show them."""

from __future__ import annotations

from collections.abc import Sequence
from operator import ne

from torch import Tensor

from instep._protocol.masks import NOTHING, ModelMask
from instep._torch.tensors import versions


class WeightWrites:
    def __init__(self) -> None:
        self.written = NOTHING  # since the ranks last met
        self.written_in_backward = NOTHING  # ever, since the weights were copied
        self.wrote_in_last_backward = False
        self._versions: list[object] = []
        self._is_suspect = True  # so worth two more looks, before and after each backward
        self._stays_suspect = False  # after the next step

    def forget(self, parameters: Sequence[Tensor | None]) -> None:
        """The weights are other ones, or have just been copied."""
        self.written = self.written_in_backward = NOTHING
        self._versions, self._is_suspect = versions(parameters), True

    def observe(self, parameters: Sequence[Tensor | None]) -> ModelMask:
        before, self._versions = self._versions, versions(parameters)
        changed = NOTHING if before == self._versions else ModelMask.of(map(ne, before, self._versions))
        self.written |= changed
        if changed:
            self._is_suspect = self._stays_suspect = True
        return changed

    def begin_backward(self, parameters: Sequence[Tensor | None]) -> None:
        if self._is_suspect:
            self.observe(parameters)

    def end_backward(self, parameters: Sequence[Tensor | None]) -> None:
        changed = self.observe(parameters) if self._is_suspect else NOTHING
        self.written_in_backward |= changed
        self.wrote_in_last_backward = bool(changed)

    def after_sync(self) -> None:
        self.written, self.wrote_in_last_backward = NOTHING, False

    def after_step(self, parameters: Sequence[Tensor | None]) -> None:
        self._versions, self._is_suspect, self._stays_suspect = versions(parameters), self._stays_suspect, False

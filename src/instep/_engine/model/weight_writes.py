"""Detects writes to a model's weights outside an optimizer step, by torch's version counters.

The drift check uses this to choose which weights to compare, and to explain a difference.
"""

from __future__ import annotations

from collections.abc import Sequence
from operator import ne

from torch import Tensor

from instep._protocol.masks import NOTHING, ModelMask
from instep._torch.tensors import versions


class WeightWrites:
    """The weights of one model that have been written outside a step.

    The counters are read at every step. To tell whether a backward pass wrote, they must be read before and after that
    too. Most scripts never write, so this is done only until the first step, and for a while after each write.
    """

    def __init__(self) -> None:
        self.written = NOTHING  # since the last gradient sync
        self.written_in_backward = NOTHING  # in any backward pass since the weights were last broadcast
        self.wrote_in_last_backward = False
        self._versions: list[object] = []
        self._checks_backward = True
        self._written_since_step = False

    def reset(self, parameters: Sequence[Tensor | None]) -> None:
        """Forget all writes, because the model has other parameters now, or they have just been broadcast."""
        self.written = self.written_in_backward = NOTHING
        self._versions, self._checks_backward = versions(parameters), True

    def observe(self, parameters: Sequence[Tensor | None]) -> ModelMask:
        """Record and return the weights that have been written since their counters were last read."""
        before, self._versions = self._versions, versions(parameters)
        changed = NOTHING if before == self._versions else ModelMask.of(map(ne, before, self._versions))
        self.written |= changed
        if changed:
            self._checks_backward = self._written_since_step = True
        return changed

    def begin_backward(self, parameters: Sequence[Tensor | None]) -> None:
        if self._checks_backward:
            self.observe(parameters)

    def end_backward(self, parameters: Sequence[Tensor | None]) -> None:
        changed = self.observe(parameters) if self._checks_backward else NOTHING
        self.written_in_backward |= changed
        self.wrote_in_last_backward = bool(changed)

    def after_sync(self) -> None:
        self.written, self.wrote_in_last_backward = NOTHING, False

    def after_step(self, parameters: Sequence[Tensor | None]) -> None:
        self._versions = versions(parameters)  # the optimizer's own writes do not count
        self._checks_backward, self._written_since_step = self._written_since_step, False

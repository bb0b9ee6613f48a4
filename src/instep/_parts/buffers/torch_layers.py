"""Combines the parts' changes to the buffers of torch's observers, fake quantisers and spectral norms."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from instep._engine.buffers.torch_layers import Combine, Values
from instep._parts.buffers.slot import Slot


class TorchLayer:
    def __init__(self, layer: nn.Module, slots: Mapping[str, Slot], combine: Combine) -> None:
        self._layer, self._slots, self._combine = layer, slots, combine
        self.notes: list[Values] = []

    @property
    def was_written(self) -> bool:
        return any(slot.was_written for slot in self._slots.values())

    def buffers(self) -> list[Tensor]:
        return [buffer for slot in self._slots.values() for buffer in slot.buffers()]

    def note_part(self, weight: float) -> None:
        self.notes.append({key: slot.take() for key, slot in self._slots.items()})

    def apply(self, notes: Sequence[Any], is_shared: bool) -> None:
        found = {key: slot.present() for key, slot in self._slots.items()}
        # A layer for each channel gets its shape at its first call. A part that left the old shape did not reach it.
        resized = [note for note in notes if any(note[key].shape != found[key].shape for key in found)]
        for key, value in self._combine(self._layer, found, resized or notes).items():
            self._slots[key].set(value.to(found[key].device))

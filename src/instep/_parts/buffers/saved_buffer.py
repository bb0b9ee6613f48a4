"""Restores a buffer after a part has written it in place, resized it or assigned another tensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from instep._engine.buffers.kinds import BufferLocation
from instep._torch.tensors import is_held_by_graph_or_view, versions


class SavedBuffer:
    """A buffer, with a copy of the value that it had when the loop began. A tied buffer has several locations."""

    def __init__(self, locations: Sequence[BufferLocation]) -> None:
        self._entries: list[tuple[Any, str]] = [(location.table(), location.key) for location in locations]
        self._tensor = self.current()
        self._has_views = is_held_by_graph_or_view(self._tensor)
        self._version = versions([self._tensor])
        self.start = self._tensor.detach().clone()
        self.was_written = False  # by any part, other than through `.data`

    def current(self) -> Tensor:
        table, key = self._entries[0]
        tensor: Tensor = table[key]
        return tensor

    def tensors(self) -> list[Tensor]:
        """Return what each of the locations holds now."""
        return [table[key] for table, key in self._entries if table[key] is not None]

    def take_and_restore(self) -> Tensor:
        """Return the value that a part has left, and restore the saved one."""
        left = next((table[key] for table, key in self._entries if table[key] is not self._tensor), self._tensor)
        is_written = versions([self._tensor]) != self._version
        self.was_written |= is_written or left is not self._tensor
        value = (self.start if left is None else left).detach().clone()
        self._write(self.start, keeps_tensor=not is_written)
        return value

    def set(self, value: Tensor) -> None:
        self._tensor = self.current()
        self._write(value, keeps_tensor=False)

    def _write(self, value: Tensor, keeps_tensor: bool) -> None:
        if not keeps_tensor and is_held_by_graph_or_view(self._tensor) and not self._has_views:
            self._tensor = value.clone()  # a graph that waits for its backward pass needs the values that it saw
        elif (self._tensor.shape, self._tensor.dtype) == (value.shape, value.dtype):
            self._tensor.data.copy_(value)
        else:
            self._tensor.data = value.clone()
        self._version = versions([self._tensor])
        for table, key in self._entries:
            table[key] = self._tensor

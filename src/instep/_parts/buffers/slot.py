"""One buffer that a part may write in place, resize or assign anew."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from instep._torch.tensors import is_held_by_torch, versions

Place = tuple[Any, str]  # a module's table of buffers, and a key in it


class Slot:
    """A tied buffer has several places."""

    def __init__(self, places: Sequence[Place]) -> None:
        self._places = places
        self._tensor = self._now()
        self._has_views = is_held_by_torch(self._tensor)
        self._version = versions([self._tensor])
        self.found = self._tensor.detach().clone()
        self.was_written = False  # as far as torch shows

    def _now(self) -> Tensor:
        table, key = self._places[0]
        tensor: Tensor = table[key]
        return tensor

    def present(self) -> Tensor:
        return self._now().detach()

    def buffers(self) -> list[Tensor]:
        """List what its places hold now."""
        return [table[key] for table, key in self._places if table[key] is not None]

    def take(self) -> Tensor:
        """Give what a part has left, and put back what the batch found."""
        left = next((table[key] for table, key in self._places if table[key] is not self._tensor), self._tensor)
        is_written = versions([self._tensor]) != self._version
        self.was_written |= is_written or left is not self._tensor
        value = (self.found if left is None else left).detach().clone()
        self._put(self.found, keeps_memory=not is_written)
        return value

    def set(self, value: Tensor) -> None:
        self._tensor = self._now()
        self._put(value, keeps_memory=False)

    def _put(self, value: Tensor, keeps_memory: bool) -> None:
        if not keeps_memory and is_held_by_torch(self._tensor) and not self._has_views:
            self._tensor = value.clone()  # a graph that waits for its backward pass needs the values that it saw
        elif (self._tensor.shape, self._tensor.dtype) == (value.shape, value.dtype):
            self._tensor.data.copy_(value)
        else:
            self._tensor.data = value.clone()
        self._version = versions([self._tensor])
        for table, key in self._places:
            table[key] = self._tensor

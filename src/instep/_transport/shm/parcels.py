"""What one rank puts in its outbox at a turn, and the others take out, when each sends tensors of its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from instep._tensors.packing import Pack


class Piece(NamedTuple):
    """Part of a large tensor."""

    position: int
    start: int
    length: int

    def _of(self, tensors: Sequence[Tensor]) -> Tensor:
        return tensors[self.position].view(-1)[self.start : self.start + self.length]

    def put(self, tensors: Sequence[Tensor], box: Tensor) -> None:
        box[: self.length] = self._of(tensors)

    def take(self, tensors: Sequence[Tensor], box: Tensor) -> None:
        self._of(tensors).copy_(box[: self.length])


class Packed(NamedTuple):
    """Several small tensors."""

    pick: Callable[[Sequence[Tensor]], Sequence[Tensor]]
    pack: Pack

    def put(self, tensors: Sequence[Tensor], box: Tensor) -> None:
        self.pack.load(self.pick(tensors))
        box[: len(self.pack.flat)] = self.pack.flat

    def take(self, tensors: Sequence[Tensor], box: Tensor) -> None:
        self.pack.flat.copy_(box[: len(self.pack.flat)])
        self.pack.store(self.pick(tensors))


Parcel = Piece | Packed

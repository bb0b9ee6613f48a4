"""What the engine needs from a way of moving tensors between ranks."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# Replaces each tensor, in place, by its sum over the ranks, divided by 1 or, for their mean, by their number.
# Each term is divided before the sum, so that half precision does not overflow.
Averager = Callable[[Sequence[Tensor], int], None]
# Waits for a mean that was started, and writes it to each tensor that is not None.
Finish = Callable[[Sequence[Tensor | None]], None]
# Overwrites each contiguous tensor with that of the rank that owns it.
Publisher = Callable[[Sequence[Tensor]], None]
# Adds up all ranks' terms, which come in the order of the ranks. It may write to them.
Add = Callable[[Sequence[Tensor]], Tensor]


class Vector(NamedTuple):
    """A sum to be made."""

    terms: list[Tensor]  # this rank's
    total: Tensor  # which may be one of them
    when_done: Callable[[], None]


class Data(ABC):
    """All methods are collective, and give every rank the same bits."""

    @abstractmethod
    def averager(self, shapes: Sequence[torch.Size], dtype: torch.dtype, device: torch.device) -> Averager:
        """Prepare to average such tensors, any number of times. This call alone is local.

        They travel as `dtype`, which may be narrower than their own.
        """

    @abstractmethod
    def publisher(
        self, shapes: Sequence[torch.Size], dtype: torch.dtype, device: torch.device, owners: Sequence[int]
    ) -> Publisher:
        """Do as `averager`, for tensors of which one rank each has the new value."""

    @abstractmethod
    def add_in_order(self, vectors: Iterable[Vector], counts: Sequence[int], add: Add) -> None:
        """Make sums in an order of the caller's, all on one device. `counts` has each rank's number of terms."""

    @abstractmethod
    def broadcast(self, tensors: Sequence[Tensor], source: int) -> None:
        """Overwrite dense tensors, of any dtypes, devices and strides, with the source rank's."""

    @abstractmethod
    def send(self, tensors: Sequence[Tensor], source: int, target: int) -> None:
        """Do as `broadcast`, for tensors on the CPU. Only the two ranks call it, and one of them is the first."""

    @abstractmethod
    def all_gather(self, tensor: Tensor) -> Tensor:
        """Gather all ranks' tensors, stacked."""


class Alone(Data):
    """One rank, so that a script under plain `python` takes the same path as on many."""

    def averager(self, shapes: Sequence[torch.Size], dtype: torch.dtype, device: torch.device) -> Averager:
        return lambda tensors, divisor: None

    def publisher(
        self, shapes: Sequence[torch.Size], dtype: torch.dtype, device: torch.device, owners: Sequence[int]
    ) -> Publisher:
        return lambda tensors: None

    def add_in_order(self, vectors: Iterable[Vector], counts: Sequence[int], add: Add) -> None:
        for terms, total, when_done in vectors:
            total.copy_(add(terms))
            when_done()

    def broadcast(self, tensors: Sequence[Tensor], source: int) -> None:
        pass

    def send(self, tensors: Sequence[Tensor], source: int, target: int) -> None:
        raise ValueError("a lone rank has nobody to send to")

    def all_gather(self, tensor: Tensor) -> Tensor:
        return tensor[None]

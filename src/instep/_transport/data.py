"""The data plane: the collectives on tensors that every transport provides."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# Replaces each tensor, in place, by its sum over the ranks, divided by 1 or, for their mean, by their number.
# Each term is divided before the sum, so that half precision does not overflow.
AllReduceFn = Callable[[Sequence[Tensor], int], None]
# Waits for an all-reduce that was started, and writes its result to each tensor that is not None.
FinishFn = Callable[[Sequence[Tensor | None]], None]
# Overwrites each contiguous tensor with its value on the rank that owns it.
OwnerBroadcastFn = Callable[[Sequence[Tensor]], None]
# Returns the sum of all ranks' terms, which come in the order of the ranks. It may overwrite the terms.
AddFn = Callable[[Sequence[Tensor]], Tensor]


class OrderedSum(NamedTuple):
    """One sum that `add_in_order` is to compute, of vectors of one length."""

    terms: list[Tensor]  # this rank's
    total: Tensor  # receives the result, and may be one of the terms
    when_done: Callable[[], None]


class DataPlane(ABC):
    """Collectives on tensors. Every rank gets bit for bit the same result."""

    spans_hosts = False  # whether the ranks are on more than one

    @abstractmethod
    def prepare_all_reduce(self, shapes: Sequence[torch.Size], dtype: torch.dtype, device: torch.device) -> AllReduceFn:
        """Return a function that all-reduces tensors of these shapes, any number of times. This call is local.

        The tensors are sent as `dtype`, which may be narrower than their own.
        """

    @abstractmethod
    def prepare_owner_broadcast(
        self, shapes: Sequence[torch.Size], dtype: torch.dtype, device: torch.device, owners: Sequence[int]
    ) -> OwnerBroadcastFn:
        """Return a function that broadcasts each tensor from its rank in `owners`. This call is local."""

    @abstractmethod
    def add_in_order(self, sums: Iterable[OrderedSum], counts: Sequence[int], add: AddFn) -> None:
        """Compute sums over the ranks with `add`, so that the caller decides the order of the additions.

        All sums are on one device. `counts` has each rank's number of terms.
        """

    @abstractmethod
    def broadcast(self, tensors: Sequence[Tensor], source: int) -> None:
        """Overwrite dense tensors, of any dtypes, devices and strides, with the source rank's."""

    @abstractmethod
    def send(self, tensors: Sequence[Tensor], source: int, target: int) -> None:
        """Copy CPU tensors from `source` to `target`. Only these two ranks call this, and one of them is rank 0."""

    @abstractmethod
    def all_gather(self, tensor: Tensor) -> Tensor:
        """Return all ranks' tensors, stacked along a new first dimension."""


class SingleRankDataPlane(DataPlane):
    """The data plane of a group of one rank. A script under plain `python` thus runs the same code as on many ranks."""

    def prepare_all_reduce(self, shapes: Sequence[torch.Size], dtype: torch.dtype, device: torch.device) -> AllReduceFn:
        return lambda tensors, divisor: None

    def prepare_owner_broadcast(
        self, shapes: Sequence[torch.Size], dtype: torch.dtype, device: torch.device, owners: Sequence[int]
    ) -> OwnerBroadcastFn:
        return lambda tensors: None

    def add_in_order(self, sums: Iterable[OrderedSum], counts: Sequence[int], add: AddFn) -> None:
        for terms, total, when_done in sums:
            total.copy_(add(terms))
            when_done()

    def broadcast(self, tensors: Sequence[Tensor], source: int) -> None:
        pass

    def send(self, tensors: Sequence[Tensor], source: int, target: int) -> None:
        raise ValueError("a lone rank has nobody to send to")

    def all_gather(self, tensor: Tensor) -> Tensor:
        return tensor[None]

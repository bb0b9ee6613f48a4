"""Shares data out among the ranks, and weighs their losses by how much of it they had."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils import data

from instep._api import coordinator_of
from instep._errors import ArgumentError, ArgumentTypeError
from instep._torch.autograd import applied, untraced

Sample = TypeVar("Sample", covariant=True)


class _Mean(torch.autograd.Function):
    """Has the value of the global mean, and passes this rank's share of the gradient to its total."""

    @staticmethod
    def forward(context: Any, total: Tensor, stand_in: Tensor | None, mean: Tensor, share: Tensor) -> Tensor:
        context.share = share
        return mean.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient * context.share if context.needs_input_grad[0] else None, None, None, None


@untraced
def global_mean(
    total: Tensor | float, count: Tensor | float, *, process_group: dist.ProcessGroup | None = None
) -> Tensor:
    """The sum of all ranks' totals over the sum of their counts, or zero if that is zero. Collective.

    Call `backward()` on it, and the averaged gradient is that of the mean over all ranks' items.
    """
    for name, value in (("total", total), ("count", count)):
        if not isinstance(value, Tensor | int | float):
            raise ArgumentTypeError(f"{name} is a {type(value).__name__}.\nPass a tensor or a number.")
    total = total if isinstance(total, Tensor) else torch.tensor(total, dtype=torch.float64)
    if isinstance(count, Tensor) and count.numel() != 1:
        raise ArgumentError(f"count has shape {list(count.shape)}.\nPass one number, such as mask.sum().")
    # A count on a GPU goes unchecked, since reading it would wait for the device.
    if (not isinstance(count, Tensor) or count.is_cpu) and not count >= 0:
        raise ArgumentError(f"count is {float(count)}.\nPass the number of this rank's items, which may be zero.")
    coordinator = coordinator_of(process_group, total.device.type)
    row = total.new_empty(total.numel() + 2, dtype=torch.float64)
    with torch.no_grad():
        row[:-2] = total.flatten()
        on_device = isinstance(count, Tensor) and not count.is_cpu
        row[-2].fill_(torch.as_tensor(count).reshape(()).to(row.device) if on_device else float(count))
        row[-1].fill_(total.requires_grad)
    sums = coordinator.gather_rows(row, f"instep.global_mean of {list(total.shape)} on {total.device.type}").sum(0)
    divisor = sums[-2].where(sums[-2] > 0, torch.inf)
    mean = (sums[:-2] / divisor).view(total.shape).to(total.dtype if total.is_floating_point() else torch.float64)
    # A rank with no items may have no graph. Its backward must still take part.
    stands_in = torch.is_grad_enabled() and not total.requires_grad and bool(sums[-1])
    share = coordinator.transport.size / divisor
    return applied(_Mean, total, coordinator.stand_in if stands_in else None, mean, share)


class DistributedSampler(data.DistributedSampler[Sample]):
    """Torch's sampler, with the same arguments and order, but each pass is a new epoch by itself.

    With `pad=False`, no sample is repeated to even out the ranks, so each is seen exactly once.
    """

    def __init__(
        self,
        dataset: data.Dataset[Any],
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        *,
        pad: bool = True,
    ) -> None:
        if not dist.is_initialized():  # `replicate` may not have started the group yet
            num_replicas = int(os.environ.get("WORLD_SIZE", 1)) if num_replicas is None else num_replicas
            rank = int(os.environ.get("RANK", 0)) if rank is None else rank
        super().__init__(dataset, num_replicas, rank, shuffle, seed, drop_last)
        self.pad = pad
        self._position = 0  # samples of `epoch` that have been handed out
        self._finished = False
        self._begun = False  # so that the next pass is another epoch
        self._resuming = False

    def __len__(self) -> int:
        if self.pad or self.drop_last:
            return self.num_samples
        return len(range(self.rank, len(self.dataset), self.num_replicas))  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Sample]:
        # A generator, since a DataLoader with workers makes an iterator that it never starts.
        if self._begun:
            self.epoch, self._resuming = self.epoch + 1, False
        start = self._position if self._resuming else 0
        self._position, self._finished, self._begun, self._resuming = start, False, True, False
        # Torch pads at the end, so cutting to length takes just the padding away.
        for index in list(super().__iter__())[start : len(self)]:
            self._position += 1
            yield index
        self._finished = True

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch. Choosing the one just loaded keeps the place in it."""
        if not (self._resuming and epoch == self.epoch):
            self._position, self._resuming = 0, False
        self.epoch, self._begun, self._finished = epoch, False, False

    def state_dict(self, consumed: int | None = None) -> dict[str, int]:
        """Where the pass stands. Workers read ahead, so with them pass the samples that this rank has `consumed`."""
        if consumed is not None and consumed < 0:
            raise ArgumentError(f"consumed is {consumed}.\nPass the samples of this epoch that this rank has used.")
        position = self._position if consumed is None else consumed
        return {
            "epoch": self.epoch,
            "position": position,
            "finished": self._finished and consumed is None,
            **self._order(),
        }

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """The next pass goes on from the saved place. Any rank's state serves all ranks."""
        if missing := {"epoch", "position", "finished", *self._order()} - state.keys():
            raise ArgumentError(f"the sampler's state lacks {sorted(missing)}.\nPass what state_dict() returned.")
        for key, value in self._order().items():
            if state[key] != value and state["position"] and not state["finished"]:
                raise ArgumentError(
                    f"the sampler's state was saved in mid-epoch with {key}={state[key]}, but it is {value} now.\n"
                    f"Restore that, or start the epoch again with set_epoch({state['epoch']})."
                )
        self.epoch, self._finished, self._resuming = state["epoch"], bool(state["finished"]), True
        self._position = self.num_samples if self._finished else state["position"]
        self._begun = self._finished

    def _order(self) -> dict[str, int]:
        """What a position means anything for."""
        size = len(self.dataset)  # type: ignore[arg-type]
        return {"num_replicas": self.num_replicas, "seed": self.seed, "shuffle": self.shuffle, "dataset_size": size}


DistributedSampler.__module__ = "instep"

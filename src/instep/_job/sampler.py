"""Shares data out among the ranks."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import torch.distributed as dist
from torch.utils import data

from instep._base.errors import ArgumentError

Sample = TypeVar("Sample", covariant=True)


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

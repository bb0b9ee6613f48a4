"""Shares data out among the ranks."""

from __future__ import annotations

import types
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import torch.distributed as dist
from torch.utils import data

from instep._data.sampler_iteration import Place, SamplerIteration
from instep._torch.loaders import reader_of
from instep._utils.errors import ArgumentError
from instep._utils.launchers import rank_and_size
from instep._utils.user_code import user_line

Sample = TypeVar("Sample", covariant=True)


class DistributedSampler(data.DistributedSampler[Sample]):
    """Torch's sampler, with the same arguments and order, but each pass is a new epoch by itself.

    A pass that is broken off before any training was a look, and changes nothing.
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
            own_rank, size = rank_and_size()
            num_replicas = size if num_replicas is None else num_replicas
            rank = own_rank if rank is None else rank
        self._place, self._line = Place(), user_line()
        self._pass: SamplerIteration | None = None  # the last that has handed out a sample
        super().__init__(dataset, num_replicas, rank, shuffle, seed, drop_last)
        self.pad = pad

    def __len__(self) -> int:
        if self.pad or self.drop_last:
            return self.num_samples
        return len(range(self.rank, len(self.dataset), self.num_replicas))  # type: ignore[arg-type]

    @property
    def epoch(self) -> int:
        return (self._standing() or self._place).epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        keeps_place = self._place.is_loaded and epoch == self._place.epoch and self._last_that_counts() is None
        self._place, self._pass = self._place._replace(finished=False) if keeps_place else Place(epoch), None

    def _standing(self) -> SamplerIteration | None:
        return self._pass.follows if self._pass is not None and self._pass.was_a_look else self._pass

    def _last_that_counts(self) -> SamplerIteration | None:
        last = self._standing()
        return last if last is None or last.counts else last.earlier

    def __iter__(self) -> Iterator[Sample]:
        # A generator, since a DataLoader with workers makes an iterator that it never starts.
        place, earlier = self._place, self._last_that_counts()
        moves_on = earlier is not None or place.finished
        epoch, span = (earlier or place).epoch + moves_on, range(0 if moves_on else place.position, len(self))
        size = self._order()["dataset_size"]
        title = f"the DistributedSampler of {size} samples from {self._line}{'' if self.shuffle else ', in order'}"
        is_even = self.pad or self.drop_last or not size % self.num_replicas
        this = SamplerIteration(title, self.num_replicas, span, epoch, earlier, reader_of(self))
        this.announce(self._standing(), self.shuffle, is_even)
        self._pass, is_exhausted = this, False
        settings: Any = types.SimpleNamespace(**vars(self), epoch=epoch)
        try:
            # Torch pads at the end, so cutting to length takes just the padding away.
            for index in list(data.DistributedSampler.__iter__(settings))[span.start : span.stop]:
                self._pass = this if self._place is place else self._pass
                this.hand_out()
                yield index
            is_exhausted = True
        finally:
            this.close(is_exhausted)

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch. Choosing the one just loaded keeps the place in it."""
        self.epoch = epoch

    def state_dict(self, consumed: int | None = None) -> dict[str, int]:
        """Say where the pass stands. Pass the samples that this rank has `consumed` if something else reads ahead."""
        last, fix = self._standing(), "Pass consumed=, with the number of this epoch's samples that this rank has used."
        position = consumed if consumed is not None else self._place.position if last is None else last.used()
        if position is None:
            raise ArgumentError(
                f"the loader's workers have read ahead, by a number of samples that is not known.\n{fix}"
            )
        if last is not None and last.is_last_batch(position):
            position = len(self) if position < len(self) else min(position, self.num_samples)
        if not 0 <= position <= self.num_samples:
            raise ArgumentError(f"consumed is {consumed}, but an epoch has {len(self)} samples on this rank.\n{fix}")
        finished = self._place.finished if last is None else last.is_exhausted and last.is_complete
        return {"epoch": self.epoch, "position": position, "finished": finished and consumed is None, **self._order()}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Go back to a saved place. The next pass goes on from the saved place. Any rank's state serves all ranks."""
        if missing := {"epoch", "position", "finished", *self._order()} - state.keys():
            raise ArgumentError(f"the sampler's state lacks {sorted(missing)}.\nPass what state_dict() returned.")
        differing = {key: value for key, value in self._order().items() if state[key] != value}
        finished, was_at_the_end = (
            bool(state["finished"]),
            state["position"] >= state["dataset_size"] // state["num_replicas"],
        )
        if state["position"] and not (finished or was_at_the_end):
            for key, value in differing.items():
                raise ArgumentError(
                    f"the sampler's state was saved in mid-epoch with {key}={state[key]}, but it is {value} now.\n"
                    f"Restore that, or start the epoch again with set_epoch({state['epoch']})."
                )
        position = self.num_samples if finished or (differing and state["position"]) else state["position"]
        self._place, self._pass = Place(state["epoch"], min(position, self.num_samples), True, finished), None

    def __getstate__(self) -> dict[str, Any]:
        """Leave the present pass out of a copy.

        A pass belongs to its process. A copy goes on with the next epoch, as this one would.
        """
        last = self._last_that_counts()
        place = self._place if last is None else Place(last.epoch, self.num_samples, finished=True)
        return vars(self) | {"_place": place, "_pass": None}

    def _order(self) -> dict[str, int]:
        """Give what a position means anything for."""
        size = len(self.dataset)  # type: ignore[arg-type]
        return {"num_replicas": self.num_replicas, "seed": self.seed, "shuffle": self.shuffle, "dataset_size": size}


DistributedSampler.__module__ = "instep"

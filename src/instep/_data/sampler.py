"""`DistributedSampler`, which gives each rank its samples, advances its epoch by itself, and resumes in mid-epoch."""

from __future__ import annotations

import types
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist
from torch.utils import data

from instep._data.sampler_iteration import SamplerIteration
from instep._torch.loaders import find_loader_progress
from instep._utils.errors import ArgumentError
from instep._utils.launchers import rank_and_world_size
from instep._utils.user_code import user_line

Sample = TypeVar("Sample", covariant=True)


class _StartingPoint(NamedTuple):
    """Where the first iteration begins. `set_epoch` and `load_state_dict` make a new one."""

    epoch: int = 0
    position: int = 0
    is_loaded: bool = False
    finished: bool = False  # so the first iteration is the epoch after this one


class DistributedSampler(data.DistributedSampler[Sample]):
    """Torch's `DistributedSampler` with the same order, but it needs no `set_epoch`, and resumes in mid-epoch.

    Use it with a DataLoader of your own. `instep.Batches` needs no sampler. None of its methods is collective.

    Each pass over it is a new epoch. A pass counts once it is complete, or once all ranks have trained while it was
    their latest. Any other pass, such as `next(iter(loader))` on one rank, changes nothing. Ranks that begin to train
    on different epochs get a `MismatchError`. Under stock DDP there is no such check, and any new autograd graph counts
    as training.

    Args:
        dataset: A map-style dataset.
        num_replicas: The number of ranks. By default it is the world size.
        rank: This process's rank among them. By default it is its rank in the job.
        shuffle: Whether each epoch has a random order of its own.
        seed: The seed of that order, which must be the same on all ranks.
        drop_last: Whether to leave out the last samples, so that all ranks get equally many.
        pad: Whether to repeat samples, as torch's does, so that all ranks get equally many. With `False` each sample is
            seen exactly once, and the ranks may get different numbers of batches.

    Examples:
        ```python
        import instep
        import torch

        job = instep.init(seed=0)
        sampler = instep.DistributedSampler(range(5), shuffle=False, pad=False)
        loader = torch.utils.data.DataLoader(range(5), batch_size=4, sampler=sampler)
        job.print(instep.gather(list(loader)).tolist())  # prints: [0, 2, 4, 1, 3]
        ```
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
            own_rank, world_size = rank_and_world_size()
            num_replicas = world_size if num_replicas is None else num_replicas
            rank = own_rank if rank is None else rank
        self._starting_point, self._line = _StartingPoint(), user_line()
        self._latest_iteration: SamplerIteration | None = None  # the last that has yielded a sample
        super().__init__(dataset, num_replicas, rank, shuffle, seed, drop_last)
        self.pad = pad

    def __len__(self) -> int:
        if self.pad or self.drop_last:
            return self.num_samples
        return len(range(self.rank, len(self.dataset), self.num_replicas))  # type: ignore[arg-type]

    @property
    def epoch(self) -> int:
        """The epoch of the latest iteration, or the one that has been set or loaded since."""
        return (self._current_iteration() or self._starting_point).epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        start = self._starting_point
        keeps_position = start.is_loaded and epoch == start.epoch and self._last_counted_iteration() is None
        self._start_from(start._replace(finished=False) if keeps_position else _StartingPoint(epoch))

    def _start_from(self, start: _StartingPoint) -> None:
        self._starting_point, self._latest_iteration = start, None

    def _current_iteration(self) -> SamplerIteration | None:
        """Return the latest iteration that was no peek."""
        latest = self._latest_iteration
        return latest.previous if latest is not None and latest.was_a_peek else latest

    def _last_counted_iteration(self) -> SamplerIteration | None:
        current = self._current_iteration()
        return current if current is None or current.counts_as_epoch else current.last_counted

    def __iter__(self) -> Iterator[Sample]:
        # A generator, since a DataLoader with workers makes an iterator that it never starts.
        start, last_counted = self._starting_point, self._last_counted_iteration()
        if last_counted is not None or start.finished:
            epoch, span = (last_counted or start).epoch + 1, range(len(self))
        else:
            epoch, span = start.epoch, range(start.position, len(self))
        size = self._order_settings()["dataset_size"]
        title = f"the DistributedSampler of {size} samples from {self._line}{'' if self.shuffle else ', in order'}"
        is_even = self.pad or self.drop_last or not size % self.num_replicas
        iteration = SamplerIteration(title, self.num_replicas, span, epoch, last_counted, find_loader_progress(self))
        iteration.register(self._current_iteration(), self.shuffle, is_even)
        self._latest_iteration, is_exhausted = iteration, False
        settings: Any = types.SimpleNamespace(**vars(self), epoch=epoch)
        try:
            # Torch pads at the end, so cutting to length takes just the padding away.
            for index in list(data.DistributedSampler.__iter__(settings))[span.start : span.stop]:
                if self._starting_point is start:  # no epoch has been set or loaded meanwhile
                    self._latest_iteration = iteration
                iteration.count_sample()
                yield index
            is_exhausted = True
        finally:
            iteration.close(is_exhausted)

    def set_epoch(self, epoch: int) -> None:
        """Choose the next iteration's epoch. Choosing the one that was just loaded keeps the position in it."""
        self.epoch = epoch

    def state_dict(self, consumed: int | None = None) -> dict[str, int]:
        """Return the epoch and the position in it. One rank's state serves all ranks.

        Samples that a DataLoader's workers have read ahead are not counted.

        Args:
            consumed: The number of this epoch's samples that this rank has used. Pass it if your own code reads ahead.
                A DataLoader with workers needs it too, if it has `in_order=False` or a batch sampler of your own.

        Raises:
            ValueError: The DataLoader needs `consumed`, and you have not passed it.
        """
        current, start = self._current_iteration(), self._starting_point
        fix = "Pass consumed=, with the number of this epoch's samples that this rank has used."
        position = consumed
        if position is None:
            position = start.position if current is None else current.consumed()
        if position is None:
            raise ArgumentError(
                f"the loader's workers have read ahead, by a number of samples that is not known.\n{fix}"
            )
        if current is not None and current.is_last_batch(position):
            position = len(self) if position < len(self) else min(position, self.num_samples)
        if not 0 <= position <= self.num_samples:
            raise ArgumentError(f"consumed is {consumed}, but an epoch has {len(self)} samples on this rank.\n{fix}")
        finished = start.finished if current is None else current.is_exhausted and current.is_complete
        state = {"epoch": self.epoch, "position": position, "finished": finished and consumed is None}
        return state | self._order_settings()

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Make the next pass go on from a saved position.

        Args:
            state: What `state_dict` has returned on any rank.

        Raises:
            ValueError: The state is from mid-epoch, and the number of ranks, the seed, `shuffle` or the dataset's size
                has changed. They may change between two epochs, which includes after the last batch.
        """
        if missing := {"epoch", "position", "finished", *self._order_settings()} - state.keys():
            raise ArgumentError(f"the sampler's state lacks {sorted(missing)}.\nPass what state_dict() returned.")
        differing = {key: value for key, value in self._order_settings().items() if state[key] != value}
        finished = bool(state["finished"])
        was_at_the_end = state["position"] >= state["dataset_size"] // state["num_replicas"]
        if differing and state["position"] and not (finished or was_at_the_end):
            key, value = next(iter(differing.items()))
            raise ArgumentError(
                f"the sampler's state was saved in mid-epoch with {key}={state[key]}, but it is {value} now.\n"
                f"Restore that, or start the epoch again with set_epoch({state['epoch']})."
            )
        position = self.num_samples if finished or (differing and state["position"]) else state["position"]
        self._start_from(_StartingPoint(state["epoch"], min(position, self.num_samples), True, finished))

    def __getstate__(self) -> dict[str, Any]:
        """Leave the iterations, which belong to this process, out of a copy. It goes on with the same next epoch."""
        last = self._last_counted_iteration()
        start = self._starting_point if last is None else _StartingPoint(last.epoch, self.num_samples, finished=True)
        return vars(self) | {"_starting_point": start, "_latest_iteration": None}

    def _order_settings(self) -> dict[str, int]:
        """Return the settings that decide the order of the samples, and so what a position means."""
        size = len(self.dataset)  # type: ignore[arg-type]
        return {"num_replicas": self.num_replicas, "seed": self.seed, "shuffle": self.shuffle, "dataset_size": size}


DistributedSampler.__module__ = "instep"

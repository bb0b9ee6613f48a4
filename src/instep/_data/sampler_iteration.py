"""One iteration over a `DistributedSampler`: how far it has come, and whether it counts as an epoch.

An iteration counts once it is complete, or once training has used it. One that is dropped after a single batch, as by
`next(iter(loader))`, was a peek, and changes nothing.
"""

from __future__ import annotations

import threading

from instep._engine.runtime import runtime
from instep._torch.autograd import next_sequence_nr
from instep._torch.loaders import LoaderProgress


class SamplerIteration:
    """The progress of one call of the sampler's `__iter__`. It is a `TrackedIteration` for `SamplerEpochCheck`."""

    def __init__(
        self,
        sampler: str,
        ranks: int,
        span: range,
        epoch: int,
        last_counted: SamplerIteration | None,
        loader: LoaderProgress | None,
    ) -> None:
        self.sampler, self.ranks, self.epoch = sampler, ranks, epoch
        self.last_counted = last_counted  # the latest earlier iteration that counts as an epoch
        self.previous: SamplerIteration | None = None  # the latest earlier one that was no peek
        self.is_exhausted = False
        self._loader = loader  # None unless a DataLoader reads the sampler
        self._span, self._position = span, span.start  # among this rank's samples of the epoch
        # Whether the ranks have ever begun their iterations at different steps.
        self._is_staggered: bool = last_counted is not None and last_counted._is_staggered
        self._is_closed = self._is_trained = self._needs_match = self._has_successor = False
        self._clocks_at_start = _training_clocks()

    def register(self, previous: SamplerIteration | None, shuffles: bool, is_even: bool) -> None:
        """Succeed the previous iteration, and have the ranks compare their epochs at the next sync."""
        self.previous = previous
        # Ranks with different numbers of samples may get through their epochs at different speeds.
        self._needs_match = shuffles and (is_even or not self._is_staggered)
        for older in filter(None, (self.last_counted, previous)):
            older._forget_older()
        replaced = None if previous is None or previous._is_open else previous
        runtime.diagnostics.sampler_epochs.add(self, in_place_of=replaced)

    def _forget_older(self) -> None:
        """Drop the references to earlier iterations, so that they form no endless chain."""
        self.previous, self._has_successor = None, True
        self.last_counted = None if self.counts_as_epoch else self.last_counted

    def count_sample(self) -> None:
        """Record that the sampler yields one more index."""
        self._position += 1
        self._is_trained = self._is_trained or (self._position > self._span.start + 1 and self._saw_training())

    def close(self, is_exhausted: bool) -> None:
        self._is_closed, self.is_exhausted = True, is_exhausted

    def after_comparison(self, all_have_one: bool) -> None:
        """Record whether every rank was in an iteration over this epoch at a backward pass or a step."""
        self._is_trained |= all_have_one
        self._is_staggered |= not all_have_one

    def _saw_training(self) -> bool:
        now = _training_clocks()
        return now[0] != self._clocks_at_start[0] if runtime.groups else now != self._clocks_at_start

    @property
    def _prefetched(self) -> int:
        """The batches that the loader has read ahead."""
        return 0 if self._loader is None else self._loader.counts()[1]

    @property
    def is_complete(self) -> bool:
        return self._position >= self._span.stop and not self._prefetched

    @property
    def must_match(self) -> bool:
        """Whether the other ranks must be in the same epoch.

        An iteration that was complete before any training was an evaluation, unless it has a single batch.
        """
        return self._needs_match and (
            not self.is_complete or (self._loader is not None and self._loader.counts()[0] == 1)
        )

    @property
    def counts_as_epoch(self) -> bool:
        """Whether the next iteration should be a new epoch.

        Where the ranks sync, it is not enough that this rank has trained meanwhile: that may have used another loader.
        """
        ranks_sync = self.ranks > 1 and any(g.models and g.control.world_size == self.ranks for g in runtime.groups)
        return self.is_complete or self._is_trained or (not ranks_sync and self._saw_training())

    @property
    def _is_open(self) -> bool:
        """Whether the script may still get batches from it."""
        return not self._is_closed or (self._loader is not None and self._loader.is_alive and bool(self._prefetched))

    @property
    def _was_dropped_after_one_batch(self) -> bool:
        return self._loader is not None and not self._loader.is_alive and self._loader.counts()[0] <= 1

    @property
    def interrupts_another(self) -> bool:
        """Whether it was a peek in the middle of an iteration that goes on."""
        return self._was_dropped_after_one_batch and self.previous is not None and self.previous._is_open

    @property
    def was_a_peek(self) -> bool:
        if self._has_successor:  # which took it for no peek, and that decision stands
            return False
        return self.interrupts_another or (self._was_dropped_after_one_batch and not self.counts_as_epoch)

    def consumed(self) -> int | None:
        """Count the samples of the epoch that the script's loop has received. None if only the script can know."""
        if self._loader is None or not self._prefetched:
            return self._position
        if self._loader.batch_size is None or not self._loader.is_in_order:
            return None
        return self._span.start + self._loader.counts()[0] * self._loader.batch_size

    def is_last_batch(self, position: int) -> bool:
        """Say whether a position counted in whole batches is the end, though the last batch is short or is dropped."""
        if self._loader is None or (size := self._loader.batch_size) is None:
            return False
        left, is_whole = self._span.stop - position, not (position - self._span.start) % size or not position % size
        return is_whole and (-size < left <= 0 or (self._loader.drops_last and 0 < left < size))


def _training_clocks() -> tuple[int, object]:
    """Return two counters that move with training. Without a replicated model, a new autograd node is the only sign."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    return runtime.counters.training, next_sequence_nr() if is_main_thread else object()

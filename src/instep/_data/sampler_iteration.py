"""One pass over a sampler: how far it has come, and whether it counts or was only a look."""

from __future__ import annotations

import threading
from typing import NamedTuple

from instep._engine.runtime import runtime
from instep._torch.autograd import graph_clock
from instep._torch.loaders import LoaderProgress


class Place(NamedTuple):
    """Where the first pass begins. `set_epoch` and `load_state_dict` make a new one."""

    epoch: int = 0
    position: int = 0
    is_loaded: bool = False
    finished: bool = False  # so the next pass is another epoch


class SamplerIteration:
    def __init__(
        self,
        sampler: str,
        ranks: int,
        span: range,
        epoch: int,
        earlier: SamplerIteration | None,
        reader: LoaderProgress | None,
    ) -> None:
        self.sampler, self.ranks, self.epoch, self.reader = sampler, ranks, epoch, reader
        self.earlier = earlier  # the last pass that counted
        self.follows: SamplerIteration | None = None  # the last that was no look
        self.handed_out = span.start
        self.is_staggered: bool = earlier is not None and earlier.is_staggered  # the ranks have begun passes apart
        self.is_exhausted = self.is_closed = False
        self._span, self._is_trained, self._needs_match = span, False, False
        self._is_followed = False
        self._began = _training_clocks()

    def announce(self, follows: SamplerIteration | None, shuffles: bool, is_even: bool) -> None:
        """Ranks with shares of different lengths may go round at different speeds."""
        self.follows, self._needs_match = follows, shuffles and (is_even or not self.is_staggered)
        for older in filter(None, (self.earlier, follows)):
            older.forget_older()
        runtime.diagnostics.sampler_epochs.add(
            self, in_place_of=None if follows is None or follows.is_open else follows
        )

    def forget_older(self) -> None:
        """Let go of earlier passes, so that the passes form no endless chain."""
        self.follows, self._is_followed = None, True
        self.earlier = None if self.counts else self.earlier

    def hand_out(self) -> None:
        self.handed_out += 1
        self._is_trained = self._is_trained or (self.handed_out > self._span.start + 1 and self._saw_training())

    def close(self, is_exhausted: bool) -> None:
        self.is_closed, self.is_exhausted = True, is_exhausted

    def hear(self, all_have_one: bool) -> None:
        self._is_trained |= all_have_one
        self.is_staggered |= not all_have_one

    def _saw_training(self) -> bool:
        now = _training_clocks()
        return now[0] != self._began[0] if runtime.groups else now != self._began

    @property
    def read_ahead(self) -> int:
        """Count the batches that the loader has read ahead."""
        return 0 if self.reader is None else self.reader.counts()[1]

    @property
    def is_complete(self) -> bool:
        return self.handed_out >= self._span.stop and not self.read_ahead

    @property
    def must_match(self) -> bool:
        """One that was over before any training was an evaluation, unless it is a single batch."""
        return self._needs_match and (
            not self.is_complete or (self.reader is not None and self.reader.counts()[0] == 1)
        )

    @property
    def counts(self) -> bool:
        """Say whether this pass was more than a look.

        Where the ranks meet, training on this one alone is not enough: it may have used another loader.
        """
        ranks_meet = self.ranks > 1 and any(g.models and g.control.size == self.ranks for g in runtime.groups)
        return self.is_complete or self._is_trained or (not ranks_meet and self._saw_training())

    @property
    def is_open(self) -> bool:
        return not self.is_closed or (self.reader is not None and self.reader.is_alive and bool(self.read_ahead))

    @property
    def _gave_one_batch(self) -> bool:
        return self.reader is not None and not self.reader.is_alive and self.reader.counts()[0] <= 1

    @property
    def interrupts_another(self) -> bool:
        return self._gave_one_batch and self.follows is not None and self.follows.is_open

    @property
    def was_a_look(self) -> bool:
        """Once a newer pass has followed it, it stays what it was taken for."""
        return not self._is_followed and (self.interrupts_another or (self._gave_one_batch and not self.counts))

    def used(self) -> int | None:
        """The samples of the epoch that the user's loop has had, unless only the user can know that."""
        if self.reader is None or not self.read_ahead:
            return self.handed_out
        if self.reader.batch_size is None or not self.reader.is_in_order:
            return None
        return self._span.start + self.reader.counts()[0] * self.reader.batch_size

    def is_last_batch(self, position: int) -> bool:
        """Say whether a count of whole batches ends the pass, though the last one is short or is dropped."""
        if self.reader is None or (size := self.reader.batch_size) is None:
            return False
        left, is_whole = self._span.stop - position, not (position - self._span.start) % size or not position % size
        return is_whole and (-size < left <= 0 or (self.reader.drops_last and 0 < left < size))


def _training_clocks() -> tuple[int, object]:
    """Return two counters that move with training. Without a replicated model, a new autograd node is the only sign."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    return runtime.counters.training, graph_clock() if is_main_thread else object()

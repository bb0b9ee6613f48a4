"""The position of `Batches`, which using a batch moves forward. A peek, such as `next(iter(batches))`, does not."""

from __future__ import annotations

from collections.abc import Callable

from instep._utils.errors import ArgumentError, InstepError

_MAX_IDLE_LOOPS = 20


class Cursor:
    """The epoch and the batch that come next.

    After an epoch's last batch, it stays in that epoch until the script's loop is over. So a job that resumes from
    there still runs the code that follows the loop, such as a scheduler's step.
    """

    def __init__(self) -> None:
        self.epoch = self.batch = 0
        self.step: int | None = 0  # the batches so far, over all epochs. None if a loaded state did not say
        self.jumps = 0  # how often the position has been set or loaded
        self.must_end_epoch = False  # it was loaded at the end of an epoch, which the next loop must still end
        self._idle_loops = 0  # in a row, each of which reached the epoch's end and used no batch

    def jump_to(self, epoch: int, batch: int, step: int | None, must_end_epoch: bool = False) -> None:
        """Set the position, which makes all running iterations outdated."""
        self.epoch, self.batch, self.step, self.must_end_epoch = epoch, batch, step, must_end_epoch
        self.jumps, self._idle_loops = self.jumps + 1, 0

    def advance_to(self, epoch: int, batch: int, step: int | None) -> None:
        """Move forward to this position, and never back: the script may keep a batch and run it after later ones."""
        if (epoch, batch) > (self.epoch, self.batch):
            self.epoch, self.batch, self.step, self.must_end_epoch, self._idle_loops = epoch, batch, step, False, 0

    def end_epoch(self) -> None:
        self.advance_to(self.epoch + 1, 0, self.step)

    def count_idle_loop(self) -> None:
        """Count a loop that used no batch. Raise after many, since an outer loop over the epochs would never end."""
        self._idle_loops += 1
        if self._idle_loops > _MAX_IDLE_LOOPS:
            raise InstepError(
                f"{_MAX_IDLE_LOOPS} loops over instep.Batches have used no batch, so epoch {self.epoch} never ends.\n"
                "A batch is used by its backward or map. To leave an epoch, set batches.epoch."
            )


class EpochIteration:
    """One iteration over `Batches`, from the cursor to the end of the epoch. It moves the cursor past used batches."""

    def __init__(self, cursor: Cursor, length_of: Callable[[int], float]) -> None:
        has_more = cursor.batch < length_of(cursor.epoch)
        self.epoch, self.first_batch = (cursor.epoch, cursor.batch) if has_more else (cursor.epoch + 1, 0)
        self._cursor, self._jumps, self._first_step = cursor, cursor.jumps, cursor.step
        self._length: int | None = None  # of the epoch in batches, once the last one has been loaded
        self._used_until = self.first_batch  # the batch after the furthest that was used
        self._may_end_epoch = False  # the script's loop is over, and not because the job stops

    @property
    def is_outdated(self) -> bool:
        """Whether a state was loaded, or the position set, since this iteration began."""
        return self._jumps != self._cursor.jumps

    def _step_of(self, index: int) -> int | None:
        return None if self._first_step is None else self._first_step + index - self.first_batch

    def step_of(self, index: int) -> int:
        """Count the batches before this one, over all epochs."""
        return known_step(self._step_of(index))

    def mark_used(self, index: int) -> None:
        self._used_until = max(self._used_until, index + 1)
        self._advance_cursor()

    def has_used(self, index: int) -> bool:
        return self._used_until > index

    def set_epoch_length(self, batches: int | None) -> None:
        self._length = batches

    def mark_exhausted(self, batches: int) -> None:
        """Record that the epoch has no more batches. It ends if any was used, even if the script skipped the last."""
        if not batches:
            raise ArgumentError(
                f"epoch {self.epoch} has no batch.\nPass a stream or a sampler that has samples each time "
                "that it is iterated over. With drop_last, it needs a whole batch."
            )
        self._may_end_epoch = True
        if batches == self.first_batch:  # an earlier loop stopped at the last batch, not knowing that it was the last
            self._cursor.advance_to(self.epoch + 1, 0, self._first_step)
        elif self._used_until == self.first_batch:
            self._cursor.count_idle_loop()
        else:
            self._used_until = self._length = batches

    def close(self, is_job_stopping: bool) -> None:
        """End the iteration. A `break` after the last batch ends the epoch, unless it is there to stop the job.

        Such a script leaves out the code below its loop, which the resumed job must then run.
        """
        self._may_end_epoch |= not is_job_stopping
        self._advance_cursor()

    def _advance_cursor(self) -> None:
        if self._used_until > self.first_batch and not self.is_outdated:
            ends_epoch = self._may_end_epoch and self._used_until == self._length
            epoch, batch = (self.epoch + 1, 0) if ends_epoch else (self.epoch, self._used_until)
            self._cursor.advance_to(epoch, batch, self._step_of(self._used_until))


def known_step(step: int | None) -> int:
    """Return the step, or raise if the loaded state did not have one."""
    if step is None:
        raise InstepError(
            "the state that the batches have loaded does not say how many there were in its earlier epochs.\n"
            "Set batches.step to their number after instep.load."
        )
    return step

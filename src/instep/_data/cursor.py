"""The place of `Batches`, and what moves it. A look never does."""

from __future__ import annotations

from collections.abc import Callable

from instep._utils.errors import ArgumentError, InstepError

_MOST_IDLE_PASSES = 20


class Cursor:
    """After an epoch's last batch it stays in that epoch until the loop is over.

    So a job that resumes from there still runs what follows the loop, such as a scheduler's step.
    """

    def __init__(self) -> None:
        self.epoch = self.batch = 0  # the next to be used
        self.step: int | None = 0  # the batches before that one, over all epochs, unless a state did not say
        self.jumps = 0
        self.owes_end = False  # it was loaded at the end of an epoch, and no loop has ended that since
        self._idle_passes = 0

    def jump(self, epoch: int, batch: int, step: int | None, owes_end: bool = False) -> None:
        self.epoch, self.batch, self.step, self.owes_end = epoch, batch, step, owes_end
        self.jumps, self._idle_passes = self.jumps + 1, 0

    def move_on(self, epoch: int, batch: int, step: int | None) -> None:
        """Move forward to this place, and never back: a batch that somebody has kept may be gone through later."""
        if (epoch, batch) > (self.epoch, self.batch):
            self.epoch, self.batch, self.step, self.owes_end, self._idle_passes = epoch, batch, step, False, 0

    def end_epoch(self) -> None:
        self.move_on(self.epoch + 1, 0, self.step)

    def note_idle_pass(self) -> None:
        self._idle_passes += 1
        if self._idle_passes > _MOST_IDLE_PASSES:
            raise InstepError(
                f"{_MOST_IDLE_PASSES} loops over instep.Batches have used no batch, so epoch {self.epoch} never ends.\n"
                "A batch is used by its backward or map. To leave an epoch, set batches.epoch."
            )


class Walk:
    """One pass, from the cursor's place to the end of the epoch."""

    def __init__(self, cursor: Cursor, length_of: Callable[[int], float]) -> None:
        self.epoch, self.first = (
            (cursor.epoch, cursor.batch) if cursor.batch < length_of(cursor.epoch) else (cursor.epoch + 1, 0)
        )
        self._cursor, self._jumps, self._first_step = cursor, cursor.jumps, cursor.step
        self._batches: int | None = None  # of the epoch, once its last is in sight
        self._used = self.first  # the batch after the furthest that was used
        self._is_over = False

    @property
    def is_outdated(self) -> bool:
        """Say whether a state was loaded, or the epoch set, since it began."""
        return self._jumps != self._cursor.jumps

    def _step_of(self, index: int) -> int | None:
        return None if self._first_step is None else self._first_step + index - self.first

    def step_of(self, index: int) -> int:
        return known(self._step_of(index))

    def note_used(self, index: int) -> None:
        self._used = max(self._used, index + 1)
        self._report()

    def has_used(self, index: int) -> bool:
        return self._used > index

    def note_end(self, batches: int | None) -> None:
        self._batches = batches

    def note_exhausted(self, batches: int) -> None:
        """End the epoch, unless no batch was used. The user may have passed over the last ones."""
        if not batches:
            raise ArgumentError(
                f"epoch {self.epoch} has no batch.\nPass a stream or a sampler that has samples each time "
                "that it is gone through. With drop_last, it needs a whole batch."
            )
        if batches == self.first:  # it was left at its last batch, which nobody could know then
            self._cursor.move_on(self.epoch + 1, 0, self._first_step)
        elif self._used == self.first:
            self._cursor.note_idle_pass()
        else:
            self._used = self._batches = batches

    def close(self) -> None:
        self._is_over = True
        self._report()

    def _report(self) -> None:
        if self._used > self.first and not self.is_outdated:
            ends_epoch = self._is_over and self._used == self._batches
            epoch, batch = (self.epoch + 1, 0) if ends_epoch else (self.epoch, self._used)
            self._cursor.move_on(epoch, batch, self._step_of(self._used))


def known(step: int | None) -> int:
    if step is None:
        raise InstepError(
            "the state that the batches have loaded does not say how many there were in its earlier epochs.\n"
            "Set batches.step to their number after instep.load."
        )
    return step

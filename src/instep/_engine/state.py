"""Where this process is in a training step: the states, and every transition between them.

    IDLE ─┬─ BACKWARD                                     loss.backward()
          ├─ PART_FORWARD ── PART_LOSS ── PART_BACKWARD   batch.backward(function); batch.map has only the first
          └─ OPTIMIZER_STEP                               optimizer.step()

Each state returns to the one that it was entered from.
"""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Iterator

from instep._engine.running_loop import RunningLoop
from instep._torch.timings import Activity, Clock


class TrainingState(enum.Enum):
    IDLE = enum.auto()  # the script's own code runs, which includes a plain forward pass
    BACKWARD = enum.auto()  # autograd runs a backward pass that may reach replicated parameters
    PART_FORWARD = enum.auto()  # the loop over a batch's parts runs, and calls the user's function
    PART_LOSS = enum.auto()  # the loop is about to differentiate a part's loss
    PART_BACKWARD = enum.auto()  # autograd does so
    OPTIMIZER_STEP = enum.auto()  # the ranks have agreed to step, and the optimizer updates the weights


TRANSITIONS = {
    TrainingState.IDLE: {TrainingState.BACKWARD, TrainingState.PART_FORWARD, TrainingState.OPTIMIZER_STEP},
    TrainingState.BACKWARD: set(),  # a backward pass inside it, as of a reentrant checkpoint, counts as a piece of it
    TrainingState.PART_FORWARD: {TrainingState.PART_LOSS},
    TrainingState.PART_LOSS: {TrainingState.PART_BACKWARD},
    TrainingState.PART_BACKWARD: set(),
    # An optimizer may compute gradients itself. And torch calls no hook after a step that raises, so this state then
    # lasts until the next step ends.
    TrainingState.OPTIMIZER_STEP: {TrainingState.BACKWARD, TrainingState.PART_FORWARD},
}


class StateMachine:
    """The present state, and the batch that it concerns."""

    def __init__(self, lock: contextlib.AbstractContextManager[object], clock: Clock) -> None:
        self.current = TrainingState.IDLE
        self.loop: RunningLoop | None = None  # in the three states of a part
        self.mapped_batch = ""  # whose `batch.map` has returned results that still wait for their backward pass
        self.in_bitwise_batch = False  # the script is at a batch of `Batches(bitwise=True)`
        self._lock, self._clock = lock, clock

    @property
    def in_backward(self) -> bool:
        return self.current in (TrainingState.BACKWARD, TrainingState.PART_BACKWARD)

    @property
    def batch(self) -> str:
        """The name of the batch that a backward pass would now belong to, if there is one."""
        return self.mapped_batch if self.loop is None else self.loop.batch

    @contextlib.contextmanager
    def _entered(self, state: TrainingState, loop: RunningLoop | None) -> Iterator[None]:
        with self._lock:  # another thread holds it for as long as its backward pass runs
            assert state in TRANSITIONS[self.current], f"{self.current.name} cannot lead to {state.name}"
            before, self.current, self.loop = (self.current, self.loop), state, loop
        try:
            yield
        finally:
            with self._lock:
                self.current, self.loop = before

    def backward(self) -> contextlib.AbstractContextManager[None]:
        return self._entered(TrainingState.BACKWARD if self.loop is None else TrainingState.PART_BACKWARD, self.loop)

    def parts(self, loop: RunningLoop) -> contextlib.AbstractContextManager[None]:
        return self._entered(TrainingState.PART_FORWARD, loop)

    def part_loss(self) -> contextlib.AbstractContextManager[None]:
        return self._entered(TrainingState.PART_LOSS, self.loop)

    def begin_step(self) -> None:
        """Enter OPTIMIZER_STEP, unless this is an inner optimizer's step."""
        if TrainingState.OPTIMIZER_STEP in TRANSITIONS[self.current]:
            self.current = TrainingState.OPTIMIZER_STEP
            self._clock.switch(Activity.OPTIMIZER)

    def end_step(self) -> None:
        """Leave OPTIMIZER_STEP, for good or for the time of a closure."""
        if self.current is TrainingState.OPTIMIZER_STEP:
            self.current = TrainingState.IDLE
            self._clock.switch(Activity.FORWARD)

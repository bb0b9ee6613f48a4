"""Ends long passes over a DataLoader early, so that a check sees what the script does at the end of an epoch.

All ranks leave out the same number of batches, so a rank that has more than another still has. They agree on
that number through files, since the checker adds no collective.
"""

from __future__ import annotations

import collections
import contextlib
import math
import os
import sys
import time
import weakref
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch.utils.data import DataLoader

from instep._checker.journal import FEWEST_STEPS_TO_SHORTEN, Line
from instep._checker.probe.data import loops
from instep._checker.probe.recorder import here, recorder
from instep._checker.probe.script import branches, early_stopping
from instep._checker.probe.training import backward_passes, collectives, steps
from instep._torch.loaders import LoaderIterator
from instep._utils.monkey_patching import monkey_patch
from instep._utils.user_code import is_user_frame

_LONG_FRACTION, _SHORT_FRACTION = 0.4, 0.2  # of the check's steps: a pass above the first is cut to the second
_STEPS_OF_NOTICE = 2  # between the decision and the end, so that no rank is past the end when it learns of it
_WAIT_FOR_PEERS_S = 2.0  # they may have no such pass

_passes: weakref.WeakKeyDictionary[Any, _LoaderPass] = weakref.WeakKeyDictionary()  # by a loader's iterator
_begun: collections.Counter[Line] = collections.Counter()
_measured: weakref.WeakSet[Any] = weakref.WeakSet()  # loaders whose length the script has asked for
_length_of = DataLoader.__len__


class _LoaderPass:
    """One iteration over a DataLoader, and the batch at which the checker ends it."""

    def __init__(self, loader: Any) -> None:
        self._line, self._loader = here(), weakref.ref(loader)
        _begun[self._line] += 1
        name = f"{os.path.basename(self._line[0])}-{self._line[1]}-{_begun[self._line]}"
        self._folder = Path(recorder.settings["folder"], "passes", name)
        self._length: int | None = None
        with contextlib.suppress(TypeError, NotImplementedError):  # a stream has none
            self._length = _length_of(loader)
        self._taken, self._end = 0, math.inf
        self._is_decided = not recorder.settings["shortens"] or recorder.settings["steps"] < FEWEST_STEPS_TO_SHORTEN
        self._steps_at_start = self._steps_at_last_draw = steps.StepState.steps
        self._backwards_at_start = backward_passes.BackwardCounts.backwards
        self._stepped_after: list[int] = [0]  # how many batches had been taken at each step
        self._is_over_epochs = False
        self._first_tested: list[float] = []
        if not self._is_decided and dist.is_initialized():
            self._post(f"length-{dist.get_rank()}", self._length or 0)

    def may_draw(self) -> bool:
        """Count a request for a batch, and say whether the pass goes on."""
        if steps.StepState.steps > self._steps_at_last_draw:
            self._steps_at_last_draw = steps.StepState.steps
            self._stepped_after.append(self._taken)
        if not self._taken and loops.drawing_loop():
            early_stopping.batch_loops.add(here())
        if self._taken == 1:
            self._is_over_epochs, self._first_tested = loops.is_in_a_loop_over_epochs(), loops.tested_numbers()
        if not self._is_decided and self._taken:
            self._decide()
        self._taken += 1
        return self._taken <= self._end

    def record_end(self, is_early: bool) -> None:
        # If training ends at a count of steps, the ranks need not be in one epoch at one time.
        may_count_steps = not self._is_over_epochs or loops.has_a_counter(self._first_tested, loops.tested_numbers())
        may_differ = may_count_steps or collectives.CollectiveCounts.joining
        recorder.write(
            "pass",
            line=self._line,
            trained=self._steps_at_last_draw > self._steps_at_start,
            length=self._length,
            is_early=is_early,
            reductions=None if may_differ else backward_passes.BackwardCounts.reductions[True],
        )

    def _decide(self) -> None:
        """Set this rank's end, once any rank has proposed one."""
        if not (self._folder / "end").is_symlink() and (end := self._proposal()) is not None:
            self._post("end", end)
        if (self._folder / "end").is_symlink():
            self._is_decided, end = True, int(os.readlink(self._folder / "end"))
            shortest = min(self._lengths())
            # Only a `for` is sure to expect the end at any time.
            if end and (loop := loops.drawing_loop()):
                # A script may itself end the loop at the shortest rank's length, to even out the ranks.
                knows_shortest = self._length in collectives.CollectiveCounts.minimised and any(loops.exit_tests(loop))
                has_own_end = (
                    not shortest or loops.is_sliced(loop) or knows_shortest or recorder.settings["cuts_evenly"]
                )
                if not has_own_end and self._length and self._length > shortest and any(loops.exit_tests(loop)):
                    recorder.write("uneven cut", steps_to_end=steps.StepState.steps + self._length)
                end += 0 if has_own_end else (self._length or 0) - shortest
                self._end = end if end < (self._length or math.inf) else math.inf

    def _proposal(self) -> int | None:
        """Return after how many batches the shortest rank is to end: 0 for a whole pass, None if it is too soon."""
        budget, taken = recorder.settings["steps"], self._taken
        stepped = steps.StepState.steps - self._steps_at_start
        if not stepped:
            is_evaluation = backward_passes.BackwardCounts.backwards == self._backwards_at_start
            return taken + _STEPS_OF_NOTICE if is_evaluation and taken >= budget else None
        if self._stepped_after[-1] != taken or stepped + _STEPS_OF_NOTICE < budget * _SHORT_FRACTION:
            return None
        batches_per_step = taken - self._stepped_after[-2]
        shortest, end = min(self._lengths()), taken + _STEPS_OF_NOTICE * batches_per_step
        if shortest and (shortest <= end or shortest * stepped / taken <= budget * _LONG_FRACTION):
            return 0
        # Batches that are left over after the last whole step stay so, unless the script may look out for them.
        return end if not shortest or self._loader() in _measured else end + (shortest - end) % batches_per_step

    def _lengths(self) -> list[int]:
        """Return the lengths of the ranks' loaders, after a short wait for them. A stream counts as 0."""
        deadline = time.monotonic() + _WAIT_FOR_PEERS_S
        while len(posted := list(self._folder.glob("length-*"))) < (dist.is_initialized() and dist.get_world_size()):
            if time.monotonic() >= deadline:
                break
            time.sleep(0.01)
        return [self._length or 0, *(int(os.readlink(path)) for path in posted)]

    def _post(self, name: str, number: int) -> None:
        """Post a number as a link, which appears whole, and only for the first rank that makes it."""
        self._folder.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            os.symlink(str(number), self._folder / name)


def install() -> None:
    @monkey_patch(DataLoader, "__iter__")
    def begin(original: Any, loader: Any) -> Any:
        iterator = original(loader)
        with recorder.probing():
            _passes[iterator] = _LoaderPass(loader)
        return iterator

    @monkey_patch(DataLoader, "__len__")
    def measure(original: Any, loader: Any) -> Any:
        if is_user_frame(sys._getframe(2)):  # beyond this frame and the wrapper's
            _measured.add(loader)
        return original(loader)

    @monkey_patch(LoaderIterator, "__next__")
    def draw(original: Any, iterator: Any) -> Any:
        if (current := _passes.get(iterator)) is None:
            return original(iterator)
        goes_on = True
        with recorder.probing():
            branches.trace_the_scripts_frames()
            goes_on = current.may_draw()
        try:
            if not goes_on:
                raise StopIteration
            return original(iterator)
        except StopIteration:
            with recorder.probing():
                _passes.pop(iterator).record_end(is_early=not goes_on)
            raise

"""Where this rank's time goes. It is always recorded, and never waits for a device."""

from __future__ import annotations

import contextlib
import enum
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from instep._utils.device_events import DeviceEvent, is_capturing_a_graph

MOST_TURNS = 128
_NOTHING = contextlib.nullcontext()


class Activity(enum.IntEnum):
    FORWARD = 0  # and all else that the user's code does, such as loading data
    BACKWARD = 1
    WAITING = 2
    TRANSFER = 3
    OPTIMIZER = 4


def named_range(name: str) -> contextlib.AbstractContextManager[object]:
    """Name a stretch of time for `torch.profiler`. An unheard range would cost as much as several small kernels."""
    return torch.profiler.record_function(name) if torch.autograd._profiler_enabled() else _NOTHING


class Record(NamedTuple):
    """A turn ends with each exchange of gradients. The last one is still open."""

    turns: list[list[float]]  # seconds, by activity. In a long run, neighbours are added together
    steps: int
    sent_bytes: int
    overlapped_bytes: int
    dealt: int = 0  # the parts of a batch that `balance` gives this rank


class _Mark(NamedTuple):
    """The moment at which an activity begins."""

    activity: Activity
    host_time: float
    on_device: DeviceEvent | None
    ends_turn: bool
    tell: Callable[[float], None] | None  # gets the seconds of own work so far, once they are known


class Clock:
    """On an accelerator, a moment is when the current stream gets there, which is read off later."""

    def __init__(self) -> None:
        self._device: torch.device | None = None
        self._activity = Activity.FORWARD
        self._marks: deque[_Mark] = deque()
        self._worked_s, self._dealt = 0.0, 0
        self._lock = threading.Lock()  # backward has a thread for each device
        self._reset()

    def _reset(self) -> None:
        self._turns = [[0.0] * len(Activity)]
        self._turns_in_one, self._turns_in_last = 1, 0
        self._steps = self._sent_bytes = self._overlapped_bytes = 0

    def use_device(self, device: torch.device) -> None:
        if self._device is None and device.type != "cpu":
            self._device = device

    def count_steps(self, steps: int) -> None:
        self._steps += steps

    def note_dealt(self, parts: int) -> None:
        self._dealt = parts

    def count_bytes(self, count: int, overlapped: bool = False) -> None:
        self._sent_bytes += count
        self._overlapped_bytes += count * overlapped

    def switch(
        self, activity: Activity, ends_turn: bool = False, tell: Callable[[float], None] | None = None
    ) -> Activity:
        """Returns the activity that ends."""
        with self._lock:
            before, self._activity = self._activity, activity
            is_capturing = self._device is not None and is_capturing_a_graph(self._device)
            moment = None if self._device is None or is_capturing else DeviceEvent(self._device, timed=True)
            self._marks.append(_Mark(activity, time.perf_counter(), moment, ends_turn, tell))
            if (ends_turn or tell or len(self._marks) > MOST_TURNS) and not is_capturing:
                self._add_up()
        return before

    @contextlib.contextmanager
    def doing(self, activity: Activity, name: str, ends_turn: bool = False) -> Iterator[None]:
        before = self.switch(activity)
        try:
            with named_range(name):
                yield
        finally:
            self.switch(before, ends_turn)

    @contextlib.contextmanager
    def timing_own_work(self, report: Callable[[float], None]) -> Iterator[None]:
        """Report the seconds of forward and backward passes in here, which leaves out all waits for other ranks."""
        before = [self._worked_s]
        self.switch(self._activity, tell=before.append)
        yield
        self.switch(self._activity, tell=lambda worked: report(worked - before[-1]))

    def take(self) -> Record:
        """Give all that was recorded since the last call. This alone waits for the device."""
        self.switch(self._activity)
        with self._lock:
            for mark in self._marks:
                if mark.on_device is not None:
                    mark.on_device.event.synchronize()
            self._add_up()
            record = Record(self._turns, self._steps, self._sent_bytes, self._overlapped_bytes, self._dealt)
            self._reset()
        return record

    def _add_up(self) -> None:
        """Add the time between all marks that the device has passed."""
        marks = self._marks
        if (first := marks[0].on_device) is not None and not first.event.query():
            return
        while len(marks) > 1:
            start, end = marks[0], marks[1]
            if end.on_device is not None and not end.on_device.event.query():
                return
            seconds = end.host_time - start.host_time
            if start.on_device is not None and end.on_device is not None:
                try:
                    seconds = max(0.0, end.on_device.seconds_since(start.on_device))  # two streams keep no order
                except RuntimeError:  # torch lets an accelerator leave the timing of events out
                    self._device = None
            self._turns[-1][marks.popleft().activity] += seconds
            self._worked_s += seconds * (start.activity <= Activity.BACKWARD)
            if end.tell is not None:
                end.tell(self._worked_s)
            if end.ends_turn:
                self._end_turn()

    def _end_turn(self) -> None:
        self._turns_in_last += 1
        if self._turns_in_last < self._turns_in_one:
            return
        if len(self._turns) == MOST_TURNS:
            pairs = zip(self._turns[::2], self._turns[1::2], strict=True)
            self._turns = [list(map(sum, zip(*pair, strict=True))) for pair in pairs]
            self._turns_in_one *= 2
        self._turns.append([0.0] * len(Activity))
        self._turns_in_last = 0

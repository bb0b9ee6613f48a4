"""Where this rank's time goes. It is always recorded, and never waits for a device."""

from __future__ import annotations

import contextlib
import enum
import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import torch

MOST_TURNS = 128
_NOTHING = contextlib.nullcontext()


class Activity(enum.IntEnum):
    FORWARD = 0  # and all else that the user's code does, such as loading data
    BACKWARD = 1
    WAITING = 2
    TRANSFER = 3
    OPTIMIZER = 4


def named_range(name: str) -> contextlib.AbstractContextManager[object]:
    """For `torch.profiler`. An unheard range would cost as much as several small kernels."""
    return torch.profiler.record_function(name) if torch.autograd._profiler_enabled() else _NOTHING


class Record(NamedTuple):
    """A turn ends with each exchange of gradients. The last one is still open."""

    turns: list[list[float]]  # seconds, by activity. In a long run, neighbours are added together
    steps: int
    sent_bytes: int
    overlapped_bytes: int


class _Mark(NamedTuple):
    """The moment at which an activity begins."""

    activity: Activity
    host_time: float
    event: torch.Event | None
    ends_turn: bool


class Clock:
    """On an accelerator, a moment is when the current stream gets there, which is read off later."""

    def __init__(self) -> None:
        self._device: torch.device | None = None
        self._activity = Activity.FORWARD
        self._marks: deque[_Mark] = deque()
        self._lock = threading.Lock()  # backward has a thread for each device
        self._reset()

    def _reset(self) -> None:
        self._turns = [[0.0] * len(Activity)]
        self._turns_in_one, self._turns_in_last = 1, 0
        self._steps = self._sent_bytes = self._overlapped_bytes = 0

    def use_device(self, device: torch.device) -> None:
        if self._device is None and device.type != "cpu":
            self._device = device

    def count_step(self) -> None:
        self._steps += 1

    def count_bytes(self, count: int, overlapped: bool = False) -> None:
        self._sent_bytes += count
        self._overlapped_bytes += count * overlapped

    def switch(self, activity: Activity, ends_turn: bool = False) -> Activity:
        """Returns the activity that ends."""
        with self._lock:
            before, self._activity = self._activity, activity
            is_capturing = self._device is not None and is_capturing_a_graph(self._device)
            event = None if self._device is None or is_capturing else self._record_event(self._device)
            self._marks.append(_Mark(activity, time.perf_counter(), event, ends_turn))
            if ends_turn or len(self._marks) > MOST_TURNS:
                self._add_up(may_ask_device=not is_capturing)
        return before

    @staticmethod
    def _record_event(device: torch.device) -> torch.Event:
        return torch.accelerator.current_stream(device).record_event(torch.Event(device, enable_timing=True))

    @contextlib.contextmanager
    def doing(self, activity: Activity, name: str, ends_turn: bool = False) -> Iterator[None]:
        before = self.switch(activity)
        try:
            with named_range(name):
                yield
        finally:
            self.switch(before, ends_turn)

    def take(self) -> Record:
        """All since the last call. This alone waits for the device."""
        self.switch(self._activity)
        with self._lock:
            for mark in self._marks:
                if mark.event is not None:
                    mark.event.synchronize()
            self._add_up(may_ask_device=True)
            record = Record(self._turns, self._steps, self._sent_bytes, self._overlapped_bytes)
            self._reset()
        return record

    def _add_up(self, may_ask_device: bool) -> None:
        marks = self._marks
        while may_ask_device and len(marks) > 1:
            start, end = marks[0], marks[1]
            if start.event is None or end.event is None:
                seconds = end.host_time - start.host_time
            elif start.event.query() and end.event.query():
                seconds = _between(start, end)
            else:
                return
            self._turns[-1][marks.popleft().activity] += seconds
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


def _between(start: _Mark, end: _Mark) -> float:
    assert start.event is not None and end.event is not None
    try:
        return max(0.0, start.event.elapsed_time(end.event) / 1000)  # events of two streams may come in any order
    except RuntimeError:  # torch lets an accelerator leave the timing of events out
        return end.host_time - start.host_time


def is_capturing_a_graph(device: torch.device) -> bool:
    # Streams themselves can tell only from torch 2.12 on.
    return bool(getattr(torch.get_device_module(device.type), "is_current_stream_capturing", bool)())

"""Records where this rank's time goes, for `instep.stats`. It is always on, and does not wait for a device.

Time is counted by activity and by iteration. An iteration ends with each gradient sync after a backward pass.
"""

from __future__ import annotations

import contextlib
import enum
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from instep._torch.device_events import DeviceEvent, is_capturing_a_graph

MAX_TIME_ROWS = 128  # rows of times. Beyond that, neighbouring rows are added together
_READ_AT_ONCE = 48  # timestamps. Reading those of several steps together takes half the time
_NO_RANGE = contextlib.nullcontext()


class Activity(enum.IntEnum):
    """What a rank spends its time on."""

    FORWARD = 0  # and everything else that the user's code does, such as loading data
    BACKWARD = 1
    WAITING = 2  # for the other ranks
    TRANSFER = 3  # of gradients or weights
    OPTIMIZER = 4


_WITH_OTHER_RANKS = (Activity.WAITING, Activity.TRANSFER)


def profiler_range(name: str) -> contextlib.AbstractContextManager[object]:
    """Label a block for `torch.profiler`, but only while that runs: a label costs as much as several small kernels."""
    return torch.profiler.record_function(name) if torch.autograd._profiler_enabled() else _NO_RANGE


class TimeRecord(NamedTuple):
    """One rank's times and counts since the last `instep.stats`."""

    iterations: list[list[float]]  # a row of seconds by activity for each, or for several. The last is still open
    steps: int
    sent_bytes: int
    overlapped_bytes: int  # of those, the ones that were launched during a backward pass
    assigned_parts: int = 0  # the parts of a batch that `balance` gives this rank


class _Timestamp(NamedTuple):
    """The moment at which an activity begins."""

    activity: Activity
    host_time: float
    on_device: DeviceEvent | None
    ends_iteration: bool
    on_measured: Callable[[float], None] | None  # gets the seconds of compute so far, once they are known


class Clock:
    """Adds up the time that this rank spends on each activity.

    On an accelerator, a switch of activity counts from when the current stream gets there. Events record that, and are
    read later.
    """

    def __init__(self) -> None:
        self._device: torch.device | None = None
        self._activity = Activity.FORWARD
        self._has_just_waited = False  # the last timestamp ends a wait or a transfer
        self._timestamps: deque[_Timestamp] = deque()
        self._compute_s = 0.0  # in forward and backward passes, ever
        self._assigned_parts = 0
        self._lock = threading.Lock()  # backward has a thread for each device
        self._reset()

    def _reset(self) -> None:
        self._rows = [[0.0] * len(Activity)]
        self._iterations_per_row, self._iterations_in_last_row = 1, 0
        self._steps = self._sent_bytes = self._overlapped_bytes = 0

    def use_device(self, device: torch.device) -> None:
        """Measure on this device from now on, if it is the first accelerator to be named."""
        if self._device is None and device.type != "cpu":
            self._device = device

    def count_steps(self, steps: int) -> None:
        self._steps += steps

    def record_assigned_parts(self, parts: int) -> None:
        self._assigned_parts = parts

    def count_bytes(self, count: int, overlapped: bool = False) -> None:
        self._sent_bytes += count
        self._overlapped_bytes += count * overlapped

    def switch(
        self, activity: Activity, ends_iteration: bool = False, on_measured: Callable[[float], None] | None = None
    ) -> Activity:
        """Begin an activity, and return the one that ends."""
        with self._lock:
            before, self._activity, timestamps = self._activity, activity, self._timestamps
            had_just_waited, self._has_just_waited = self._has_just_waited, before in _WITH_OTHER_RANKS
            if had_just_waited and timestamps and not on_measured:
                # Only instep's own code has run since then, so that timestamp serves again, which saves an event.
                last = timestamps[-1]
                if activity >= Activity.TRANSFER or (last.ends_iteration and before == Activity.BACKWARD):
                    timestamps[-1] = _Timestamp(activity, *last[1:])
                    return before
            is_capturing = self._device is not None and is_capturing_a_graph(self._device)
            event = None if self._device is None or is_capturing else DeviceEvent(self._device, timed=True)
            timestamps.append(_Timestamp(activity, time.perf_counter(), event, ends_iteration, on_measured))
            if (on_measured or len(timestamps) > _READ_AT_ONCE) and not is_capturing:
                self._add_up()
        return before

    @contextlib.contextmanager
    def timed(self, activity: Activity, name: str, ends_iteration: bool = False) -> Iterator[None]:
        """Count a block's time towards an activity, and show it in the profiler under `name`."""
        before = self.switch(activity)
        try:
            with profiler_range(name):
                yield
        finally:
            self.switch(before, ends_iteration)

    @contextlib.contextmanager
    def measuring_compute(self, report: Callable[[float], None]) -> Iterator[None]:
        """Call `report`, perhaps later, with the block's seconds of forward and backward passes, without any waits."""
        before = [self._compute_s]
        self.switch(self._activity, on_measured=before.append)
        yield
        self.switch(self._activity, on_measured=lambda after: report(after - before[-1]))

    def take(self) -> TimeRecord:
        """Return all that was recorded since the last call. Only this method waits for the device."""
        self._has_just_waited = False
        self.switch(self._activity)
        with self._lock:
            for timestamp in self._timestamps:
                if timestamp.on_device is not None:
                    timestamp.on_device.event.synchronize()
            self._add_up()
            record = TimeRecord(self._rows, self._steps, self._sent_bytes, self._overlapped_bytes, self._assigned_parts)
            self._reset()
        return record

    def _add_up(self) -> None:
        """Add the time between the timestamps that the device has passed to the totals, and drop them."""
        timestamps = self._timestamps
        if (first := timestamps[0].on_device) is not None and not first.event.query():
            return
        while len(timestamps) > 1:
            start, end = timestamps[0], timestamps[1]
            if end.on_device is not None and not end.on_device.event.query():
                return
            seconds = end.host_time - start.host_time
            if start.on_device is not None and end.on_device is not None:
                try:
                    seconds = max(0.0, end.on_device.seconds_since(start.on_device))  # two streams keep no order
                except RuntimeError:  # torch lets an accelerator leave the timing of events out
                    self._device = None
            self._rows[-1][timestamps.popleft().activity] += seconds
            if start.activity <= Activity.BACKWARD:
                self._compute_s += seconds
            if end.on_measured is not None:
                end.on_measured(self._compute_s)
            if end.ends_iteration:
                self._end_iteration()

    def _end_iteration(self) -> None:
        """Open a new row if the last is complete. When there are too many rows, add them up in pairs."""
        self._iterations_in_last_row += 1
        if self._iterations_in_last_row < self._iterations_per_row:
            return
        if len(self._rows) == MAX_TIME_ROWS:
            pairs = zip(self._rows[::2], self._rows[1::2], strict=True)
            self._rows = [list(map(sum, zip(*pair, strict=True))) for pair in pairs]
            self._iterations_per_row *= 2
        self._rows.append([0.0] * len(Activity))
        self._iterations_in_last_row = 0

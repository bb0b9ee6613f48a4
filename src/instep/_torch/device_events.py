"""Records events on a device's streams, without ever initialising another device.

Torch switches to an event's device to record, time or free it, and then switches back. On CUDA, the switch
back opens a context on the current GPU, which is GPU 0 in every rank that has not called `set_device`.
So each use here first makes the event's device the current one, and events are reused but never freed.
"""

from __future__ import annotations

import collections
import ctypes
import functools

import torch

_spare_events: dict[tuple[torch.device, bool], list[torch.Event]] = collections.defaultdict(list)
# This keeps the events alive for good. In a forked child, which cannot use the device, freeing one would abort.
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_spare_events))


class DeviceEvent:
    """An event, recorded at once on the device's current stream. It passes when the work queued so far is done."""

    __slots__ = ("_index", "_spares", "event")

    def __init__(self, device: torch.device, timed: bool = False) -> None:
        self._index, self._spares = device.index, _spare_events[device, timed]
        try:
            self.event = self._spares.pop()
        except IndexError:
            self.event = torch.Event(device, enable_timing=timed)
        if torch.accelerator.current_device_index() == self._index:
            self.event.record()  # this takes a third of the time of the lines below
        else:
            with torch.accelerator.device_index(self._index):
                self.event.record()

    def __del__(self) -> None:
        self._spares.append(self.event)

    def seconds_since(self, earlier: DeviceEvent) -> float:
        """Return the time between two events, which must both be timed and have passed."""
        if torch.accelerator.current_device_index() == self._index:
            return earlier.event.elapsed_time(self.event) / 1000
        with torch.accelerator.device_index(self._index):
            return earlier.event.elapsed_time(self.event) / 1000

    def make_stream_wait(self, stream: torch.Stream) -> None:
        """Make another stream of the device wait for this event."""
        with torch.accelerator.device_index(self._index):
            stream.wait_event(self.event)


_module_of = functools.cache(torch.get_device_module)


def is_capturing_a_graph(device: torch.device) -> bool:
    # Streams themselves can tell only from torch 2.12 on.
    return bool(getattr(_module_of(device.type), "is_current_stream_capturing", bool)())

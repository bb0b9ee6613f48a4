"""Records which of a device's streams write gradients, without a Python call for each gradient."""

from __future__ import annotations

import functools
from collections.abc import Callable
from itertools import repeat

import torch
from torch import Tensor

_current_stream = torch._C._accelerator_getStream


class GradientStreams:
    """The streams that have written gradients in one backward pass. Use `record` as a gradient hook.

    Autograd writes each gradient on the stream that ran the matching operator in the forward pass.
    """

    def __init__(self, device: torch.device) -> None:
        self._index = device.index
        self._seen = {_current_stream(self._index)}  # gradients from before this pass are ready on this stream
        # The hook adds the current stream to the set, and is composed of C functions only.
        additions = map(self._seen.add, map(_current_stream, repeat(self._index)))
        self.record: Callable[[Tensor], object] = functools.partial(next, additions)

    def wait(self) -> None:
        """Make the current stream wait for all that have written a gradient so far."""
        current = _current_stream(self._index)
        for stream in self._seen - {current}:
            current.wait_stream(stream)

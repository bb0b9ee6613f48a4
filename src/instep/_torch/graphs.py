"""Refuses the capture of a device's graph, whose replays would run none of instep's Python."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from instep._base.errors import InstepError


def refuse_capture(doing: str, devices: Iterable[torch.device]) -> None:
    for kind in {device.type for device in devices} - {"cpu"}:
        # Streams themselves can tell only from torch 2.12 on.
        if getattr(torch.get_device_module(kind), "is_current_stream_capturing", bool)():
            raise InstepError(
                f"{doing} is being captured in a {kind.upper()} graph, whose replays would leave out the ranks' "
                "agreement.\nCapture only the model, with torch.cuda.make_graphed_callables or "
                'torch.compile(mode="reduce-overhead"), and keep backward() and the step outside.'
            )

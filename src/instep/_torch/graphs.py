"""Refuses the capture of a device's graph, whose replays would run none of instep's Python."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from instep._base.errors import InstepError
from instep._base.moments import is_capturing_a_graph


def refuse_capture(doing: str, devices: Iterable[torch.device]) -> None:
    for device in devices:
        if device.type != "cpu" and is_capturing_a_graph(device):
            raise InstepError(
                f"{doing} is being captured in a {device.type.upper()} graph, whose replays would leave out the "
                "ranks' agreement.\nCapture only the model, with torch.cuda.make_graphed_callables or "
                'torch.compile(mode="reduce-overhead"), and keep backward() and the step outside.'
            )

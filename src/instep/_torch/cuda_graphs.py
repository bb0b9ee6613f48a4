"""Detects CUDA graphs, whose replays run no Python and change no tensor's version counter."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

import torch

from instep._torch.device_events import is_capturing_a_graph
from instep._utils.errors import InstepError
from instep._utils.monkey_patching import monkey_patch

_replays = 0


def start_counting_replays() -> None:
    @monkey_patch(torch.cuda.CUDAGraph, "replay")
    def _(replay: Any, graph: Any) -> Any:
        global _replays
        _replays += 1
        return replay(graph)


def replay_count() -> int:
    """Return how often CUDA graphs have been replayed since `start_counting_replays`."""
    return _replays


def compiler_captures_graphs(devices: Iterable[torch.device]) -> bool:
    """Return whether `torch.compile` uses CUDA graphs on one of these devices, as with `mode="reduce-overhead"`."""
    trees = sys.modules.get("torch._inductor.cudagraph_trees")
    return trees is not None and any(
        trees.get_manager(each.index, False) for each in set(devices) if each.type == "cuda"
    )


def refuse_capture(doing: str, devices: Iterable[torch.device]) -> None:
    """Raise if a graph is being captured on one of these devices. `doing` names the call for the message."""
    for device in devices:
        if device.type != "cpu" and is_capturing_a_graph(device):
            raise InstepError(
                f"{doing} is being captured in a {device.type.upper()} graph, whose replays would leave out the "
                "ranks' agreement.\nCapture only the model, with torch.cuda.make_graphed_callables or "
                'torch.compile(mode="reduce-overhead"), and keep backward() and the step outside.'
            )

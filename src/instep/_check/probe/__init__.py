"""The part of the checker that runs inside the script. It reads, and changes no result."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from instep._check.probe import changes, collectives, inputs, on_cpu, passes, steps, wrappers
from instep._check.probe.recorder import recorder
from instep._torch.ddp import StockDDP


def install(sync_batch_norm: Callable[..., Tensor]) -> None:
    """`sync_batch_norm` takes the place of that layer's forward pass, which torch lacks on the CPU."""
    for part in (recorder, collectives, wrappers, changes, passes, steps, inputs):
        part.install()
    if recorder.settings["on_cpu"]:
        on_cpu.install(recorder.settings["ranks"], sync_batch_norm, StockDDP)

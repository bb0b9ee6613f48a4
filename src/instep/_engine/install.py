"""Connects the engine to torch, at the first `replicate`. Importing instep changes nothing."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from instep._engine import backward, steps
from instep._engine.registry import registry
from instep._torch import autograd


@functools.cache
def install() -> None:
    autograd.intercept_backward(backward.around_backward)
    autograd.intercept_clipping(steps.around_clipping)
    register_optimizer_step_pre_hook(steps.before_step)
    register_optimizer_step_post_hook(steps.after_step)
    # `torch.save` asks each package in turn where a storage lives, before it copies any. No two may share a number.
    torch.serialization.register_package(-4817, _before_saving, lambda storage, location: None)


def _before_saving(storage: Any) -> None:
    for coordinator in registry.coordinators if storage.device.type != "cpu" else ():
        coordinator.transport.wait_for_results()
        for model in coordinator.models:
            if model.refusal is not None and not model.released:
                model.refusal.check(storage)

"""Connects the engine to torch, at the first `replicate`. Importing instep changes nothing."""

from __future__ import annotations

import functools

from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from instep._engine import backward, steps
from instep._torch import autograd


@functools.cache
def install() -> None:
    autograd.intercept_backward(backward.around_backward)
    autograd.intercept_clipping(steps.around_clipping)
    register_optimizer_step_pre_hook(steps.before_step)
    register_optimizer_step_post_hook(steps.after_step)

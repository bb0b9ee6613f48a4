"""What a hook of `optimizer.step` can learn of the step."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from instep._base.source import outward


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def closure_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[..., Any] | None:
    """From the arguments of a step hook."""
    closure = kwargs.get("closure", args[1] if args[1:] else None)
    return closure if callable(closure) else None


def after_closure(args: tuple[Any, ...], kwargs: dict[str, Any], then: Callable[[Any], Any]) -> Any:
    """What a step's pre-hook returns so that the closure's loss, if there is a closure, goes through `then`."""
    if (closure := closure_of(args, kwargs)) is None:
        return None

    def followed(*args: Any, **kwargs: Any) -> Any:
        return then(closure(*args, **kwargs))

    if "closure" in kwargs:
        return args, {**kwargs, "closure": followed}
    return (args[0], followed, *args[2:]), kwargs


def set_last_pre_hook(optimizer: Optimizer, hook: Callable[..., None] | None) -> None:
    """From a global hook: have `hook` follow the optimizer's own pre-hooks, if it has any. They run later."""
    own: Any = optimizer._optimizer_step_pre_hooks
    own.pop("instep", None)
    if own and hook is not None:
        own["instep"] = hook


def in_nested_step() -> bool:
    """From a step hook: whether another `step()` made this call, as ZeRO and subclasses do.

    A counter would stay raised after an exception, since torch then runs no post-hook.
    """
    steps = sum(
        frame.f_code.co_name == "wrapper" and frame.f_globals.get("__name__") == "torch.optim.optimizer"
        for frame in outward(sys._getframe(1))
    )
    return steps > 1

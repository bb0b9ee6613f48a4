"""What a hook of `optimizer.step` can learn of the step."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import sys
import weakref
from collections.abc import Callable, Iterator
from types import FrameType, MethodType
from typing import Any
from unittest import mock

from torch import Tensor
from torch.optim import LBFGS, Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks


def import_what_optimizers_need() -> None:
    """Do the import that takes the first optimizer of a process about a second."""
    importlib.import_module("torch._dynamo")


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    parameters: list[Tensor] = []
    for group in optimizer.param_groups:
        parameters += group["params"]
    return parameters


def closure_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[..., Any] | None:
    """Take the closure from the arguments of a step hook."""
    closure = kwargs.get("closure", args[1] if args[1:] else None)
    return closure if callable(closure) else None


def around_closure(args: tuple[Any, ...], kwargs: dict[str, Any], around: Callable[[Callable[[], Any]], Any]) -> Any:
    """Give what a step's pre-hook returns so that each call of the closure, if there is one, goes through `around`."""
    if (closure := closure_of(args, kwargs)) is None:
        return None

    def followed(*args: Any, **kwargs: Any) -> Any:
        return around(functools.partial(closure, *args, **kwargs))

    if "closure" in kwargs:
        return args, {**kwargs, "closure": followed}
    return (args[0], followed, *args[2:]), kwargs


def steers_by_loss(kind: type[Optimizer]) -> bool:
    """Say whether the loss steers this kind of optimizer.

    An optimizer that cannot do without a closure, like LBFGS, decides by the value that it returns.
    """
    closure = inspect.signature(kind.step).parameters.get("closure")
    return issubclass(kind, LBFGS) or (closure is not None and closure.default is closure.empty)


def plain_settings(optimizer: Optimizer, group: dict[str, Any]) -> dict[str, Any]:
    """Give the settings of a group that can be read without waiting for a device."""

    def plain(value: Any) -> Any:
        if isinstance(value, tuple | list):
            return list(map(plain, value))
        if isinstance(value, Tensor):
            return value.tolist() if value.is_cpu else None
        return value if isinstance(value, int | float | str) else None

    return {key: plain(group.get(key)) for key in optimizer.defaults}


def has_later_pre_hooks(optimizer: Optimizer, hook: object) -> bool:
    """Say whether any pre-hook runs after this global one: a global one that came later, or the optimizer's own."""
    last_global = next(reversed(_global_optimizer_pre_hooks.values()))
    return last_global != hook or bool(optimizer._optimizer_step_pre_hooks.keys() - {"instep"})


def set_last_pre_hook(optimizer: Optimizer, hook: Callable[..., None] | None) -> None:
    """Have `hook` follow all other pre-hooks.

    Call this from a global hook, since the optimizer's own run after those.
    """
    own: Any = optimizer._optimizer_step_pre_hooks
    own.pop("instep", None)
    if hook is not None:
        own["instep"] = hook


def register_first_post_hook(optimizer: Optimizer, hook: Callable[..., None]) -> None:
    own: Any = optimizer._optimizer_step_post_hooks
    own.move_to_end(optimizer.register_step_post_hook(hook).id, last=False)


def guard_step(optimizer: Optimizer, on_error: Callable[[BaseException], None]) -> None:
    """Torch runs no hook after an exception, so this wraps `step` on the instance, as schedulers do."""
    reference, earlier = weakref.ref(optimizer), vars(optimizer).get("step")

    @functools.wraps(type(optimizer).step)
    def step(_: Optimizer, *args: Any, **kwargs: Any) -> Any:
        own: Any = reference()
        try:
            return earlier(*args, **kwargs) if earlier else type(own).step(own, *args, **kwargs)
        except BaseException as error:
            on_error(error)
            raise

    vars(step).update(getattr(earlier, "__dict__", {}))  # a scheduler looks for its mark
    # A later scheduler needs a method. A strong reference would leave the state's memory to the cycle collector.
    vars(optimizer)["step"] = MethodType(step, weakref.proxy(optimizer))


def _steps_under_way() -> list[FrameType]:
    """A counter would stay raised after an exception, since torch then runs no post-hook."""
    steps, frame = [], sys._getframe().f_back
    while frame is not None:
        if frame.f_code.co_name == "wrapper" and frame.f_globals.get("__name__") == "torch.optim.optimizer":
            steps.append(frame)
        frame = frame.f_back
    return steps


def in_step() -> bool:
    return bool(_steps_under_way())


def in_nested_step() -> bool:
    """Say, inside a step hook, whether another `step()` made this call, as ZeRO and subclasses do."""
    return len(_steps_under_way()) > 1


def in_own_step(optimizer: Optimizer) -> bool:
    """Say, inside a step hook, whether the same optimizer's `step()` made this call, as through `super()`."""
    return any(frame.f_locals.get("self") is optimizer for frame in _steps_under_way()[1:])


@contextlib.contextmanager
def only_global_hook(hook: Callable[..., None]) -> Iterator[None]:
    """Make this the only global hook, for trial steps of which no other must hear."""
    with (
        mock.patch.dict(_global_optimizer_pre_hooks, {0: hook}, True),
        mock.patch.dict(_global_optimizer_post_hooks, (), True),
    ):
        yield

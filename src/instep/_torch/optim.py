"""Inspects optimizers and their steps, and controls the order of step hooks."""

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

_HOOK_KEY = "instep"  # under which `set_last_pre_hook` stores its hook in the optimizer


def import_dynamo() -> None:
    """Import dynamo ahead of time. Otherwise a process's first optimizer does so, which takes about a second."""
    importlib.import_module("torch._dynamo")


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    parameters: list[Tensor] = []
    for group in optimizer.param_groups:
        parameters += group["params"]
    return parameters


def closure_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[..., Any] | None:
    """Return the closure among the arguments that a step hook gets, if there is one."""
    closure = kwargs.get("closure", args[1] if args[1:] else None)
    return closure if callable(closure) else None


def wrap_closure(args: tuple[Any, ...], kwargs: dict[str, Any], around: Callable[[Callable[[], Any]], Any]) -> Any:
    """Return the result for a step's pre-hook that sends each call of the closure, if any, through `around`."""
    if (closure := closure_of(args, kwargs)) is None:
        return None

    def wrapped_closure(*args: Any, **kwargs: Any) -> Any:
        return around(functools.partial(closure, *args, **kwargs))

    if "closure" in kwargs:
        return args, {**kwargs, "closure": wrapped_closure}
    return (args[0], wrapped_closure, *args[2:]), kwargs


def uses_loss_value(cls: type[Optimizer]) -> bool:
    """Return whether this class of optimizer makes decisions from the value of the loss, as LBFGS does.

    Any optimizer whose step requires a closure is taken to do so.
    """
    closure = inspect.signature(cls.step).parameters.get("closure")
    return issubclass(cls, LBFGS) or (closure is not None and closure.default is closure.empty)


def plain_hyperparameters(optimizer: Optimizer, group: dict[str, Any]) -> dict[str, Any]:
    """Return a parameter group's hyperparameters as plain values, and None for any that is on a device or opaque."""

    def plain(value: Any) -> Any:
        if isinstance(value, tuple | list):
            return list(map(plain, value))
        if isinstance(value, Tensor):
            return value.tolist() if value.is_cpu else None
        return value if isinstance(value, int | float | str) else None

    return {key: plain(group.get(key)) for key in optimizer.defaults}


def has_later_pre_hooks(optimizer: Optimizer, hook: object) -> bool:
    """Return whether any pre-hook runs after this global one: a later global one, or the optimizer's own."""
    last_global = next(reversed(_global_optimizer_pre_hooks.values()))
    return last_global != hook or bool(optimizer._optimizer_step_pre_hooks.keys() - {_HOOK_KEY})


def set_last_pre_hook(optimizer: Optimizer, hook: Callable[..., None] | None) -> None:
    """Make `hook` run after all of the optimizer's other pre-hooks, in place of the last such hook. None removes it.

    Call this from a global pre-hook, since an optimizer's own hooks run after the global ones.
    """
    hooks: Any = optimizer._optimizer_step_pre_hooks
    hooks.pop(_HOOK_KEY, None)
    if hook is not None:
        hooks[_HOOK_KEY] = hook


def register_first_post_hook(optimizer: Optimizer, hook: Callable[..., None]) -> None:
    hooks: Any = optimizer._optimizer_step_post_hooks
    hooks.move_to_end(optimizer.register_step_post_hook(hook).id, last=False)


def call_on_step_error(optimizer: Optimizer, on_error: Callable[[BaseException], None]) -> None:
    """Call `on_error` whenever the optimizer's step raises.

    Torch runs no hook after an exception, so this wraps `step` on the instance, as schedulers do.
    """
    reference, earlier_step = weakref.ref(optimizer), vars(optimizer).get("step")

    @functools.wraps(type(optimizer).step)
    def step(_: Optimizer, *args: Any, **kwargs: Any) -> Any:
        instance: Any = reference()
        try:
            return earlier_step(*args, **kwargs) if earlier_step else type(instance).step(instance, *args, **kwargs)
        except BaseException as error:
            on_error(error)
            raise

    vars(step).update(getattr(earlier_step, "__dict__", {}))  # a scheduler looks for the flag that it has set on `step`
    # A later scheduler needs a method. A strong reference would leave the state's memory to the cycle collector.
    vars(optimizer)["step"] = MethodType(step, weakref.proxy(optimizer))


def _running_steps() -> list[FrameType]:
    """List the frames of the optimizer steps on this thread's stack, innermost first.

    A counter in the hooks would stay raised after an exception, since torch then runs no post-hook.
    """
    steps, frame = [], sys._getframe().f_back
    while frame is not None:
        if frame.f_code.co_name == "wrapper" and frame.f_globals.get("__name__") == "torch.optim.optimizer":
            steps.append(frame)
        frame = frame.f_back
    return steps


def in_step() -> bool:
    return bool(_running_steps())


def in_nested_step() -> bool:
    """Return, inside a step hook, whether another `step()` made this call, as ZeRO and subclasses do."""
    return len(_running_steps()) > 1


def in_recursive_step(optimizer: Optimizer) -> bool:
    """Return, inside a step hook, whether the same optimizer's `step()` made this call, as through `super()`."""
    return any(frame.f_locals.get("self") is optimizer for frame in _running_steps()[1:])


@contextlib.contextmanager
def only_global_hook(hook: Callable[..., None]) -> Iterator[None]:
    """Make this the only global hook, for trial steps that no other hook may see."""
    with (
        mock.patch.dict(_global_optimizer_pre_hooks, {0: hook}, True),
        mock.patch.dict(_global_optimizer_post_hooks, (), True),
    ):
        yield


def has_stock_loading(optimizer: Optimizer) -> bool:
    """Say whether only torch's own `load_state_dict` would run, which replaces the state and writes to no tensor."""
    is_inherited = getattr(optimizer.load_state_dict, "__func__", None) is Optimizer.load_state_dict
    hooks = (getattr(optimizer, f"_optimizer_load_state_dict_{when}_hooks", True) for when in ("pre", "post"))
    return is_inherited and not any(hooks)

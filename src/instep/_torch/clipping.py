"""Sends torch's gradient clipping, norms and unscaling through instep. None of them has a hook.

The functions in `nn.utils` are wrappers that call through a closure cell. Patching the cell, and not the module's
attribute, also reaches a script that has already imported them by name.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils import clip_grad

from instep._torch.autograd import disable_compile
from instep._torch.optim import parameters_of
from instep._torch.requirements import refuse_torch

NormFunction = Callable[[list[Tensor]], Tensor]  # `get_total_norm`, with the caller's other arguments bound


class ClippingCall(NamedTuple):
    """An intercepted call that clips or unscales gradients."""

    run: Callable[[], Any]  # makes the original call
    parameters: list[Tensor]
    effect: str  # what the call does to the gradients, for the ranks to compare; "" if it only measures their norm
    computes_norm: bool = False  # as `clip_grad_norm_` does
    given_norm: Tensor | None = None  # the argument of `clip_grads_with_norm_`
    scaler: Any = None  # the `GradScaler` that unscales


class _InterceptionState(threading.local):
    """What the patched functions share on one thread."""

    is_inside = False  # one of them is running. `clip_grad_norm_` calls the others, which must then pass through
    probed: list[str] | None = None  # while the patches are probed, they only add their names here


def _as_list(tensors: Any) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def initialise_scalers_on_demand(may_have_scaled_nothing: Callable[[], bool]) -> None:
    """Let a `GradScaler` unscale and step before it has scaled any loss, whenever the given function returns True.

    A scaler initialises itself at its first loss, which a rank that has had no part of a batch has never seen.
    """
    scaler_class: Any = torch.amp.GradScaler
    check_initialised = scaler_class._check_scale_growth_tracker

    def initialise_and_check(scaler: Any, *args: Any) -> Any:
        if scaler._scale is None and may_have_scaled_nothing():
            scaler.scale(torch.zeros((), device=scaler._device))
        return check_initialised(scaler, *args)

    scaler_class._check_scale_growth_tracker = initialise_and_check


def intercept_clipping(
    around_clipping: Callable[[ClippingCall], Any], around_norm: Callable[[NormFunction, list[Tensor]], Tensor]
) -> None:
    """Send clipping and unscaling through `around_clipping`, and `get_total_norm` through `around_norm`."""
    state = _InterceptionState()

    def by_norm(original: Any, parameters: Any, max_norm: Any, norm_type: Any = 2.0, *args: Any, **kwargs: Any) -> Any:
        clipped, limit = _as_list(parameters), float(max_norm)
        effect = "" if limit == math.inf else f"{limit} {norm_type}"
        # If there are no parameters, torch gets the caller's own argument, so that it warns of an exhausted generator.
        run = lambda: original(clipped or parameters, max_norm, norm_type, *args, **kwargs)  # noqa: E731
        return around_clipping(ClippingCall(run, clipped, effect, computes_norm=True))

    def by_value(original: Any, parameters: Any, clip_value: Any, *args: Any, **kwargs: Any) -> Any:
        clipped = _as_list(parameters)
        run = lambda: original(clipped, clip_value, *args, **kwargs)  # noqa: E731
        return around_clipping(ClippingCall(run, clipped, f"{clip_value}"))

    def with_norm(original: Any, parameters: Any, max_norm: Any, total_norm: Any, *args: Any, **kwargs: Any) -> Any:
        clipped = _as_list(parameters)
        run = lambda: original(clipped, max_norm, total_norm, *args, **kwargs)  # noqa: E731
        return around_clipping(ClippingCall(run, clipped, f"{float(max_norm)} given", given_norm=total_norm))

    def total_norm(original: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        return around_norm(lambda gradients: original(gradients, *args, **kwargs), _as_list(tensors))

    def unscale(original: Any, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        run = lambda: original(scaler, optimizer, *args, **kwargs)  # noqa: E731
        return around_clipping(ClippingCall(run, parameters_of(optimizer), "unscale", scaler=scaler))

    def patched(original: Any, handle: Callable[..., Any]) -> Any:
        @disable_compile
        def function(*args: Any, **kwargs: Any) -> Any:
            if state.probed is not None:
                return state.probed.append(handle.__name__)
            if state.is_inside:
                return original(*args, **kwargs)
            state.is_inside = True
            try:
                return handle(original, *args, **kwargs)
            finally:
                state.is_inside = False

        return functools.wraps(original)(function)

    handlers: dict[Any, Callable[..., Any]] = {
        clip_grad.clip_grad_norm_: by_norm,
        clip_grad.clip_grad_value_: by_value,
        clip_grad._clip_grads_with_norm_: with_norm,
        clip_grad._get_total_norm: total_norm,
    }
    for wrapper, handle in handlers.items():
        for cell in wrapper.__closure__ or ():
            if inspect.unwrap(cell.cell_contents) is inspect.unwrap(wrapper):  # the checker may have been here first
                cell.cell_contents = patched(cell.cell_contents, handle)
    scaler_class: Any = torch.amp.GradScaler
    scaler_class._unscale_grads_ = patched(scaler_class._unscale_grads_, unscale)
    _probe_patches(list(handlers), state)


def _probe_patches(functions: list[Any], state: _InterceptionState) -> None:
    """Check that calling each of these functions, and `GradScaler.unscale_`, reaches a patch."""
    scaler: Any = torch.amp.GradScaler("cpu")
    scaler.scale(torch.ones((), device="cpu"))
    for function in (*functions, scaler.unscale_):
        state.probed = []
        with contextlib.suppress(Exception):  # only torch's own code looks at the argument
            function([])
        is_patched, state.probed = bool(state.probed), None
        if not is_patched:
            refuse_torch(f"does not let instep see calls of {function.__name__}")

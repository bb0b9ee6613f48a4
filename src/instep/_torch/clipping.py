"""Sends torch's gradient clipping, norms and unscaling through instep. None of them has a hook.

The functions in `nn.utils` are wrappers that call through a closure cell, so changing the cell
also reaches names that are already imported.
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

from instep._torch.autograd import untraced
from instep._torch.optim import parameters_of
from instep._torch.requirements import refuse_torch

Measure = Callable[[list[Tensor]], Tensor]


class Call(NamedTuple):
    run: Callable[[], Any]
    parameters: list[Tensor]
    words: str  # what it does to the gradients, or nothing if it only measures them
    takes_a_norm: bool = False
    given_norm: Tensor | None = None
    scaler: Any = None


class _Watch(threading.local):
    is_inside = False  # `clip_grad_norm_` calls the other functions
    probed: list[str] | None = None  # at start-up, calls are only recorded


def _listed(tensors: Any) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def start_scalers_late(may_have_scaled_nothing: Callable[[], bool]) -> None:
    """A loss scaler starts at its first loss, which a rank that has had no part has never seen."""
    scalers: Any = torch.amp.GradScaler
    require_start = scalers._check_scale_growth_tracker

    def started(scaler: Any, *args: Any) -> Any:
        if scaler._scale is None and may_have_scaled_nothing():
            scaler.scale(torch.zeros((), device=scaler._device))
        return require_start(scaler, *args)

    scalers._check_scale_growth_tracker = started


def intercept_clipping(
    around_clipping: Callable[[Call], Any], around_norm: Callable[[Measure, list[Tensor]], Tensor]
) -> None:
    watch = _Watch()

    def by_norm(original: Any, parameters: Any, max_norm: Any, norm_type: Any = 2.0, *args: Any, **kwargs: Any) -> Any:
        # Torch warns of an exhausted generator, so it gets the original of an empty one.
        listed, words = _listed(parameters), "" if (limit := float(max_norm)) == math.inf else f"{limit} {norm_type}"
        run = lambda: original(listed or parameters, max_norm, norm_type, *args, **kwargs)  # noqa: E731
        return around_clipping(Call(run, listed, words, takes_a_norm=True))

    def by_value(original: Any, parameters: Any, clip_value: Any, *args: Any, **kwargs: Any) -> Any:
        listed = _listed(parameters)
        return around_clipping(Call(lambda: original(listed, clip_value, *args, **kwargs), listed, f"{clip_value}"))

    def with_norm(original: Any, parameters: Any, max_norm: Any, total_norm: Any, *args: Any, **kwargs: Any) -> Any:
        listed = _listed(parameters)
        run = lambda: original(listed, max_norm, total_norm, *args, **kwargs)  # noqa: E731
        return around_clipping(Call(run, listed, f"{float(max_norm)} given", given_norm=total_norm))

    def total_norm(original: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        return around_norm(lambda listed: original(listed, *args, **kwargs), _listed(tensors))

    def unscale(original: Any, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        run = lambda: original(scaler, optimizer, *args, **kwargs)  # noqa: E731
        return around_clipping(Call(run, parameters_of(optimizer), "unscale", scaler=scaler))

    def watched(original: Any, handle: Callable[..., Any]) -> Any:
        @untraced
        def function(*args: Any, **kwargs: Any) -> Any:
            if watch.probed is not None:
                return watch.probed.append(handle.__name__)
            if watch.is_inside:
                return original(*args, **kwargs)
            watch.is_inside = True
            try:
                return handle(original, *args, **kwargs)
            finally:
                watch.is_inside = False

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
                cell.cell_contents = watched(cell.cell_contents, handle)
    scalers: Any = torch.amp.GradScaler
    scalers._unscale_grads_ = watched(scalers._unscale_grads_, unscale)

    scaler = scalers("cpu")
    scaler.scale(torch.ones((), device="cpu"))
    for function in (*handlers, scaler.unscale_):
        watch.probed = []
        with contextlib.suppress(Exception):  # only torch's own code looks at the argument
            function([])
        is_watched, watch.probed = bool(watch.probed), None
        if not is_watched:
            refuse_torch(f"does not let instep see calls of {function.__name__}")

"""Tracks what this rank's own backward passes put into each gradient, before any averaging."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from instep._checker.journal import ClipCall, GradientSegment, Line, LocalGradient, LossInfo, TensorSummary
from instep._checker.probe import summaries
from instep._checker.probe.recorder import here, recorder
from instep._checker.probe.summaries import ZERO, Sketch
from instep._tensors.kinds import is_plain_dense
from instep._torch import introspection
from instep._torch.autograd import Roots, in_backward
from instep._torch.clipping import ClippingCall, intercept_clipping
from instep._torch.tensors import is_dtensor
from instep._utils.monkey_patching import monkey_patch


@dataclass
class _ExpectedGradient:
    """The sketch that one leaf's `.grad` would have, if only this rank's backward passes had written it."""

    leaf: Tensor
    expected: Sketch
    segments: list[GradientSegment] = field(default_factory=list)
    losses: list[LossInfo] = field(default_factory=list)
    norm: float = 0.0
    is_from_grad_call: bool = False  # from `torch.autograd.grad`, so the script may or may not use it


@dataclass
class _EngineCall:
    """One call of autograd's engine."""

    writes_gradients: bool
    # By the leaf's id. Small ones wait, to be measured together.
    small: list[tuple[int, Tensor]] = field(default_factory=list)
    measured: list[tuple[int, tuple[Sketch, float]]] = field(default_factory=list)


class GradientEdits:
    """What a loss scaler and torch's clipping are doing to the gradients now."""

    loss_scale = 1.0
    is_editing = False  # torch clips by value with `clamp_`


_tracked: dict[int, _ExpectedGradient] = {}
_engine_calls: list[_EngineCall] = []
_before_hooks: dict[int, Tensor] = {}
_clamped_in_hooks: dict[int, Line] = {}


def _trackable(leaves: Iterable[Any]) -> dict[int, Tensor]:
    unique = {id(leaf): leaf for leaf in leaves}
    return {key: leaf for key, leaf in unique.items() if isinstance(leaf, Tensor) and not is_dtensor(leaf)}


def _sketch(summary: TensorSummary) -> Sketch:
    return np.frombuffer(summary.sketch, np.float32)


def _start_tracking(leaves: dict[int, Tensor]) -> None:
    """Start from what `.grad` holds now, for the leaves that are not tracked yet or whose gradient was cleared."""
    everything = {key: tracked.leaf for key, tracked in _tracked.items()} | leaves
    gradients = {key: gradient for key, leaf in everything.items() if (gradient := leaf.grad) is not None}
    now = dict(zip(gradients, summaries.measure(list(gradients.values())), strict=True))
    for key, leaf in everything.items():
        sketch, norm = now.get(key, (ZERO, 0))
        if key in _tracked and (not norm or _tracked[key].is_from_grad_call):
            del _tracked[key]
        if key in leaves and key not in _tracked:
            _tracked[key] = _ExpectedGradient(leaf, sketch)


def _make_hooks(key: int) -> tuple[Any, Any]:
    return functools.partial(_before_users_hooks, key), functools.partial(_after_users_hooks, key)


def _before_users_hooks(key: int, gradient: Tensor | None) -> None:
    """Take a leaf's gradient before the script's own hooks, which may change it in place."""
    if gradient is None or not _engine_calls or not _engine_calls[-1].writes_gradients or key not in _tracked:
        return
    with introspection.without_overrides():
        if introspection.has_several_hooks(_tracked[key].leaf):
            gradient = _before_hooks[key] = gradient.detach().clone()
        if summaries.is_small(gradient):
            _engine_calls[-1].small.append((key, gradient))
            return
    with recorder.probing():
        _engine_calls[-1].measured.append((key, summaries.measure([gradient])[0]))


def _after_users_hooks(key: int, gradient: Tensor) -> None:
    """Notice whether the script's own hooks have clamped the gradient."""
    if (before := _before_hooks.pop(key, None)) is not None and is_plain_dense(before) and before.is_floating_point():
        with recorder.probing():
            low, high = gradient.min(), gradient.max()
            # A hook that masks or scales leaves other values than a clamp would.
            if low < 0 < high and not gradient.equal(before) and gradient.equal(before.clamp(low, high)):
                _clamped_in_hooks[key] = introspection.last_hook_line(_tracked[key].leaf) or here()


def _run(run: Callable[[], Any], roots: Roots, call: _EngineCall) -> tuple[Any, LossInfo]:
    """Run autograd's engine, and describe the loss. Each mean in it gets, as its gradient, its weight in the loss."""
    weights: list[Tensor | None] = []
    handles, counts, divisors = [], [], []
    with recorder.probing():
        means = [
            node
            for root in roots
            if isinstance(root, Tensor) and root.numel() == 1
            for node in introspection.means_in(root)
        ]
        counts = [count for root in roots if isinstance(root, Tensor) for count in introspection.counts_in(root)]
        divisors = [each for root in roots if isinstance(root, Tensor) for each in introspection.divisors_in(root)]
        handles = [node.register_prehook(lambda gradients: weights.append(gradients[0])) for node in means]
    _engine_calls.append(call)
    try:
        result, loss = run(), LossInfo()
    finally:
        _engine_calls.pop()
        for handle in handles:
            handle.remove()
    with recorder.probing():
        numbers = [float(one.abs()) for one in weights if one is not None and one.numel() == 1]
        scaled = tuple(number / GradientEdits.loss_scale for number in numbers)
        loss = LossInfo(scaled, dist.is_initialized() and dist.get_world_size() in divisors, tuple(counts), here())
    return result, loss


def track_backward(run: Callable[[], Any], roots: Roots, leaves: Sequence[Tensor]) -> Any:
    """Run a backward pass, and add its gradients to what is expected in the leaves."""
    is_nested = any(outer.writes_gradients for outer in _engine_calls)  # as under a reentrant checkpoint
    with recorder.probing():
        trackable = _trackable(leaves)
        if is_nested:
            _tracked.update(
                {key: _ExpectedGradient(leaf, ZERO) for key, leaf in trackable.items() if key not in _tracked}
            )
        else:
            _start_tracking(trackable)
        for key, leaf in trackable.items():
            introspection.surround_hooks(leaf, functools.partial(_make_hooks, key))
    if is_nested and _engine_calls[-1].writes_gradients:
        return run()
    result, loss = _run(run, roots, call := _EngineCall(writes_gradients=True))
    with recorder.probing():
        keys, gradients = [key for key, _ in call.small], [gradient for _, gradient in call.small]
        for key, (sketch, norm) in (*call.measured, *zip(keys, summaries.measure(gradients), strict=True)):
            tracked = _tracked[key]
            tracked.expected, tracked.norm = tracked.expected + sketch, norm
            if not tracked.losses or tracked.losses[-1] is not loss:
                tracked.losses.append(loss)
    return result


def track_grad(run: Callable[[], Any], roots: Roots, inputs: Roots, retains_graph: bool) -> Any:
    """Follow `autograd.grad`, for a script that assigns its gradients."""
    wanted = not in_backward() and all(isinstance(one, torch.nn.Parameter) for one in inputs)
    results, loss = _run(run, roots if wanted else (), _EngineCall(writes_gradients=False))
    with recorder.probing():
        pairs = zip(inputs, results, strict=True) if wanted else ()
        returned = [
            (leaf, one)
            for leaf, one in pairs
            if isinstance(leaf, Tensor) and one is not None and one.shape == leaf.shape
        ]
        for (leaf, _), (sketch, norm) in zip(returned, summaries.measure([one for _, one in returned]), strict=True):
            if id(leaf) not in _tracked or _tracked[id(leaf)].is_from_grad_call:
                _tracked[id(leaf)] = _ExpectedGradient(leaf, sketch, [], [loss], norm, is_from_grad_call=True)
    return results


def _edit(run: Callable[[], Any], leaves: Iterable[Tensor], is_clipping: bool) -> Any:
    """Run a known change of the gradients, which ends one segment and starts the next."""
    gradients: dict[int, Tensor] = {}
    before: list[TensorSummary] = []
    with recorder.probing():
        trackable = _trackable(leaves)
        gradients = {key: gradient for key, leaf in trackable.items() if (gradient := leaf.grad) is not None}
        before = summaries.summarise(list(gradients.values()))
    GradientEdits.is_editing = True
    try:
        result = run()
    finally:
        GradientEdits.is_editing = False
    with recorder.probing():
        line = here()
        for key, old, new in zip(gradients, before, summaries.summarise(list(gradients.values())), strict=True):
            tracked = _tracked.setdefault(key, _ExpectedGradient(trackable[key], ZERO))
            clip = ClipCall(line, old.digest != new.digest) if is_clipping else None
            tracked.segments.append(GradientSegment(tracked.expected.tobytes(), old, clip))
            tracked.expected = _sketch(new)
    return result


def local_gradient_of(parameter: Tensor, gradient: TensorSummary) -> LocalGradient:
    tracked = _tracked.get(id(parameter)) or _ExpectedGradient(parameter, ZERO)
    last = GradientSegment(tracked.expected.tobytes(), gradient, None)
    return LocalGradient([*tracked.segments, last], tracked.losses, tracked.norm, _clamped_in_hooks.get(id(parameter)))


def forget(stepped: list[Tensor], held_by_optimizers: Callable[[], set[int]]) -> None:
    """Forget the parameters that were stepped, and those that no optimizer holds."""
    for key in map(id, stepped):
        _tracked.pop(key, None)
        _clamped_in_hooks.pop(key, None)
    if _tracked:
        for key in _tracked.keys() - held_by_optimizers():
            del _tracked[key]


def install() -> None:
    def around_clipping(call: ClippingCall) -> Any:
        return _edit(call.run, call.parameters, is_clipping=call.scaler is None) if call.effect else call.run()

    intercept_clipping(around_clipping, lambda measure, tensors: measure(tensors))

    def clamp(original: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        run, owners = functools.partial(original, tensor, *args, **kwargs), []
        if not torch.compiler.is_compiling() and not in_backward() and not GradientEdits.is_editing:
            with recorder.probing():
                owners = [one.leaf for one in _tracked.values() if _is_same_memory(one.leaf.grad, tensor)]
        return _edit(run, owners, is_clipping=True) if owners else run()

    for name in ("clamp_", "clip_"):
        monkey_patch(Tensor, name)(clamp)

    @monkey_patch(torch.amp.GradScaler, "scale")
    def scale(original: Any, scaler: Any, outputs: Any) -> Any:
        GradientEdits.loss_scale = scaler.get_scale()
        return original(scaler, outputs)


def _is_same_memory(gradient: Tensor | None, tensor: Tensor) -> bool:
    return (
        gradient is not None
        and gradient.shape == tensor.shape
        and is_plain_dense(gradient)
        and is_plain_dense(tensor)
        and gradient.is_set_to(tensor)
    )

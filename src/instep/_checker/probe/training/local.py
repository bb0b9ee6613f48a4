"""Keeps an account of what this rank's own backward passes put into each gradient."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from instep._checker.journal import Clip, Line, Local, Loss, Stretch, Summary
from instep._checker.probe import summaries
from instep._checker.probe.recorder import here, recorder
from instep._checker.probe.summaries import ZERO, Sketch
from instep._tensors.kinds import is_ordinary
from instep._torch import spying
from instep._torch.autograd import Roots, in_backward
from instep._torch.clipping import Call, intercept_clipping
from instep._torch.tensors import is_dtensor
from instep._utils.wrapping import around


@dataclass
class _Account:
    leaf: Tensor
    expected: Sketch
    stretches: list[Stretch] = field(default_factory=list)
    losses: list[Loss] = field(default_factory=list)
    norm: float = 0.0
    is_offer: bool = False  # from `torch.autograd.grad`, so the script may or may not use it


@dataclass
class _Pass:
    """One call of autograd's engine."""

    writes_gradients: bool
    # By the leaf's id. Small ones wait, to be measured together.
    small: list[tuple[int, Tensor]] = field(default_factory=list)
    measured: list[tuple[int, tuple[Sketch, float]]] = field(default_factory=list)


class State:
    loss_scale = 1.0
    is_editing = False  # torch clips by value with `clamp_`


_accounts: dict[int, _Account] = {}
_passes: list[_Pass] = []
_before_hooks: dict[int, Tensor] = {}
_clamped_in_hooks: dict[int, Line] = {}


def _followed(leaves: Iterable[Any]) -> dict[int, Tensor]:
    unique = {id(leaf): leaf for leaf in leaves}
    return {key: leaf for key, leaf in unique.items() if isinstance(leaf, Tensor) and not is_dtensor(leaf)}


def _sketch(summary: Summary) -> Sketch:
    return np.frombuffer(summary.sketch, np.float32)


def _open(leaves: dict[int, Tensor]) -> None:
    """Start from what `.grad` holds now, for the leaves that have no account or whose gradient was cleared."""
    everything = {key: account.leaf for key, account in _accounts.items()} | leaves
    gradients = {key: gradient for key, leaf in everything.items() if (gradient := leaf.grad) is not None}
    now = dict(zip(gradients, summaries.measure(list(gradients.values())), strict=True))
    for key, leaf in everything.items():
        sketch, norm = now.get(key, (ZERO, 0))
        if key in _accounts and (not norm or _accounts[key].is_offer):
            del _accounts[key]
        if key in leaves and key not in _accounts:
            _accounts[key] = _Account(leaf, sketch)


def _make_hooks(key: int) -> tuple[Any, Any]:
    return functools.partial(_arrive, key), functools.partial(_leave_hooks, key)


def _arrive(key: int, gradient: Tensor | None) -> None:
    """Runs before the script's own hooks, which may change the gradient in place."""
    if gradient is None or not _passes or not _passes[-1].writes_gradients or key not in _accounts:
        return
    with spying.without_overrides():
        if spying.has_several_hooks(_accounts[key].leaf):
            gradient = _before_hooks[key] = gradient.detach().clone()
        if summaries.is_small(gradient):
            _passes[-1].small.append((key, gradient))
            return
    with recorder.aside():
        _passes[-1].measured.append((key, summaries.measure([gradient])[0]))


def _leave_hooks(key: int, gradient: Tensor) -> None:
    if (before := _before_hooks.pop(key, None)) is not None and is_ordinary(before) and before.is_floating_point():
        with recorder.aside():
            low, high = gradient.min(), gradient.max()
            # A hook that masks or scales leaves other values than a clamp would.
            if low < 0 < high and not gradient.equal(before) and gradient.equal(before.clamp(low, high)):
                _clamped_in_hooks[key] = spying.last_hook_line(_accounts[key].leaf) or here()


def _run(run: Callable[[], Any], roots: Roots, own: _Pass) -> tuple[Any, Loss]:
    """Each mean in the loss gets, as its gradient, the weight that the loss gives it."""
    weights: list[Tensor | None] = []
    handles, counts, divisors = [], [], []
    with recorder.aside():
        means = [
            node for root in roots if isinstance(root, Tensor) and root.numel() == 1 for node in spying.means_in(root)
        ]
        counts = [count for root in roots if isinstance(root, Tensor) for count in spying.counts_in(root)]
        divisors = [each for root in roots if isinstance(root, Tensor) for each in spying.divisors_in(root)]
        handles = [node.register_prehook(lambda gradients: weights.append(gradients[0])) for node in means]
    _passes.append(own)
    try:
        result, loss = run(), Loss()
    finally:
        _passes.pop()
        for handle in handles:
            handle.remove()
    with recorder.aside():
        numbers = [float(one.abs()) for one in weights if one is not None and one.numel() == 1]
        scaled = tuple(number / State.loss_scale for number in numbers)
        loss = Loss(scaled, dist.is_initialized() and dist.get_world_size() in divisors, tuple(counts), here())
    return result, loss


def follow_backward(run: Callable[[], Any], roots: Roots, leaves: Sequence[Tensor]) -> Any:
    is_nested = any(outer.writes_gradients for outer in _passes)  # as under a reentrant checkpoint
    with recorder.aside():
        followed = _followed(leaves)
        if is_nested:
            _accounts.update({key: _Account(leaf, ZERO) for key, leaf in followed.items() if key not in _accounts})
        else:
            _open(followed)
        for key, leaf in followed.items():
            spying.surround_hooks(leaf, functools.partial(_make_hooks, key))
    if is_nested and _passes[-1].writes_gradients:
        return run()
    result, loss = _run(run, roots, own := _Pass(writes_gradients=True))
    with recorder.aside():
        keys, gradients = [key for key, _ in own.small], [gradient for _, gradient in own.small]
        for key, (sketch, norm) in (*own.measured, *zip(keys, summaries.measure(gradients), strict=True)):
            account = _accounts[key]
            account.expected, account.norm = account.expected + sketch, norm
            if not account.losses or account.losses[-1] is not loss:
                account.losses.append(loss)
    return result


def follow_grad(run: Callable[[], Any], roots: Roots, inputs: Roots, retains_graph: bool) -> Any:
    """Follow `autograd.grad`, for a script that assigns its gradients."""
    wanted = not in_backward() and all(isinstance(one, torch.nn.Parameter) for one in inputs)
    results, loss = _run(run, roots if wanted else (), _Pass(writes_gradients=False))
    with recorder.aside():
        pairs = zip(inputs, results, strict=True) if wanted else ()
        offers = [
            (leaf, one)
            for leaf, one in pairs
            if isinstance(leaf, Tensor) and one is not None and one.shape == leaf.shape
        ]
        for (leaf, _), (sketch, norm) in zip(offers, summaries.measure([one for _, one in offers]), strict=True):
            if id(leaf) not in _accounts or _accounts[id(leaf)].is_offer:
                _accounts[id(leaf)] = _Account(leaf, sketch, [], [loss], norm, is_offer=True)
    return results


def _edit(run: Callable[[], Any], leaves: Iterable[Tensor], is_clipping: bool) -> Any:
    """A known change ends one stretch and starts the next."""
    gradients: dict[int, Tensor] = {}
    before: list[Summary] = []
    with recorder.aside():
        followed = _followed(leaves)
        gradients = {key: gradient for key, leaf in followed.items() if (gradient := leaf.grad) is not None}
        before = summaries.summarise(list(gradients.values()))
    State.is_editing = True
    try:
        result = run()
    finally:
        State.is_editing = False
    with recorder.aside():
        line = here()
        for key, old, new in zip(gradients, before, summaries.summarise(list(gradients.values())), strict=True):
            account = _accounts.setdefault(key, _Account(followed[key], ZERO))
            clip = Clip(line, old.digest != new.digest) if is_clipping else None
            account.stretches.append(Stretch(account.expected.tobytes(), old, clip))
            account.expected = _sketch(new)
    return result


def account_of(parameter: Tensor, gradient: Summary) -> Local:
    account = _accounts.get(id(parameter)) or _Account(parameter, ZERO)
    last = Stretch(account.expected.tobytes(), gradient, None)
    return Local([*account.stretches, last], account.losses, account.norm, _clamped_in_hooks.get(id(parameter)))


def close(stepped: list[Tensor], held_by_optimizers: Callable[[], set[int]]) -> None:
    for key in map(id, stepped):
        _accounts.pop(key, None)
        _clamped_in_hooks.pop(key, None)
    if _accounts:
        for key in _accounts.keys() - held_by_optimizers():
            del _accounts[key]


def install() -> None:
    def around_clipping(call: Call) -> Any:
        return _edit(call.run, call.parameters, is_clipping=call.scaler is None) if call.words else call.run()

    intercept_clipping(around_clipping, lambda measure, tensors: measure(tensors))

    def clamp(original: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        run, owners = functools.partial(original, tensor, *args, **kwargs), []
        if not torch.compiler.is_compiling() and not in_backward() and not State.is_editing:
            with recorder.aside():
                owners = [one.leaf for one in _accounts.values() if _is_same_memory(one.leaf.grad, tensor)]
        return _edit(run, owners, is_clipping=True) if owners else run()

    for name in ("clamp_", "clip_"):
        around(Tensor, name)(clamp)

    @around(torch.amp.GradScaler, "scale")
    def scale(original: Any, scaler: Any, outputs: Any) -> Any:
        State.loss_scale = scaler.get_scale()
        return original(scaler, outputs)


def _is_same_memory(gradient: Tensor | None, tensor: Tensor) -> bool:
    return (
        gradient is not None
        and gradient.shape == tensor.shape
        and is_ordinary(gradient)
        and is_ordinary(tensor)
        and gradient.is_set_to(tensor)
    )

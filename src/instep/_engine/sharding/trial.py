"""Tries on small tensors whether an unknown optimizer gives the same weights whole and in two shards.

Its class does not show that. A norm over all gradients, for one, would silently become a norm over one rank's.
"""

from __future__ import annotations

import copy
import inspect
from collections import OrderedDict, defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from instep._tensors.kinds import is_lazy
from instep._torch import rng
from instep._torch.optim import only_global_hook, parameters_of, plain_settings

_STEPS, _WIDEST = 4, 4
_TOLERANCE = 1e-3  # of an update's size


class Outcome(NamedTuple):
    is_the_same: bool
    moves_without_gradient: bool


def step_in_halves(optimizer: Optimizer) -> Outcome:
    put_back = rng.keep()
    try:
        with only_global_hook(lambda *_: None), torch.inference_mode(False):
            return _compare(_Twin(optimizer, None), [_Twin(optimizer, 0), _Twin(optimizer, 1)])
    finally:
        put_back()


def _compare(whole: _Twin, halves: list[_Twin]) -> Outcome:
    for step in range(_STEPS):
        before = [weight.detach().clone() for weight in whole.weights]
        for duplicate in (whole, *halves):
            duplicate.step(step)
        for index, (start, expected) in enumerate(zip(before, whole.weights, strict=True)):
            found = halves[index % 2].weights[index].detach()
            if (found - expected).abs().sum() > _TOLERANCE * (expected - start).abs().sum():
                return Outcome(is_the_same=False, moves_without_gradient=False)
            halves[1 - index % 2].weights[index].detach().copy_(found)
        if any(half.settings() != whole.settings() for half in halves):
            return Outcome(is_the_same=False, moves_without_gradient=False)
    return Outcome(is_the_same=True, moves_without_gradient=whole.moves_without_gradient())


def _noise(seed: int, shape: list[int] | torch.Size, like: Tensor) -> Tensor:
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32, device="cpu")
    return values.to(like.device, like.dtype)


class _Twin:
    """A copy of an optimizer on small parameters. It steps those with an even or an odd index, or all."""

    def __init__(self, optimizer: Optimizer, half: int | None) -> None:
        self._optimizer = object.__new__(type(optimizer))
        self.weights: list[Tensor] = []
        stand_ins: dict[int, Any] = {id(optimizer): self._optimizer, id(optimizer.state): defaultdict(dict)}
        for index, parameter in enumerate(parameters_of(optimizer)):
            shape = [_WIDEST] * 2 if is_lazy(parameter) else [min(size, _WIDEST) for size in parameter.shape]
            small = nn.Parameter(_noise(index, shape, parameter), requires_grad=parameter.is_floating_point())
            vars(small).update(vars(parameter))  # such as a mark that exempts it from weight decay
            self.weights.append(stand_ins.setdefault(id(parameter), small))
            if state := _shrunk(optimizer.state.get(parameter, {}), parameter, small):
                stand_ins[id(optimizer.state)][small] = state
        attributes = dict(vars(optimizer))
        attributes.update({key: OrderedDict() for key in attributes if key.endswith("_hooks")})
        attributes.pop("step", None)  # a scheduler's wrapper, which would step the real one
        vars(self._optimizer).update(copy.deepcopy(attributes, stand_ins))
        own = set(map(id, self.weights if half is None else self.weights[half::2]))
        for group in self._optimizer.param_groups:
            if "lr" in group and not group["lr"]:  # at the start of a warm-up
                group["lr"] = 0.01
            is_own = [id(weight) in own for weight in group["params"]]
            for key in group.keys() & {"params", "param_names"}:
                group[key] = [item for item, stays in zip(group[key], is_own, strict=True) if stays]

    def step(self, number: int) -> None:
        def closure() -> Any:
            """Set the gradients.

            Each gradient depends on all weights, and their sizes vary, so that any shared norm matters.
            """
            shift = sum(float(weight.detach().abs().sum()) for weight in self.weights) % 1
            for index, weight in enumerate(self.weights):
                scale = 10.0 ** ((index + 2 * number) % 3)
                gradient = (_noise(7919 * (number + 1) + index, weight.shape, weight) + shift) * scale
                weight.grad = gradient if weight.requires_grad else None
            return torch.tensor(1.0 + shift)

        rng.seed_from("trial", number)
        closure()
        takes_closure = "closure" in inspect.signature(self._optimizer.step).parameters
        if takes_closure:
            self._optimizer.step(closure=closure)
        else:
            self._optimizer.step()

    def settings(self) -> list[dict[str, Any]]:
        return [plain_settings(self._optimizer, group) for group in self._optimizer.param_groups]

    def moves_without_gradient(self) -> bool:
        before = [weight.detach().clone() for weight in self.weights]
        for weight in self.weights:
            weight.grad = None
        try:
            self._optimizer.step()
        except (AttributeError, TypeError):  # it needs a gradient for every parameter
            return False
        return not all(map(torch.equal, before, self.weights))


def _shrunk(state: dict[str, Any], parameter: Tensor, small: Tensor) -> dict[str, Any]:
    """State that the constructor has made must be there. Other state is made again at the first step."""
    shapes = {value.shape for value in state.values() if isinstance(value, Tensor) and value.dim()}
    if not state or shapes - {parameter.shape}:
        return {}
    corner = tuple(map(slice, small.shape))
    return {
        key: value[corner].clone() if isinstance(value, Tensor) and value.dim() else copy.deepcopy(value)
        for key, value in state.items()
    }

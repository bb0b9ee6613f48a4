"""Tests on small tensors whether an unknown optimizer gives the same weights whole and in two shards.

Its class does not show that. A norm over all gradients, for example, would silently become a norm over one rank's.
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
from instep._torch.optim import only_global_hook, parameters_of, plain_hyperparameters

_STEPS, _MAX_DIM_SIZE = 4, 4
_TOLERANCE = 1e-3  # relative to the size of an update


class TrialResult(NamedTuple):
    """How an optimizer has behaved in the trial."""

    gives_same_weights: bool  # in two shards as when it is whole
    moves_without_gradient: bool  # a step changes parameters whose `.grad` is None


def run(optimizer: Optimizer) -> TrialResult:
    """Run the trial on copies of the optimizer. The original, the global RNGs and the hooks see none of it."""
    with rng.preserved(), only_global_hook(lambda *_: None), torch.inference_mode(False):
        whole = _SmallOptimizerCopy(optimizer, None)
        if not _give_same_weights(whole, [_SmallOptimizerCopy(optimizer, half) for half in (0, 1)]):
            return TrialResult(gives_same_weights=False, moves_without_gradient=False)
        return TrialResult(gives_same_weights=True, moves_without_gradient=whole.moves_without_gradient())


def _give_same_weights(whole: _SmallOptimizerCopy, halves: list[_SmallOptimizerCopy]) -> bool:
    """Step all three a few times, and say whether the halves together always do what the whole does."""
    for step in range(_STEPS):
        before = [weight.detach().clone() for weight in whole.weights]
        for optimizer in (whole, *halves):
            optimizer.step(step)
        for index, (start, expected) in enumerate(zip(before, whole.weights, strict=True)):
            owner, other = halves[index % 2], halves[1 - index % 2]
            found = owner.weights[index].detach()
            if (found - expected).abs().sum() > _TOLERANCE * (expected - start).abs().sum():
                return False
            other.weights[index].detach().copy_(found)
        if any(half.settings() != whole.settings() for half in halves):
            return False
    return True


class _SmallOptimizerCopy:
    """A copy of an optimizer on small parameters. It steps those whose index modulo 2 is `half`, or all for None."""

    def __init__(self, optimizer: Optimizer, half: int | None) -> None:
        self._optimizer = object.__new__(type(optimizer))
        self.weights: list[Tensor] = []
        state: dict[Tensor, Any] = defaultdict(dict)
        # `deepcopy` takes these for copies that it has made already, wherever the optimizer refers to the originals.
        memo: dict[int, Any] = {id(optimizer): self._optimizer, id(optimizer.state): state}
        for index, parameter in enumerate(parameters_of(optimizer)):
            shape = [_MAX_DIM_SIZE] * 2 if is_lazy(parameter) else [min(n, _MAX_DIM_SIZE) for n in parameter.shape]
            small = nn.Parameter(_noise(index, shape, parameter), requires_grad=parameter.is_floating_point())
            vars(small).update(vars(parameter))  # such as a mark that exempts it from weight decay
            self.weights.append(memo.setdefault(id(parameter), small))
            if small_state := _shrink_state(optimizer.state.get(parameter, {}), parameter, small):
                state[small] = small_state
        attributes = dict(vars(optimizer))
        attributes.update({key: OrderedDict() for key in attributes if key.endswith("_hooks")})
        attributes.pop("step", None)  # a scheduler's wrapper, which would step the original
        vars(self._optimizer).update(copy.deepcopy(attributes, memo))

        own_ids = set(map(id, self.weights if half is None else self.weights[half::2]))
        for group in self._optimizer.param_groups:
            if "lr" in group and not group["lr"]:  # at the start of a warm-up
                group["lr"] = 0.01
            is_own = [id(weight) in own_ids for weight in group["params"]]
            for key in group.keys() & {"params", "param_names"}:
                group[key] = [item for item, stays in zip(group[key], is_own, strict=True) if stays]

    def step(self, number: int) -> None:
        """Step on made-up gradients. Each depends on all weights, and their sizes vary, so any shared norm matters."""

        def closure() -> Any:
            shift = sum(float(weight.detach().abs().sum()) for weight in self.weights) % 1
            for index, weight in enumerate(self.weights):
                scale = 10.0 ** ((index + 2 * number) % 3)
                gradient = (_noise(7919 * (number + 1) + index, weight.shape, weight) + shift) * scale
                weight.grad = gradient if weight.requires_grad else None
            return torch.tensor(1.0 + shift)

        rng.seed_from("trial", number)
        closure()
        if "closure" in inspect.signature(self._optimizer.step).parameters:
            self._optimizer.step(closure=closure)
        else:
            self._optimizer.step()

    def settings(self) -> list[dict[str, Any]]:
        return [plain_hyperparameters(self._optimizer, group) for group in self._optimizer.param_groups]

    def moves_without_gradient(self) -> bool:
        """Step with no gradients, and say whether any weight has changed."""
        before = [weight.detach().clone() for weight in self.weights]
        for weight in self.weights:
            weight.grad = None
        try:
            self._optimizer.step()
        except (AttributeError, TypeError):  # it needs a gradient for every parameter
            return False
        return not all(map(torch.equal, before, self.weights))


def _noise(seed: int, shape: list[int] | torch.Size, like: Tensor) -> Tensor:
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32, device="cpu")
    return values.to(like.device, like.dtype)


def _shrink_state(state: dict[str, Any], parameter: Tensor, small: Tensor) -> dict[str, Any]:
    """Cut a parameter's state down to the shape of `small`, since some optimizers make theirs in the constructor.

    If it has tensors of other shapes, return none, and leave it to the first step to make it again.
    """
    shapes = {value.shape for value in state.values() if isinstance(value, Tensor) and value.dim()}
    if not state or shapes - {parameter.shape}:
        return {}
    corner = tuple(map(slice, small.shape))
    return {
        key: value[corner].clone() if isinstance(value, Tensor) and value.dim() else copy.deepcopy(value)
        for key, value in state.items()
    }

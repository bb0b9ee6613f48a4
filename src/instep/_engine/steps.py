"""Sees to it that optimizers, clipping and loss scalers meet only averaged gradients."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from instep._base.errors import InstepError, name_some, warn
from instep._engine import gradients, optimizers, tree
from instep._engine.coordinator import Coordinator
from instep._engine.header import Kind
from instep._engine.model import Model
from instep._engine.registry import registry
from instep._engine.rounds import Round
from instep._torch.autograd import in_backward, untraced
from instep._torch.optim import after_closure, closure_of, in_nested_step, parameters_of

_warned: weakref.WeakKeyDictionary[Optimizer, set[str]] = weakref.WeakKeyDictionary()
# Each step asks the same of the same optimizers.
_as_set: Callable[[tuple[int, ...]], frozenset[int]] = functools.lru_cache(8)(frozenset)
_difference = functools.lru_cache(8)(frozenset[int].difference)


class _Holdings:
    """Where some parameters belong. Those of models that are local just now are kept apart."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        ids = _as_set(tuple(map(id, parameters)))
        self.foreign = self._foreign(ids)
        unsure = self.foreign or any(model.tree.outdated for model in registry.models())
        if unsure and registry.lock.acquire(blocking=False):
            try:
                registry.refresh()
            finally:
                registry.lock.release()
            self.foreign = self._foreign(ids)
        self.shared: dict[Coordinator, dict[Model, int]] = {}
        self.local: dict[Model, int] = {}
        for model in registry.models():
            if (registry.pauses or model.step_is_local) and (held := model.holding(ids)):
                self.local[model] = held
        for model in self.local:
            ids -= model.tree.ids
        for coordinator in registry.coordinators:
            for model in coordinator.models if ids and not coordinator.closed else ():
                if not model.released and (held := model.holding(ids) & model.owned):
                    self.shared.setdefault(coordinator, {})[model] = held

    @staticmethod
    def _foreign(ids: frozenset[int]) -> frozenset[int]:
        return _difference(ids, *(model.tree.ids for model in registry.models()))

    def settle(self, doing: str, stepping: bool = False, needs_fresh: bool = False) -> None:
        """Run a round if any gradient may be local. All ranks that run the same code decide alike."""
        for coordinator, held in self.shared.items():
            doubtful = {model: _doubtful(model, mask, needs_fresh) for model, mask in held.items()}
            if not any(doubtful.values()) and not (stepping and any(model.buffers.owed for model in held)):
                continue
            with registry.lock:
                for model, mask in doubtful.items():
                    model.fired = mask
                registry.refresh()
                registry.refuse_outgrown(coordinator)
                Round(coordinator, Kind.STEP, doing).run()


def _doubtful(model: Model, held: int, needs_fresh: bool) -> int:
    if model.options.replicas_may_differ:
        return 0
    now = gradients.Reading(model.tree.parameters())
    # A write through `.data` leaves the mark, so it counts for one step only.
    return now.unmarked(held) | held & now.present & (model.pending | (~model.fresh if needs_fresh else 0))


@untraced
def before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not registry.coordinators:
        return None
    parameters = parameters_of(optimizer)
    holdings = _Holdings(parameters)
    if holdings.foreign and tree.replaced:
        _warn_of_replaced(optimizer, [p for p in parameters if id(p) in holdings.foreign])
    if not holdings.shared:
        return None
    if in_backward():
        raise InstepError(
            f"{type(optimizer).__name__}.step() ran inside backward, before the gradients were averaged.\n"
            "instep does not support an optimizer in backward: step after backward() returns."
        )
    for coordinator in holdings.shared:
        coordinator.refuse_capture("optimizer.step")
        coordinator.transport.note_step()  # first, so that an abort from now on counts against the weights
        coordinator.transport.check()
    has_closure = closure_of(args, kwargs) is not None
    outermost = not in_nested_step()
    holdings.settle("optimizer.step", stepping=True, needs_fresh=outermost and not has_closure)
    if not has_closure:
        return None

    @untraced
    def settle_again(loss: Any) -> Any:
        holdings = _Holdings(parameters)
        holdings.settle("optimizer.step", stepping=True, needs_fresh=outermost)
        for coordinator in holdings.shared if _steers_by_loss(type(optimizer)) else ():
            loss = _mean_loss(coordinator, loss)
        return loss

    return after_closure(args, kwargs, settle_again)


@untraced
def after_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if not registry.coordinators or in_nested_step():
        return
    holdings = _Holdings(parameters_of(optimizer))
    for model, held in holdings.local.items():
        model.trains_locally = True
        model.pending &= ~held
    for coordinator, models in holdings.shared.items():
        coordinator.steps += 1
        coordinator.transport.note_step()
        optimizers.remember(optimizer)
        for model, held in models.items():
            model.fresh &= ~held


def _steers_by_loss(kind: type[Optimizer]) -> bool:
    """An optimizer that cannot do without a closure, like LBFGS, decides by the value that it returns."""
    closure = inspect.signature(kind.step).parameters.get("closure")
    return issubclass(kind, torch.optim.LBFGS) or (closure is not None and closure.default is closure.empty)


def _mean_loss(coordinator: Coordinator, loss: Any) -> Any:
    is_number = isinstance(loss, int | float) or (isinstance(loss, Tensor) and loss.numel() == 1)
    value = loss.item() if is_number and isinstance(loss, Tensor) else loss
    row = torch.tensor([value if is_number else 0, is_number], dtype=torch.float64, device="cpu")
    total, given = coordinator.gather_rows(row, "the end of a closure").sum(0).tolist()
    if not given:
        return loss
    mean = total / coordinator.transport.size
    return torch.full_like(loss, mean) if isinstance(loss, Tensor) else mean


def _warn_of_replaced(optimizer: Optimizer, parameters: list[Tensor]) -> None:
    heard = _warned.setdefault(optimizer, set())
    if names := sorted({tree.replaced[p] for p in parameters if p in tree.replaced} - heard):
        heard.update(names)
        warn(
            f"this {type(optimizer).__name__} still holds parameters that the model has replaced: "
            f"{name_some(names)}. Steps on them do not change the model. Build a new optimizer, or put "
            "the new parameters in its param_groups."
        )


def around_clipping(run: Callable[[], Any], parameters: list[Tensor]) -> Any:
    """The clip of a mean is not the mean of clips. Equal gradients stay equal, and so keep their mark."""
    if not registry.coordinators or in_backward():
        return run()
    holdings = _Holdings(parameters)
    holdings.settle("gradient clipping")
    result = run()
    # A norm that takes in local gradients differs from rank to rank.
    if not holdings.local and not any(p.requires_grad for p in parameters if id(p) in holdings.foreign):
        gradients.mark_averaged([p.grad for p in parameters if p.grad is not None and id(p) not in holdings.foreign])
    return result

"""Says what is to blame for a parameter, as far as this rank alone can tell."""

from __future__ import annotations

import weakref

from torch import Tensor
from torch.optim import Optimizer

from instep._checker.journal import Line
from instep._checker.probe.model import changes, unwrapped_tensors, wrappers
from instep._checker.probe.model.wrappers import WrapperRecord
from instep._checker.probe.recorder import here, recorder
from instep._checker.probe.training import backward_passes
from instep._checker.probe.training.backward_passes import GradientOrigin
from instep._torch.optim import parameters_of
from instep._torch.stock_ddp import keeps_replicas_equal

_stale: set[int] = set()
_optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()


def for_gradient(wrapper: WrapperRecord | None, name: str, parameter: Tensor) -> GradientOrigin:
    """Return why this gradient would differ between ranks, if it does."""
    origin = backward_passes.origins.get(id(parameter)) or GradientOrigin("by hand")
    if wrapper is None and (unwrapping := wrappers.unwrapping_of(parameter)):
        return GradientOrigin("dropped", unwrapping.line, unwrapping.where)
    if wrapper is None or not wrapper.is_ddp:
        return GradientOrigin(
            "never wrapped" if wrapper or unwrapped_tensors.describe(parameter).is_in_a_module else "in no module"
        )
    if not wrapper.tracks(parameter):
        return _untracked(wrapper, name, parameter, origin.calls_before)
    if wrapper.unfinished_at is not None:
        return GradientOrigin("reported")
    by_hook = origin.cause == "edited" and wrapper.hook is not None and not keeps_replicas_equal(wrapper.hook)
    return GradientOrigin("hook", wrapper.hooked_at) if by_hook else origin


def _untracked(wrapper: WrapperRecord, name: str, parameter: Tensor, calls_before: int = 0) -> GradientOrigin:
    if id(parameter) in wrapper.ids_at_start:
        change = "cast" if id(parameter) in wrapper.tracked else "unfrozen"
    else:
        change = "replaced" if name in wrapper.named_at_start else "added"
    return GradientOrigin("untracked", changes.changed_at.get(id(parameter)), change, calls_before)


def _successors(old: Tensor) -> list[Tensor]:
    """Return the trainable parameters that have replaced this one in its module."""
    replacement = changes.replaced.get(old)
    owner = replacement and replacement.owner()
    if owner is None or any(parameter is old for parameter in owner.parameters()):  # it has only moved
        return []
    return [parameter for parameter in changes.parameters_at(owner, replacement.key) if parameter.requires_grad]


def report_unfinished(wrapper: WrapperRecord, ddp_has_raised: bool = True) -> None:
    """Report the parameters that the reducer still waits for, or the change that cut them off from it."""
    now = wrapper.named()
    names = {id(parameter): name for name, parameter in now.items()}
    unused = []
    for name, old in wrapper.named_at_start.items():
        if id(old) not in wrapper.awaited:
            continue
        successors = [old] if id(old) in names else [now[name]] if name in now else _successors(old)
        successors = [successor for successor in successors if id(successor) in names and not wrapper.tracks(successor)]
        if not successors:
            unused.append(name)
        if ddp_has_raised and id(old) not in _stale:
            for successor in successors:
                origin = _untracked(wrapper, names[id(successor)], successor)
                recorder.report(origin.cause, origin.line or here(), [names[id(successor)]], origin.detail)
    if unused:
        recorder.report("unused", wrapper.unfinished_at or here(), unused)


def stale_in(optimizer: Optimizer) -> list[tuple[Line, list[Tensor]]]:
    """Return, for each replaced parameter in the optimizer, the line and the new parameters that no optimizer has."""
    olds = [
        p
        for p in parameters_of(optimizer)
        if changes.replaced and p in changes.replaced and id(p) not in backward_passes.origins
    ]
    held = held_by_optimizers() if olds else set()
    found = []
    for old in olds:
        if orphans := [new for new in _successors(old) if id(new) not in held]:
            _stale.add(id(old))
            found.append((changes.replaced[old].line, orphans))
    return found


def held_by_optimizers() -> set[int]:
    return {id(parameter) for optimizer in _optimizers for parameter in parameters_of(optimizer)}


def remember(optimizer: Optimizer) -> None:
    _optimizers.add(optimizer)

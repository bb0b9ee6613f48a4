"""Writes down each optimizer step: the gradients before it, the weights after it, and the suspects."""

from __future__ import annotations

import gc
import weakref
import zlib
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from instep._check.collectives import short
from instep._check.journal import Line, Reading, Summary, Symptom
from instep._check.probe import blame, collectives, passes, wrappers
from instep._check.probe.recorder import around, here, recorder
from instep._check.probe.summaries import summarise
from instep._check.probe.wrappers import Wrapper
from instep._tensors.kinds import is_lazy, unsupported
from instep._torch.autograd import in_backward, untraced
from instep._torch.optim import around_closure, in_nested_step, parameters_of
from instep._torch.spying import is_sharded
from instep._torch.tensors import without_compile_prefix

Holders = dict[int, tuple[Wrapper, str]]
_loose_names: dict[int, str] = {}
_first_lines: weakref.WeakKeyDictionary[Optimizer, Line] = weakref.WeakKeyDictionary()


class State:
    steps = 0
    gradients: dict[int, Summary] = {}  # noqa: RUF012
    calls = 0  # the script's collectives, up to the moment of `gradients`


def _name(parameter: Tensor, holders: Holders) -> str:
    if id(parameter) in holders:
        return holders[id(parameter)][1]
    if id(parameter) not in _loose_names and isinstance(parameter, nn.Parameter):
        # No wrapper leads to its model, so only the collector does.
        modules = [m for m in gc.get_objects() if issubclass(type(m), nn.Module) and "_modules" in vars(m)]
        children = {id(child) for module in modules for child in module.children()}
        for root in (module for module in modules if id(module) not in children):
            _loose_names.update((id(p), without_compile_prefix(name)) for name, p in root.named_parameters())
    return _loose_names.setdefault(id(parameter), f"a tensor of shape {list(parameter.shape)}")


def _is_comparable(parameter: Tensor) -> bool:
    return not (is_lazy(parameter) or unsupported(parameter) or is_sharded(parameter))


def _take_gradients(optimizer: Optimizer) -> None:
    with recorder.aside():
        comparable = filter(_is_comparable, parameters_of(optimizer))
        State.gradients = {id(p): summarise(p.grad) for p in comparable if p.grad is not None}
        State.calls = collectives.State.calls


@untraced
def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if in_nested_step() or in_backward():
        return None
    _take_gradients(optimizer)

    @untraced
    def take_again(loss: Any) -> Any:
        _take_gradients(optimizer)
        return loss

    return around_closure(args, kwargs, lambda closure: take_again(closure()))


@untraced
def _after_step(optimizer: Optimizer, *_: object) -> None:
    if in_nested_step() or in_backward():
        return
    State.steps += 1
    with recorder.aside():
        _write_step(optimizer)
    if State.steps >= recorder.settings["steps"]:
        recorder.park()


def _write_step(optimizer: Optimizer) -> None:
    line, holders, held = here(), wrappers.holders(), parameters_of(optimizer)
    touched = list(dict.fromkeys(holders[id(p)][0] for p in held if id(p) in holders))
    for replaced_at, orphans in blame.stale_in(optimizer):
        recorder.report("stale", replaced_at, [_name(new, holders) for new in orphans], f" at {short(line)}")
    for wrapper in touched:
        if wrapper.unfinished_at is not None:
            blame.report_unfinished(wrapper, ddp_has_raised=False)
        if not wrapper.is_ddp:
            _report_unsplit(wrapper, line)
    first_line = _first_lines.setdefault(optimizer, line)
    readings = {}
    # A script for nn.DataParallel knows of no ranks, so its copies have no cause to agree.
    if dist.is_initialized() or all(wrapper.is_ddp for wrapper in wrappers.newest_first()):
        everything = {id(p): p for p in (*held, *(p for wrapper in touched for p in wrapper.named().values()))}
        for index, parameter in enumerate(filter(_is_comparable, everything.values())):
            wrapper_, name = holders.get(id(parameter), (None, ""))
            if wrapper_ is None or not (wrapper_.ignores(name) or wrapper_.may_differ):
                key = f"{wrapper_.title} {name}" if wrapper_ else f"{short(first_line)} {index}"
                readings[key] = _read(parameter, wrapper_, _name(parameter, holders), line)
    for parameter in held:
        passes.origins.pop(id(parameter), None)
    joins = collectives.State.joins
    owners = [(wrapper.title, wrapper.peers, wrapper.reductions[joins]) for wrapper in touched] or first_line
    first = next(iter(readings), "")
    recorder.write(
        "step",
        optimizer=f"{type(optimizer).__name__} {zlib.crc32(first.encode())} {owners} {joins}",
        number=State.steps,
        line=line,
        world=dist.get_world_size() if dist.is_initialized() else 1,
        joins=joins,
        rates=[float(g["lr"]) for g in optimizer.param_groups if g.get("lr") is not None] if readings else [],
        parameters=readings,
    )


def _read(parameter: Tensor, wrapper: Wrapper | None, name: str, step_line: Line) -> Reading:
    gradient, origin = State.gradients.get(id(parameter)), blame.for_gradient(wrapper, name, parameter)
    suspect = Symptom(cause=origin.cause, line=origin.line or step_line, parameters=[], detail=origin.detail)
    return Reading(
        name=name,
        peers=wrapper.peers if wrapper else [],
        weight=summarise(parameter),
        gradient=gradient,
        suspect=None if gradient is None else suspect,
        unsynced=origin.cause in ("bypass", "untracked") and origin.calls_before == State.calls,
    )


def _report_unsplit(wrapper: Wrapper, step_line: Line) -> None:
    for name, parameter in wrapper.named().items():
        origin = passes.origins.get(id(parameter))
        if origin is not None and origin.cause == "bypass" and id(parameter) in State.gradients:
            recorder.report("bypass of DataParallel", origin.line or step_line, [name], origin.detail)


def install() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
    wrappers.on_unfinished.append(blame.report_unfinished)

    @around(Optimizer, "add_param_group")
    def add_group(original: Any, optimizer: Optimizer, param_group: dict[str, Any]) -> None:
        original(optimizer, param_group)
        blame.remember(optimizer)

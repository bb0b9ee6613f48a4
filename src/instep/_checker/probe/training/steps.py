"""Records each optimizer step: the gradients before it, the weights after it, and why they might differ."""

from __future__ import annotations

import functools
import math
import weakref
import zlib
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from instep._checker.journal import Line, ParameterSnapshot, Symptom, TensorSummary, file_and_line
from instep._checker.probe.model import buffers, unwrapped_tensors, wrappers
from instep._checker.probe.model.wrappers import Holders, WrapperRecord
from instep._checker.probe.recorder import here, recorder
from instep._checker.probe.summaries import summarise
from instep._checker.probe.training import backward_passes, blame, collectives, gathers, local_gradients
from instep._tensors.kinds import is_lazy, is_plain_dense, why_unsupported
from instep._torch.autograd import disable_compile, in_backward
from instep._torch.introspection import is_sharded
from instep._torch.optim import in_nested_step, parameters_of, wrap_closure
from instep._torch.stock_ddp import lets_replicas_diverge
from instep._utils.monkey_patching import monkey_patch

_shared_symptom = functools.cache(Symptom)  # a journal entry holds one object once
_first_lines: weakref.WeakKeyDictionary[Optimizer, Line] = weakref.WeakKeyDictionary()


class StepState:
    """The count of optimizer steps, and what was measured before the current one."""

    steps = 0
    gradients: dict[int, TensorSummary] = {}  # noqa: RUF012
    weights: dict[int, int] = {}  # noqa: RUF012 - digests from before the step
    calls = 0  # the script's collectives, up to the moment of `gradients`


def _name(parameter: Tensor, holders: Holders) -> str:
    return holders[id(parameter)][1] if id(parameter) in holders else unwrapped_tensors.describe(parameter).name


def _is_comparable(parameter: Tensor) -> bool:
    is_plain = is_plain_dense(parameter) and not parameter.is_meta  # nearly all are, and this is quicker to ask
    return (is_plain or not (is_lazy(parameter) or why_unsupported(parameter))) and not is_sharded(parameter)


def _why_left_out(parameter: Tensor, wrapper: WrapperRecord | None, name: str) -> str:
    if not _is_comparable(parameter):
        return "sharded, or not yet made"
    if wrapper and name in wrapper.ignored:
        return "ignored by DDP"
    return "local by its communication hook" if wrapper and lets_replicas_diverge(wrapper.hook) else ""


def _summarise_gradients(optimizer: Optimizer) -> None:
    with recorder.probing():
        comparable = filter(_is_comparable, parameters_of(optimizer))
        gradients = {id(p): gradient for p in comparable if (gradient := p.grad) is not None}
        StepState.gradients = dict(zip(gradients, summarise(list(gradients.values())), strict=True))
        StepState.calls = collectives.CollectiveCounts.calls


def _digest_weights(optimizer: Optimizer) -> None:
    """Digest the weights that the script may have averaged since the last step, as local SGD does."""
    with recorder.probing():
        carried = [p for p in parameters_of(optimizer) if _is_comparable(p) and collectives.may_have_carried(p)]
        StepState.weights = {id(p): summary.digest for p, summary in zip(carried, summarise(carried), strict=True)}


@disable_compile
def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if in_nested_step() or in_backward():
        return None
    _digest_weights(optimizer)
    _summarise_gradients(optimizer)

    @disable_compile
    def take_again(loss: Any) -> Any:
        _summarise_gradients(optimizer)
        return loss

    return wrap_closure(args, kwargs, lambda closure: take_again(closure()))


@disable_compile
def _after_step(optimizer: Optimizer, *_: object) -> None:
    if in_nested_step() or in_backward():
        return
    StepState.steps += 1
    with recorder.probing():
        _write_step(optimizer)
    if StepState.steps >= recorder.settings["steps"]:
        recorder.park()


def _write_step(optimizer: Optimizer) -> None:
    line, holders, held = here(), wrappers.holders(), parameters_of(optimizer)
    touched = list(dict.fromkeys(holders[id(p)][0] for p in held if id(p) in holders))
    for replaced_at, orphans in blame.stale_in(optimizer):
        recorder.report("stale", replaced_at, [_name(new, holders) for new in orphans], f" at {file_and_line(line)}")
    for wrapper in touched:
        if wrapper.unfinished_at is not None:
            blame.report_unfinished(wrapper, ddp_has_raised=False)
        if not wrapper.is_ddp:
            _report_unsplit(wrapper, line)
    first_line = _first_lines.setdefault(optimizer, line)
    everything: dict[int, Tensor] = {}
    # A script for nn.DataParallel knows of no ranks, so its copies have no cause to agree.
    if dist.is_initialized() or all(wrapper.is_ddp for wrapper in wrappers.newest_first()):
        everything = {id(p): p for p in held} | {key: p for key, (owner, _, p) in holders.items() if owner in touched}
    snapshots, left_out = _snapshot_all(list(everything.values()), holders, line, first_line)
    for parameter in held:
        backward_passes.origins.pop(id(parameter), None)
    local_gradients.forget(held, blame.held_by_optimizers)
    collectives.forget_lines()
    joins, by_wrappers = collectives.CollectiveCounts.joins, backward_passes.BackwardCounts.reductions
    owners = [(wrapper.title, wrapper.peers, wrapper.reductions[joins]) for wrapper in touched] or first_line
    first = next(iter(snapshots), "")
    recorder.write(
        "step",
        optimizer=f"{type(optimizer).__name__} {zlib.crc32(first.encode())} {owners} {joins}",
        number=StepState.steps,
        line=line,
        world=dist.get_world_size() if dist.is_initialized() else 1,
        joins=joins,
        rates=[float(g["lr"]) for g in optimizer.param_groups if g.get("lr") is not None] if snapshots else [],
        reductions={
            "ddp": by_wrappers[True],
            "script": collectives.CollectiveCounts.reductions,
            "data_parallel": by_wrappers[False],
        },
        loss=backward_passes.BackwardCounts.loss,
        gather=gathers.take_latest(),
        norm=math.hypot(*(snapshot.local.norm for snapshot in snapshots.values() if snapshot.local)),
        parameters=snapshots,
        left_out=left_out,
        buffers={name: found for wrapper in touched for name, found in buffers.read(wrapper).items()},
    )


def _snapshot_all(
    parameters: list[Tensor], holders: Holders, line: Line, first_line: Line
) -> tuple[dict[str, ParameterSnapshot], list[tuple[str, str]]]:
    """Return the snapshots, by keys that are the same on all ranks, and the reason and name of each one left out."""
    kept, left_out = [], []
    for parameter in parameters:
        wrapper, name, _ = holders.get(id(parameter)) or (None, unwrapped_tensors.describe(parameter).name, None)
        if reason := _why_left_out(parameter, wrapper, name):
            left_out.append((reason, name))
        else:
            kept.append((parameter, wrapper, name))
    snapshots = {}
    weights = summarise([parameter for parameter, *_ in kept])
    for index, ((parameter, wrapper, name), weight) in enumerate(zip(kept, weights, strict=True)):
        snapshot = _snapshot(parameter, wrapper, name, weight, line)
        if wrapper:
            snapshots[f"{wrapper.title} {name}"] = snapshot
        else:
            key = f"{file_and_line(first_line)} {index}"
            shape = None if unwrapped_tensors.describe(parameter).is_in_a_module else tuple(parameter.shape)
            snapshots[key] = snapshot._replace(
                generation=unwrapped_tensors.generation(key, parameter), bare_shape=shape
            )
    return snapshots, left_out


def _snapshot(
    parameter: Tensor, wrapper: WrapperRecord | None, name: str, weight: TensorSummary, step_line: Line
) -> ParameterSnapshot:
    gradient, origin = StepState.gradients.get(id(parameter)), blame.for_gradient(wrapper, name, parameter)
    hooked_at = wrapper.hooked_at if wrapper else None
    return ParameterSnapshot(
        name=name,
        owner=wrapper.title if wrapper else "",
        peers=wrapper.peers if wrapper else (),
        weight=weight,
        gradient=gradient,
        suspect=gradient and _shared_symptom(origin.cause, origin.line or step_line, (), origin.detail),
        unsynced=origin.cause in ("bypass", "untracked") and origin.calls_before == StepState.calls,
        local=gradient and local_gradients.local_gradient_of(parameter, gradient),
        reduced_at=hooked_at or collectives.line_for(parameter),
        has_hook=hooked_at is not None,
        is_frozen=not parameter.requires_grad,
        weight_before=StepState.weights.get(id(parameter)),
    )


def _report_unsplit(wrapper: WrapperRecord, step_line: Line) -> None:
    """Report gradients that did not come through an `nn.DataParallel` wrapper."""
    for name, parameter in wrapper.named().items():
        origin = backward_passes.origins.get(id(parameter))
        if origin is not None and origin.cause == "bypass" and id(parameter) in StepState.gradients:
            recorder.report("bypass of DataParallel", origin.line or step_line, [name], origin.detail)


def install() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
    wrappers.on_unfinished.append(blame.report_unfinished)

    @monkey_patch(Optimizer, "add_param_group")
    def add_group(original: Any, optimizer: Optimizer, param_group: dict[str, Any]) -> None:
        original(optimizer, param_group)
        blame.remember(optimizer)

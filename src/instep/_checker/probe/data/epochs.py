"""Notices a shuffling sampler whose order repeats in each epoch."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DistributedSampler

from instep._checker.journal import Line, Symptom
from instep._checker.probe.recorder import here, recorder, users_frames
from instep._checker.probe.script import syntax
from instep._checker.probe.training import backward_passes
from instep._utils.monkey_patching import monkey_patch


@dataclass
class _SamplerPass:
    """One iteration of a sampler. It counts once a backward trains on it: a peek or an evaluation may repeat."""

    order: tuple[int, int]
    line: Line
    will_repeat: bool = False
    evaluations_at_last_draw: int = 0
    saw_backward: bool = False


_untrained: weakref.WeakKeyDictionary[DistributedSampler[Any], _SamplerPass] = weakref.WeakKeyDictionary()
_last_orders: weakref.WeakKeyDictionary[DistributedSampler[Any], tuple[int, int]] = weakref.WeakKeyDictionary()
_forecasts: weakref.WeakKeyDictionary[DistributedSampler[Any], Symptom] = weakref.WeakKeyDictionary()
# The user's calls that last built the sampler or set its epoch.
_renewed_at: weakref.WeakKeyDictionary[DistributedSampler[Any], list[Line]] = weakref.WeakKeyDictionary()


def _will_repeat(sampler: DistributedSampler[Any]) -> bool:
    """Say whether a `for` takes this first pass, inside a loop in which the sampler was neither built nor set."""
    frames = users_frames()
    if sampler in _last_orders or type(sampler).__iter__ is not DistributedSampler.__iter__:
        return False
    if not frames or (drawing := syntax.advancing_loop(frames[0])) is None:
        return False
    outer = [(frame.f_code.co_filename, loop) for frame in frames for loop in syntax.loops_around(frame)]
    repeating = [(file, loop) for file, loop in outer if loop is not drawing and syntax.may_count_epochs(loop)]
    lines = {(file, number) for file, loop in repeating for number in syntax.lines_of(loop)}
    return bool(lines) and lines.isdisjoint(_renewed_at.get(sampler, ()))


def _withdraw_forecast(sampler: DistributedSampler[Any]) -> None:
    if symptom := _forecasts.pop(sampler, None):
        recorder.write("withdrawal", symptom=symptom)


def _count(sampler: DistributedSampler[Any]) -> None:
    """Count the sampler's pass as a training epoch, and report it if its order is that of the last one."""
    latest = _untrained.pop(sampler)
    _withdraw_forecast(sampler)
    if _last_orders.get(sampler) == latest.order:
        recorder.report("same order", latest.line, [], f"its epoch stays at {latest.order[0]}")
    elif latest.will_repeat:
        symptom = Symptom("same order", latest.line, detail="nothing has set its epoch inside the loop around it")
        _forecasts[sampler] = symptom
        recorder.write("forecast", symptom=symptom)
    _last_orders[sampler] = latest.order


def _count_passes() -> None:
    for sampler, latest in list(_untrained.items()):
        latest.saw_backward = True
        if latest.evaluations_at_last_draw == backward_passes.BackwardCounts.evaluations:
            _count(sampler)


def _tracked(sampler: DistributedSampler[Any], indices: Iterator[int]) -> Iterator[int]:
    """Yield the sampler's indices, and track this pass over them."""
    latest = _untrained[sampler] = _SamplerPass((sampler.epoch, sampler.seed), here())
    with recorder.probing():
        latest.will_repeat = _will_repeat(sampler)
    for index in indices:
        # A training step may hold a forward pass without gradients too, as a teacher's or a generator's.
        if latest.saw_backward and _untrained.get(sampler) is latest:
            _count(sampler)
        latest.evaluations_at_last_draw = backward_passes.BackwardCounts.evaluations
        yield index


def install() -> None:
    backward_passes.on_backward.append(_count_passes)

    @monkey_patch(DistributedSampler, "__iter__")
    def iterate(original: Any, sampler: DistributedSampler[Any]) -> Any:
        return _tracked(sampler, original(sampler)) if sampler.shuffle else original(sampler)

    def renew(original: Any, sampler: DistributedSampler[Any], *args: Any, **kwargs: Any) -> None:
        original(sampler, *args, **kwargs)
        _withdraw_forecast(sampler)
        _renewed_at[sampler] = list(map(syntax.line_of, users_frames()))

    for method in ("__init__", "set_epoch"):
        monkey_patch(DistributedSampler, method)(renew)

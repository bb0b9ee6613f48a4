"""Watches what comes in from outside: the sampler's order, and checkpoints."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.utils.data import DistributedSampler

from instep._check.journal import Line
from instep._check.probe import passes
from instep._check.probe.recorder import around, here, recorder


@dataclass
class _Pass:
    """One iteration of a sampler. It counts once a backward trains on it: a peek or an evaluation may repeat."""

    order: tuple[int, int]
    line: Line
    evaluations_at_last_draw: int = 0
    saw_backward: bool = False


_untrained: weakref.WeakKeyDictionary[DistributedSampler[Any], _Pass] = weakref.WeakKeyDictionary()
_last_orders: weakref.WeakKeyDictionary[DistributedSampler[Any], tuple[int, int]] = weakref.WeakKeyDictionary()


def _count(sampler: DistributedSampler[Any]) -> None:
    latest = _untrained.pop(sampler)
    if _last_orders.get(sampler) == latest.order:
        recorder.report("same order", latest.line, [], str(latest.order[0]))
    _last_orders[sampler] = latest.order


def _count_passes() -> None:
    for sampler, latest in list(_untrained.items()):
        latest.saw_backward = True
        if latest.evaluations_at_last_draw == passes.State.evaluations:
            _count(sampler)


def _followed(sampler: DistributedSampler[Any], indices: Iterator[int]) -> Iterator[int]:
    latest = _untrained[sampler] = _Pass((sampler.epoch, sampler.seed), here())
    for index in indices:
        # A training step may hold a forward pass without gradients too, as a teacher's or a generator's.
        if latest.saw_backward and _untrained.get(sampler) is latest:
            _count(sampler)
        latest.evaluations_at_last_draw = passes.State.evaluations
        yield index


def _bare(key: str) -> str:
    return ".".join(part for part in key.split(".") if part != "module")


def _check_load(state: Mapping[str, Any], missing: list[str], unexpected: list[str]) -> None:
    offered = {_bare(key): key for key in unexpected}
    if len(unexpected) >= len(state) and (wanted := [key for key in missing if _bare(key) in offered]):
        detail = f"the model wants {wanted[0]!r}, and the checkpoint has {offered[_bare(wanted[0])]!r}"
        recorder.report("prefix", here(), wanted, detail)


def install() -> None:
    passes.on_backward.append(_count_passes)

    @around(DistributedSampler, "__iter__")
    def iterate(original: Any, sampler: DistributedSampler[Any]) -> Any:
        return _followed(sampler, original(sampler)) if sampler.shuffle else original(sampler)

    @around(nn.Module, "load_state_dict")
    def load(original: Any, module: nn.Module, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        result = original(module, state_dict, *args, **kwargs)
        with recorder.aside():
            _check_load(state_dict, result.missing_keys, result.unexpected_keys)
        return result

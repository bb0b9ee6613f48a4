"""Finds parameters that no replicated model holds, that began equal on all ranks, that all step, and that have parted.

They have no names, so the ranks know them by their shapes and first values.
"""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from instep._tensors import checksum
from instep._torch.stock_ddp import StockDDP
from instep._transport.control import Control
from instep._utils.classes import all_instances
from instep._utils.errors import DriftError, counted, name_some
from instep._utils.user_code import user_line

_SHARE = (
    "Call instep.replicate on its model, or instep.replicate(nn.ParameterList([it])) for a loose nn.Parameter, before "
    "training. If it is each rank's own on purpose, add ignore='*' to that call."
)


@dataclass
class _Watch:
    """The strays of one optimizer."""

    title: str
    parameters: Sequence[Tensor]
    keys: list[str]
    is_blank: list[bool]  # a tensor of zeros or ones is equal on all ranks by chance, even in a sharded layer
    is_beside_replicas: bool
    clock: object
    turns: int = 0
    sums: list[int] = field(default_factory=list)  # at the last turn whose number was a power of two


class UnreplicatedParameters:
    def __init__(self) -> None:
        self._watches: weakref.WeakKeyDictionary[Optimizer, _Watch] = weakref.WeakKeyDictionary()
        self._heard_by: set[int] | None = None  # the ids of controls; None until there is something to hear

    def note_step(
        self, optimizer: Optimizer, unreplicated: Sequence[Tensor], is_beside_replicas: bool, clock: object
    ) -> None:
        """Call this before the update. Steps at one `clock` are one turn, so an inner loop gets only one."""
        watch = self._watches.get(optimizer)
        if watch is None or list(map(id, watch.parameters)) != list(map(id, unreplicated)):
            keys = [
                f"{list(each.shape)} {value}" for each, value in zip(unreplicated, _sums(unreplicated), strict=True)
            ]
            title = f"the {type(optimizer).__name__} that steps at {user_line()}"
            self._watches[optimizer] = _Watch(
                title, unreplicated, keys, _blank(unreplicated), is_beside_replicas, clock
            )
        elif clock != watch.clock:
            watch.clock, watch.turns = clock, watch.turns + 1
            if watch.turns.bit_count() == 1:  # a checksum waits for the device, so it is taken ever more seldom
                watch.sums, self._heard_by = _sums(unreplicated), set()

    def forget(self, optimizer: Optimizer) -> None:
        self._watches.pop(optimizer, None)

    def have_news_for(self, control: Control) -> bool:
        return self._heard_by is not None and control.size > 1 and id(control) not in self._heard_by

    def compare(self, control: Control, warn: Callable[[str], None]) -> None:
        """Raise on all ranks if any have parted. Collective."""
        self._heard_by = None if self._heard_by is None else self._heard_by | {id(control)}
        watches = [watch for watch in self._watches.values() if watch.sums]
        reports = control.gather([[each.turns.bit_length(), each.keys, each.sums] for each in watches])
        parted, everywhere = _parted(reports), set.intersection(*map(_keys_in, reports))
        findings = control.gather(_finding(watches, parted, everywhere)) if parted else [""]
        if all(findings):
            self._watches.clear()
            raise DriftError(findings[0])
        for watch in watches:
            unequal = {place for place, key in enumerate(watch.keys) if key not in everywhere}
            if watch.is_beside_replicas and (trained := {n for n in unequal if watch.parameters[n].grad is not None}):
                watch.is_beside_replicas = False  # once is enough
                if trained.intersection(_unwrapped(watch)):
                    warn(
                        f"{watch.title} trains a parameter that began unequal, and is in no replicated model. {_SHARE}"
                    )


def _sums(tensors: Sequence[Tensor]) -> list[int]:
    return checksum.of_groups(([tensor.detach()] for tensor in tensors), same_nans=True)


def _blank(tensors: Sequence[Tensor]) -> list[bool]:
    with torch.no_grad():
        return [each.numel() > 1 and bool((each == each[(0,) * each.dim()]).all()) for each in tensors]


def _keys_in(report: list[Any]) -> set[str]:
    return {key for _, keys, _ in report for key in keys}


def _parted(reports: list[Any]) -> set[str]:
    """Give the keys under which every rank has more tensors than all ranks have alike."""
    tables: list[dict[tuple[int, str], Counter[int]]] = [{} for _ in reports]
    for table, report in zip(tables, reports, strict=True):
        for turn, keys, sums in report:
            for key, value in zip(keys, sums, strict=True):
                table.setdefault((turn, key), Counter())[value] += 1
    parted = set()
    for turn_and_key, alike in tables[0].items():
        counts = [table.get(turn_and_key, Counter()) for table in tables]
        for count in counts:
            alike = alike & count
        if alike.total() < min(count.total() for count in counts):
            parted.add(turn_and_key[1])
    return parted


def _unwrapped(watch: _Watch) -> list[int]:
    """List the places of those that stock DDP does not look after. Only the collector knows of its wrappers."""
    wrappers = (each for each in all_instances(StockDDP) if "reducer" in vars(each))
    wrapped = {id(parameter) for wrapper in wrappers for parameter in wrapper.parameters()}
    return [place for place, parameter in enumerate(watch.parameters) if id(parameter) not in wrapped]


def _finding(watches: Sequence[_Watch], parted: set[str], everywhere: set[str]) -> str:
    for watch in (watch for watch in watches if parted.intersection(watch.keys)):
        began_equal = everywhere.issuperset(watch.keys)
        places = [n for n in _unwrapped(watch) if watch.keys[n] in parted and (began_equal or not watch.is_blank[n])]
        if shapes := [str(list(watch.parameters[place].shape)) for place in places]:
            return (
                f"{watch.title} trains {counted(len(shapes), 'parameter')} apart on each rank, with shape "
                f"{name_some(shapes)}. Each began equal on all ranks, and is in no replicated model.\n{_SHARE}"
            )
    return ""

"""Detects a trained parameter that the script has forgotten to replicate.

A parameter that is in no replicated model may be each rank's own on purpose. But if it began equal on all ranks, all of
them step it, and it has diverged, then it was meant to be one parameter, and that is an error. Such parameters have no
names, so the ranks match them by a *key*: the shape, and the checksum before the first step.
"""

from __future__ import annotations

import functools
import operator
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from instep._tensors import checksum
from instep._torch.stock_ddp import wrapped_parameter_ids
from instep._transport.control import ControlPlane
from instep._utils.errors import DriftError, format_list, pluralise
from instep._utils.user_code import user_line

_FIX = (
    "Call instep.replicate on its model, or instep.replicate(nn.ParameterList([it])) for a loose nn.Parameter, before "
    "training. If it is each rank's own on purpose, add ignore='*' to that call."
)


@dataclass
class _TrackedOptimizer:
    """The unreplicated parameters of one optimizer. Each list has an item for each of them."""

    title: str
    parameters: Sequence[Tensor]
    keys: list[str]
    began_constant: list[bool]  # a tensor of zeros or ones is equal on all ranks by chance, even in a sharded layer
    warns_if_unequal: bool  # the optimizer steps replicated parameters too, and has not been checked for this yet
    last_iteration: object
    iterations: int = 0  # in which it has stepped, not counting the first
    checksums: list[int] = field(default_factory=list)  # from when that count was last a power of two


class UnreplicatedParameters:
    """Takes checksums of the unreplicated parameters that optimizers step, and compares them between the ranks."""

    def __init__(self) -> None:
        self._tracked: weakref.WeakKeyDictionary[Optimizer, _TrackedOptimizer] = weakref.WeakKeyDictionary()
        # The ids of the controls, one for each group, that have compared the latest checksums. None before the first.
        self._compared_by: set[int] | None = None

    def before_step(
        self, optimizer: Optimizer, parameters: Sequence[Tensor], is_beside_replicas: bool, iteration: object
    ) -> None:
        """Track the unreplicated `parameters` that an optimizer is about to update.

        `iteration` changes with each iteration of training, so all steps of an inner loop count as one.
        """
        tracked = self._tracked.get(optimizer)
        if tracked is None or list(map(id, tracked.parameters)) != list(map(id, parameters)):
            pairs = zip(parameters, _checksums(parameters), strict=True)
            self._tracked[optimizer] = _TrackedOptimizer(
                title=f"the {type(optimizer).__name__} that steps at {user_line()}",
                parameters=parameters,
                keys=[f"{list(parameter.shape)} {value}" for parameter, value in pairs],
                began_constant=_are_constant(parameters),
                warns_if_unequal=is_beside_replicas,
                last_iteration=iteration,
            )
        elif iteration != tracked.last_iteration:
            tracked.last_iteration = iteration
            tracked.iterations += 1
            if tracked.iterations.bit_count() == 1:  # a checksum waits for the device, so it is taken ever more seldom
                tracked.checksums, self._compared_by = _checksums(parameters), set()

    def forget(self, optimizer: Optimizer) -> None:
        self._tracked.pop(optimizer, None)

    def has_report_for(self, control: ControlPlane) -> bool:
        """Say whether there are checksums that the ranks of this group have not compared."""
        return self._compared_by is not None and control.world_size > 1 and id(control) not in self._compared_by

    def compare(self, control: ControlPlane, warn: Callable[[str], None]) -> None:
        """Raise on all ranks if a parameter has diverged, and warn of one that began unequal. Collective."""
        if self._compared_by is not None:
            self._compared_by.add(id(control))
        optimizers = [tracked for tracked in self._tracked.values() if tracked.checksums]
        # Checksums are comparable if they were taken at the same power of two.
        reports = control.gather([[each.iterations.bit_length(), each.keys, each.checksums] for each in optimizers])
        on_all_ranks = set.intersection(*({key for _, keys, _ in report for key in keys} for report in reports))
        if diverged := _diverged_keys(reports):
            errors = control.gather(_error_text(optimizers, diverged, on_all_ranks))
            if all(errors):
                self._tracked.clear()
                raise DriftError(errors[0])
        for tracked in optimizers:
            if not tracked.warns_if_unequal:
                continue
            unequal = (index for index, key in enumerate(tracked.keys) if key not in on_all_ranks)
            if trained := {index for index in unequal if tracked.parameters[index].grad is not None}:
                tracked.warns_if_unequal = False  # once is enough
                if trained.intersection(_outside_stock_ddp(tracked)):
                    warn(
                        f"{tracked.title} trains a parameter that began unequal, and is in no replicated model. {_FIX}"
                    )


def _checksums(tensors: Sequence[Tensor]) -> list[int]:
    return checksum.of_groups(([tensor.detach()] for tensor in tensors), same_nans=True)


def _are_constant(tensors: Sequence[Tensor]) -> list[bool]:
    """Say of each tensor whether it has several elements, which are all equal."""
    with torch.no_grad():
        return [each.numel() > 1 and bool((each == each[(0,) * each.dim()]).all()) for each in tensors]


def _diverged_keys(reports: list[Any]) -> set[str]:
    """Return the keys of the parameters that all ranks have, with checksums that differ.

    Several parameters may share a key. It counts if every rank has one of them whose checksum is not on all ranks.
    """
    # For each rank: how often each checksum occurs, by when it was taken and by key.
    tables: list[dict[tuple[int, str], Counter[int]]] = [{} for _ in reports]
    for table, report in zip(tables, reports, strict=True):
        for when, keys, checksums in report:
            for key, value in zip(keys, checksums, strict=True):
                table.setdefault((when, key), Counter())[value] += 1
    diverged = set()
    for when, key in tables[0]:
        of_ranks = [table.get((when, key), Counter()) for table in tables]
        in_common = functools.reduce(operator.and_, of_ranks)
        if in_common.total() < min(own.total() for own in of_ranks):
            diverged.add(key)
    return diverged


def _outside_stock_ddp(tracked: _TrackedOptimizer) -> list[int]:
    """Return the indices of the parameters that no stock DDP wrapper syncs."""
    wrapped = wrapped_parameter_ids()
    return [index for index, parameter in enumerate(tracked.parameters) if id(parameter) not in wrapped]


def _error_text(optimizers: Sequence[_TrackedOptimizer], diverged: set[str], on_all_ranks: set[str]) -> str:
    """Describe this rank's first optimizer with parameters that should not have diverged, if it has one."""
    for tracked in optimizers:
        if diverged.isdisjoint(tracked.keys):
            continue
        all_began_equal = on_all_ranks.issuperset(tracked.keys)
        shapes = [
            str(list(tracked.parameters[index].shape))
            for index in _outside_stock_ddp(tracked)
            if tracked.keys[index] in diverged and (all_began_equal or not tracked.began_constant[index])
        ]
        if shapes:
            return (
                f"{tracked.title} trains {pluralise(len(shapes), 'parameter')} apart on each rank, with shape "
                f"{format_list(shapes)}. Each began equal on all ranks, and is in no replicated model.\n{_FIX}"
            )
    return ""

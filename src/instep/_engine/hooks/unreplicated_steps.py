"""Checks an optimizer that is about to step parameters which are in no replicated model."""

from __future__ import annotations

import weakref

from torch import Tensor, nn
from torch.optim import Optimizer

from instep._engine.hooks.parameter_owners import ParameterOwners
from instep._engine.runtime import runtime
from instep._tensors.kinds import has_values, is_plain_dense
from instep._torch.introspection import is_sharded
from instep._torch.optim import in_nested_step
from instep._utils.errors import format_list, warn

_warned_of: weakref.WeakKeyDictionary[Optimizer, set[str]] = weakref.WeakKeyDictionary()


def check(optimizer: Optimizer, owners: ParameterOwners, parameters: list[Tensor]) -> None:
    unreplicated = [parameter for parameter in parameters if id(parameter) in owners.unreplicated_ids]
    _warn_of_replaced(optimizer, unreplicated)
    _watch_for_divergence(optimizer, unreplicated, is_beside_replicas=bool(owners.synced))


def _warn_of_replaced(optimizer: Optimizer, parameters: list[Tensor]) -> None:
    warned_of, tables = _warned_of.setdefault(optimizer, set()), [r.scan.replaced for r in runtime.replicas()]
    if names := sorted({table[p] for table in tables if table for p in parameters if p in table} - warned_of):
        warned_of.update(names)
        warn(
            f"this {type(optimizer).__name__} still holds parameters that the model has replaced: "
            f"{format_list(names)}. Steps on them do not change the model. Build a new optimizer, or put "
            "the new parameters in its param_groups."
        )


def _watch_for_divergence(optimizer: Optimizer, parameters: list[Tensor], is_beside_replicas: bool) -> None:
    if all(group.link is None for group in runtime.groups) or in_nested_step():
        return
    if (loop := runtime.state.loop) is not None and loop.has_fixed_parts:  # the purity check covers an inner loop
        return
    # With no batches and no replicas, nothing tells an inner loop from the training, except what it optimises.
    counters = runtime.counters
    counts_iterations = bool(counters.part_loops or runtime.replicas())
    watched = [
        each
        for each in parameters
        if counts_iterations or isinstance(each, nn.Parameter)
        if is_plain_dense(each) and has_values(each) and not is_sharded(each) and not each.is_meta
    ]
    if (watched := runtime.not_local_on_purpose(watched)) and not runtime.sync_policy.step_is_local:
        iteration = (runtime.steps, counters.part_loops) if counts_iterations else counters.optimizer_steps
        runtime.diagnostics.unreplicated.before_step(optimizer, watched, is_beside_replicas, iteration)
    else:
        runtime.diagnostics.unreplicated.forget(optimizer)

"""Runs around every optimizer step. The ranks exchange headers first, so no weight changes until all agree."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from instep._engine.collectives.checked import gather_stacked
from instep._engine.drift import optimizer_rng
from instep._engine.gradients.request import SyncRequest
from instep._engine.gradients.sync import GradientSync
from instep._engine.group import ReplicaGroup
from instep._engine.hooks import unreplicated_steps
from instep._engine.hooks.parameter_owners import ParameterOwners
from instep._engine.running_loop import refuse_in_part
from instep._engine.runtime import runtime
from instep._engine.sharding.shard import shard_of
from instep._protocol.clipping import ClippingFields
from instep._protocol.header import Header
from instep._protocol.must_match import MustMatch
from instep._protocol.sharding import NOT_SHARDED
from instep._protocol.sync_points import SyncReason, sync_point
from instep._torch.autograd import disable_compile, in_backward
from instep._torch.optim import (
    closure_of,
    has_later_pre_hooks,
    in_nested_step,
    in_recursive_step,
    parameters_of,
    set_last_pre_hook,
    uses_loss_value,
    wrap_closure,
)
from instep._torch.tensors import is_dtensor
from instep._utils.errors import InstepError, first_line

Groups = frozenset[ReplicaGroup]


class _ThisStep(threading.local):
    """What the hook before a step passes to inner optimizers' hooks, and to the hook after it."""

    synced_groups: Groups = frozenset()  # that have exchanged headers for it, or for the step around it
    is_nested = False  # false until an inner step begins, which spares the usual step a look at the stack
    owners: tuple[int, ParameterOwners] | None = None  # of the optimizer, by its id, that began to step last


class OptimizerHooks:
    def __init__(self) -> None:
        self._step = _ThisStep()
        self._sync = runtime.fault_tolerance.around_step_sync(_sync_each_group)

    @disable_compile
    def before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        shard = shard_of(optimizer)
        if in_recursive_step(optimizer) if shard else not runtime.groups:
            return None
        runtime.counters.optimizer_steps += 1
        parameters = parameters_of(optimizer)
        owners = ParameterOwners(parameters)
        if runtime.state.loop is not None and (owners.local or owners.synced or any(map(is_dtensor, parameters))):
            refuse_in_part(f"{type(optimizer).__name__}.step()")
        if shard is not None:
            shard.begin_step(optimizer, owners.synced, owners.replicated_ids)
        if owners.unreplicated_ids:
            unreplicated_steps.check(optimizer, owners, parameters)

        # An inner optimizer may step on some ranks only, as ZeRO's does, so the outer one's exchange serves it.
        outer_groups = self._step.synced_groups if in_nested_step() else frozenset()
        self._step.synced_groups, self._step.is_nested = outer_groups.union(owners.synced), bool(outer_groups)
        has_closure = closure_of(args, kwargs) is not None
        self._step.owners = None if has_closure else (id(optimizer), owners)  # a closure may change the models
        if not owners.synced:
            return None
        if in_backward():
            raise InstepError(
                f"{type(optimizer).__name__}.step() ran inside backward, before the gradients were averaged.\n"
                "instep does not support an optimizer in backward: step after backward() returns."
            )

        if not outer_groups:
            runtime.count_step(optimizer, len(owners.synced))
        self._sync(optimizer, owners, SyncReason.STEP, outer_groups, needs_fresh=not has_closure)
        runtime.state.begin_step()
        if not has_closure:
            optimizer_rng.before_update(optimizer)
        needs_last_hook = shard or has_later_pre_hooks(optimizer, self.before_step)
        set_last_pre_hook(optimizer, self._after_later_hooks if needs_last_hook else None)
        return wrap_closure(args, kwargs, functools.partial(self._run_closure, optimizer, outer_groups))

    @disable_compile
    def _after_later_hooks(self, optimizer: Optimizer, *_: object) -> None:
        """Sync again after the user's own pre-hooks, which may have edited the gradients."""
        if (shard := shard_of(optimizer)) and in_recursive_step(optimizer):
            return
        if has_later_pre_hooks(optimizer, self.before_step):
            owners = ParameterOwners(parameters_of(optimizer))
            self._sync(optimizer, owners, SyncReason.IN_STEP, frozenset(owners.synced), needs_fresh=False)
        if shard is not None:
            shard.hide_unowned_parameters(optimizer)

    def _run_closure(self, optimizer: Optimizer, outer_groups: Groups, closure: Callable[[], Any]) -> Any:
        self._before_closure(optimizer)
        return self._after_closure(optimizer, outer_groups, closure())

    @disable_compile
    def _before_closure(self, optimizer: Optimizer) -> None:
        runtime.state.end_step()
        if shard := shard_of(optimizer):
            shard.restore_parameters()

    @disable_compile
    def _after_closure(self, optimizer: Optimizer, outer_groups: Groups, loss: Any) -> Any:
        owners = ParameterOwners(parameters_of(optimizer))
        if shard := shard_of(optimizer):
            shard.begin_step(optimizer, owners.synced, owners.replicated_ids)
        self._sync(optimizer, owners, SyncReason.IN_STEP, outer_groups, needs_fresh=True)
        if uses_loss_value(type(optimizer)):
            for group in owners.synced:
                loss = _mean_loss(group, loss)
        runtime.state.begin_step()
        if shard is not None:
            shard.hide_unowned_parameters(optimizer)
        return loss

    @disable_compile
    def after_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not runtime.groups or (shard_of(optimizer) and in_recursive_step(optimizer)):
            return
        set_last_pre_hook(optimizer, None)
        optimizer_rng.after_update(optimizer)
        if not self._step.is_nested or not in_nested_step():
            runtime.state.end_step()
        known, self._step.owners = self._step.owners, None
        owners = known[1] if known and known[0] == id(optimizer) else ParameterOwners(parameters_of(optimizer))
        for replica, mask in owners.local.items():
            replica.after_step(mask, locally=True)
        for group, replicas in owners.synced.items():
            group.mark_weight_update()
            for replica in replicas:  # the sync may have found a change in the model, which moves the masks
                replica.after_step(replica.mask_of_ids(owners.ids), locally=False)


def _sync_each_group(
    optimizer: Optimizer, owners: ParameterOwners, reason: SyncReason, outer_groups: Groups, needs_fresh: bool
) -> None:
    """Exchange headers in each of the optimizer's groups, and average any gradient that may differ between the ranks.

    `outer_groups` have done so for an enclosing step, and do it again only over gradients that were written since.
    """
    clipping = ClippingFields(scaled=MustMatch.of(getattr(optimizer, "grad_scale", None) is not None))
    shard, errors = shard_of(optimizer), list[InstepError]()
    for group, masks in owners.synced.items():
        group.refuse_capture("optimizer.step")
        group.mark_weight_update()
        all_ranks_come = group not in outer_groups and group.syncs_at_steps
        is_sharded_here = shard is not None and shard.is_sharded_over(group)
        if not (all_ranks_come or is_sharded_here) and (
            group.is_idle or not any(replica.has_unsynced_gradients(mask) for replica, mask in masks.items())
        ):
            continue
        point = sync_point(reason if all_ranks_come else SyncReason.IN_STEP)
        request = SyncRequest(
            "optimizer.step",
            Header(point, unscanned=True, clipping=clipping, sharding=NOT_SHARDED),
            # After an error in one group this rank will not step, so the ranks of the next group must not either.
            failure=first_line(errors[0]) if errors else "",
            ids=owners.ids,
            needs_fresh=needs_fresh and not outer_groups,
        )
        if shard is not None and is_sharded_here:
            request = shard.extend_request(request, optimizer, group, owners.replicated_ids)
        try:
            with runtime.lock:
                runtime.refuse_if_made_too_early(group)
                GradientSync(group, request).run()
        except InstepError as error:
            errors.append(error)
    if errors:
        del errors[1:]
        raise errors.pop()


def _mean_loss(group: ReplicaGroup, loss: Any) -> Any:
    """Average a closure's loss over the ranks, for an optimizer such as LBFGS that chooses its step by it."""
    is_number = isinstance(loss, int | float) or (isinstance(loss, Tensor) and loss.numel() == 1)
    value = loss.item() if is_number and isinstance(loss, Tensor) else loss
    row = torch.tensor([value if is_number else 0, is_number], dtype=torch.float64, device="cpu")
    rows = gather_stacked(group, row, "the end of a closure")
    total, given = rows.sum(0).tolist()
    if not given or (rows == row).all():
        return loss
    mean = total / group.control.world_size
    return torch.full_like(loss, mean) if isinstance(loss, Tensor) else mean

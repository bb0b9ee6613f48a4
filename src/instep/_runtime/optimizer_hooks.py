"""Makes every optimizer step a commit: the ranks meet first, and no weight changes until all agree."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from instep._base.errors import InstepError, first_line, name_some, warn
from instep._base.timings import Activity
from instep._protocol.header import Claim, Header, Kind, point
from instep._runtime.holdings import Holdings
from instep._runtime.loop import refuse_in_part
from instep._runtime.process import Runtime
from instep._sync.drift import draws
from instep._sync.group import Group
from instep._sync.rounds.ballot import Occasion
from instep._sync.rounds.round import Round
from instep._sync.rows import gather_rows
from instep._sync.sharding.shard import shard_of
from instep._tensors.kinds import has_values, is_ordinary
from instep._torch.autograd import in_backward, untraced
from instep._torch.optim import (
    around_closure,
    closure_of,
    has_later_pre_hooks,
    in_nested_step,
    in_own_step,
    parameters_of,
    set_last_pre_hook,
    steers_by_loss,
)
from instep._torch.spying import is_sharded


class _Step(threading.local):
    """The step that this thread is in."""

    groups: frozenset[Group] = frozenset()  # those that have met for it, or for the step around it
    is_nested = False  # false until an inner step begins, which spares the usual step a look at the stack
    last: tuple[int, Holdings] | None = None  # of the optimizer, by its id, that began to step last


class OptimizerHooks:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._step = runtime, _Step()
        self._meet = runtime.guard.around_step_meeting(self._meet_in_each_group)
        self._warned: weakref.WeakKeyDictionary[Optimizer, set[str]] = weakref.WeakKeyDictionary()

    @untraced
    def before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        shard = shard_of(optimizer)
        if in_own_step(optimizer) if shard else not self._runtime.groups:
            return None
        self._runtime.passes.note_update()
        parameters = parameters_of(optimizer)
        holdings = Holdings(self._runtime, parameters)
        if self._runtime.parts.loop is not None and (holdings.local or holdings.shared):
            refuse_in_part(f"{type(optimizer).__name__}.step()")
        if shard is not None:
            shard.begin_step(optimizer, holdings.shared, holdings.followed)
        self._warn_of_replaced(optimizer, holdings, parameters)
        self._watch_strays(optimizer, holdings, parameters)
        # An inner optimizer may step on some ranks only, as ZeRO's does, so the outer one's meeting serves it.
        met = self._step.groups if in_nested_step() else frozenset()
        self._step.groups, self._step.is_nested = met.union(holdings.shared), bool(met)
        has_closure = closure_of(args, kwargs) is not None
        self._step.last = None if has_closure else (id(optimizer), holdings)  # a closure may change the models
        if not holdings.shared:
            return None
        if in_backward():
            raise InstepError(
                f"{type(optimizer).__name__}.step() ran inside backward, before the gradients were averaged.\n"
                "instep does not support an optimizer in backward: step after backward() returns."
            )
        if not met:
            self._runtime.note_step(optimizer, len(holdings.shared))
        self._meet(optimizer, holdings, Kind.STEP, met, needs_fresh=not has_closure)
        self._runtime.clock.switch(Activity.OPTIMIZER)
        if not has_closure:
            draws.before_update(optimizer)
        set_last_pre_hook(
            optimizer, self._after_later_hooks if shard or has_later_pre_hooks(optimizer, self.before_step) else None
        )
        return around_closure(args, kwargs, functools.partial(self._run_closure, optimizer, met))

    @untraced
    def _after_later_hooks(self, optimizer: Optimizer, *_: object) -> None:
        if (shard := shard_of(optimizer)) and in_own_step(optimizer):
            return
        if has_later_pre_hooks(optimizer, self.before_step):
            holdings = Holdings(self._runtime, parameters_of(optimizer))
            self._meet(optimizer, holdings, Kind.IN_STEP, frozenset(holdings.shared), needs_fresh=False)
        if shard is not None:
            shard.hide_others(optimizer)

    def _run_closure(self, optimizer: Optimizer, met: frozenset[Group], closure: Callable[[], Any]) -> Any:
        self._before_closure(optimizer)
        return self._after_closure(optimizer, met, closure())

    @untraced
    def _before_closure(self, optimizer: Optimizer) -> None:
        self._runtime.clock.switch(Activity.FORWARD)
        if shard := shard_of(optimizer):
            shard.show_all()

    @untraced
    def _after_closure(self, optimizer: Optimizer, met: frozenset[Group], loss: Any) -> Any:
        holdings = Holdings(self._runtime, parameters_of(optimizer))
        if shard := shard_of(optimizer):
            shard.begin_step(optimizer, holdings.shared, holdings.followed)
        self._meet(optimizer, holdings, Kind.IN_STEP, met, needs_fresh=True)
        if steers_by_loss(type(optimizer)):
            for group in holdings.shared:
                loss = _mean_loss(group, loss)
        self._runtime.clock.switch(Activity.OPTIMIZER)
        if shard is not None:
            shard.hide_others(optimizer)
        return loss

    def _meet_in_each_group(
        self, optimizer: Optimizer, holdings: Holdings, kind: Kind, met: frozenset[Group], needs_fresh: bool
    ) -> None:
        """Run the round before an update in each of the optimizer's groups.

        The groups in `met` meet again only over gradients that were written since.
        """
        scaled = Claim.of(getattr(optimizer, "grad_scale", None) is not None)
        shard, errors = shard_of(optimizer), list[InstepError]()
        for group, held in holdings.shared.items():
            group.refuse_capture("optimizer.step")
            group.note_step()
            always = group not in met and group.meets_at_steps
            is_sharded_here = shard is not None and shard.is_spread_over(group)
            if always or is_sharded_here or (not group.is_idle and any(r.doubts(mask) for r, mask in held.items())):
                header = Header(point(kind if always else Kind.IN_STEP), scaled=scaled, shard=Claim.of(0), hasty=True)
                occasion = Occasion("optimizer.step", header, ids=holdings.ids, needs_fresh=needs_fresh and not met)
                if shard is not None and is_sharded_here:
                    occasion = shard.add_to(occasion, optimizer, group, holdings.followed)
                try:
                    with self._runtime.lock:
                        self._runtime.refuse_outgrown(group)
                        # After an error in one group this rank will not step, so its peers in the next must not.
                        Round(group, occasion._replace(failure=first_line(errors[0]) if errors else "")).run()
                except InstepError as error:
                    errors.append(error)
        if errors:
            del errors[1:]
            raise errors.pop()

    @untraced
    def after_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not self._runtime.groups or (shard_of(optimizer) and in_own_step(optimizer)):
            return
        set_last_pre_hook(optimizer, None)
        draws.after_update(optimizer)
        if not self._step.is_nested or not in_nested_step():
            self._runtime.clock.switch(Activity.FORWARD)
        last, self._step.last = self._step.last, None
        holdings = last[1] if last and last[0] == id(optimizer) else Holdings(self._runtime, parameters_of(optimizer))
        for replica, held in holdings.local.items():
            replica.note_step(held, locally=True)
        for group, replicas in holdings.shared.items():
            group.note_step()
            for replica in replicas:  # its meeting may have found a change, which moves the masks
                replica.note_step(replica.holding(holdings.ids), locally=False)

    def _watch_strays(self, optimizer: Optimizer, holdings: Holdings, parameters: list[Tensor]) -> None:
        runtime = self._runtime
        if not holdings.foreign or all(group.link is None for group in runtime.groups) or in_nested_step():
            return
        if (loop := runtime.parts.loop) is not None and loop.terms.has_fixed_parts:  # the purity check sees to those
            return
        # With no batches and no replicas, nothing tells an inner loop from the training, except what it optimises.
        has_clock = bool(runtime.passes.loops or runtime.replicas())
        strays = [
            each
            for each in parameters
            if id(each) in holdings.foreign and (has_clock or isinstance(each, nn.Parameter))
            if is_ordinary(each) and has_values(each) and not is_sharded(each) and not each.is_meta
        ]
        strays = runtime.not_local_on_purpose(strays)
        if strays and not runtime.policy.step_is_local:
            clock = (runtime.steps, runtime.passes.loops) if has_clock else runtime.passes.updates
            runtime.strays.note_step(optimizer, strays, bool(holdings.shared), clock)
        else:
            runtime.strays.forget(optimizer)

    def _warn_of_replaced(self, optimizer: Optimizer, holdings: Holdings, parameters: list[Tensor]) -> None:
        if not holdings.foreign:
            return
        parameters = [parameter for parameter in parameters if id(parameter) in holdings.foreign]
        heard, tables = self._warned.setdefault(optimizer, set()), [r.scan.replaced for r in self._runtime.replicas()]
        if names := sorted({table[p] for table in tables if table for p in parameters if p in table} - heard):
            heard.update(names)
            warn(
                f"this {type(optimizer).__name__} still holds parameters that the model has replaced: "
                f"{name_some(names)}. Steps on them do not change the model. Build a new optimizer, or put "
                "the new parameters in its param_groups."
            )


def _mean_loss(group: Group, loss: Any) -> Any:
    is_number = isinstance(loss, int | float) or (isinstance(loss, Tensor) and loss.numel() == 1)
    value = loss.item() if is_number and isinstance(loss, Tensor) else loss
    row = torch.tensor([value if is_number else 0, is_number], dtype=torch.float64, device="cpu")
    rows = gather_rows(group, row, "the end of a closure")
    total, given = rows.sum(0).tolist()
    if not given or (rows == row).all():
        return loss
    mean = total / group.control.size
    return torch.full_like(loss, mean) if isinstance(loss, Tensor) else mean

"""Runs the function of a part, and refuses it if it is not pure."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import Any, NoReturn

import torch.distributed as dist
from torch import Tensor

from instep._engine.runtime import runtime
from instep._parts.context import LoopContext
from instep._parts.gradients import write_refusal
from instep._parts.purity.counters import Counters
from instep._parts.purity.marks import Call, Mark, Memory, Table
from instep._parts.purity.naming import name_of_leftover, tensors_in
from instep._parts.purity.tracker import Tracker
from instep._parts.purity.unruled_buffers import UnruledBuffers
from instep._torch.distributed import collectives_so_far
from instep._utils.errors import RefusalError
from instep._utils.user_code import user_line

_table, _counters = Table(), Counters()  # these outlast a batch, since a rank may have only one part of each


class PassCheck:
    """The check of one pass over a batch. On most passes it does nothing but guard `.grad`."""

    def __init__(self, checks_purity: bool, expects_means: bool) -> None:
        self._checks_purity, self._expects_means = checks_purity, expects_means

    @contextlib.contextmanager
    def watching(self, loop: LoopContext) -> Iterator[None]:
        """Surround a whole part, with its backward pass."""
        if not self._checks_purity:
            yield
            return
        before = _users_collectives(loop)
        try:
            yield
        finally:
            for buffer in loop.buffers.combined():  # they have been put back
                if (memory := _table.find(buffer)) is not None:
                    memory.overwrite(None)
        # Under a dispatch mode some of autograd's formulas give other bits, so a backward pass runs without one.
        if _users_collectives(loop) != before:
            loop.running.refuse_if_shared(loop.settings.ranks, "a call of torch.distributed in the backward pass")

    def call(self, function: Callable[..., Any], arguments: Sequence[Any], part: Hashable, loop: LoopContext) -> Any:
        if self._checks_purity:
            return self._call_checked(
                function, arguments, Tracker(_table, Call(part), loop.running.refuse_if_shared), loop
            )
        with loop.gradients.unchanged(with_placeholders=False) if loop.settings.trains else contextlib.nullcontext():
            if not self._expects_means:
                return function(*arguments)
            with (tracker := Tracker(Table(), Call(part), loop.running.refuse_if_shared)):
                result = function(*arguments)
        _refuse_summed_loss(result, tracker)
        return result

    def _call_checked(
        self, function: Callable[..., Any], arguments: Sequence[Any], tracker: Tracker, loop: LoopContext
    ) -> Any:
        tracker.add_data(tensor for _, tensor in tensors_in(arguments))
        buffers = UnruledBuffers(loop, tracker)
        _counters.before_part()
        with loop.gradients.unchanged(with_placeholders=True) as gradients:
            for gradient in gradients:
                tracker.call_before_write(gradient, _refuse_gradient_write)
            with tracker:
                result = function(*arguments)
        if loop.buffers.has_run_synced_norms():  # on one rank, torch's own makes no collective call
            loop.running.refuse_if_shared(loop.settings.ranks, "SyncBatchNorm")
        buffers.refuse_changes()
        combined = loop.buffers.combined()
        if len(loop.settings.ranks) > 1 or runtime.replicas():  # a script may wrap its model only on several ranks
            _refuse_unreplicated_statistics(tracker, combined)
        _counters.after_part(tracker.updates, exempt=functools.partial(_trained_or, combined))
        for tensor in (*(tensor for _, tensor in tensors_in(result)), *combined):
            if leftover := tracker.origin_of(tensor).leftover:
                _refuse_leftover(leftover)
        if tracker.trained_on:
            _refuse_leftover(tracker.trained_on)
        if self._expects_means:
            _refuse_summed_loss(result, tracker)
        return result


def _users_collectives(loop: LoopContext) -> int | None:
    """A communication hook uses the same process group, so with one the count shows nothing."""
    if not dist.is_initialized() or any(model.comm_hook for model in loop.group.models):
        return None
    return collectives_so_far(loop.settings.process_group or dist.group.WORLD)


def _trained_or(buffers: Sequence[Tensor]) -> Collection[Memory | None]:
    """The drift check sees to weights that train, which a forward pass may normalise in place."""
    weights = [each for replica in runtime.replicas() for each in replica.named_parameters().values()]
    return set(map(_table.find, [*buffers, *(each for each in weights if each.requires_grad)]))


def _refuse_unreplicated_statistics(tracker: Tracker, combined: Sequence[Tensor]) -> None:
    """Those of a replicated model that are not combined are local on purpose."""
    known = set(map(_table.find, combined))
    if unknown := [(tensor, line) for tensor, line in tracker.updated_statistics if _table.find(tensor) not in known]:
        models = filter(None, (replica.scan.root() for replica in runtime.replicas()))
        known = {_table.find(buffer) for model in models for buffer in model.buffers()}
        for line in (line for tensor, line in unknown if _table.find(tensor) not in known):
            raise RefusalError(
                f"a part has updated the running statistics of a norm layer that is in no replicated model, at {line}. "
                "Each rank would have those of its own parts only.\nCall instep.replicate on the model that holds the "
                "layer, also if it is frozen or a copy, such as a teacher. Or put it in eval mode."
            )


def _refuse_gradient_write() -> NoReturn:
    raise write_refusal(f"a replicated model at {user_line()}")


def _refuse_leftover(leftover: Mark) -> NoReturn:
    name = name_of_leftover(_table, leftover)
    how = f"wrote at {leftover.line}" if leftover.line else "had as its data"
    fix = (
        "Return the value from the function, as in `loss, value = batch.backward(...)`, and update the state after "
        "that call. To use a value in a later pass over the same batch, take it from batch.map and index it with "
        "batch.rows."
    )
    if name.startswith(("running_mean", "running_var")):
        fix = "Call instep.replicate on the model that holds this norm layer, so that all parts' statistics count."
    elif name.startswith(("weight ", "bias ")):
        fix += " Run a lazy module, or an initialisation from data, once before instep.replicate."
    raise RefusalError(
        f"a part's result depends on {f'{name}, which' if name else 'a tensor that'} another part {how}. Which parts a "
        f"rank has run depends on the number of ranks, so the result would too.\n{fix} If the result is the same "
        "whichever part ran before, pass check_purity=False to instep.Batches."
    )


def _refuse_summed_loss(result: Any, tracker: Tracker) -> None:
    loss = result[0] if isinstance(result, tuple) and result else result
    memory = tracker.table.find(loss) if isinstance(loss, Tensor) else None
    if memory is not None and (mark := memory.whole) is not None and mark.is_a_summed_loss:
        raise RefusalError(
            f'the function returns a loss with reduction="sum", made at {mark.line}, but batch.backward takes it for '
            'the part\'s mean.\nCall batch.backward(function, reduction="sum") for the sum over the whole batch, or '
            "let the function return a mean."
        )

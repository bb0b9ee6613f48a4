"""Calls the user's function on a part, and raises if the function is not pure."""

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
from instep._parts.purity.buffer_changes import BufferChangeCheck
from instep._parts.purity.counters import CounterDetector
from instep._parts.purity.taint import HistoryTable, PartCall, StorageHistory, WriteRecord
from instep._parts.purity.tensor_search import name_of_leak, named_tensors_in
from instep._parts.purity.tracker import TaintTracker
from instep._torch.distributed import count_collectives
from instep._utils.errors import RefusalError
from instep._utils.user_code import user_line

# These outlast a batch, since a rank may have only one part of each.
_table, _counters = HistoryTable(), CounterDetector()


class PurityCheck:
    """The checks of one pass over a batch. On most passes, they only make sure that the function leaves `.grad` alone.

    `checks_purity` turns the taint analysis on. `expects_means` refuses a loss that was made with `reduction="sum"`.
    """

    def __init__(self, checks_purity: bool, expects_means: bool) -> None:
        self._checks_purity, self._expects_means = checks_purity, expects_means

    @contextlib.contextmanager
    def around_part(self, loop: LoopContext) -> Iterator[None]:
        """Surround a whole part, and refuse a collective call in its backward pass."""
        if not self._checks_purity:
            yield
            return
        before = _count_collectives(loop)
        try:
            yield
        finally:
            for buffer in loop.buffers.tracked():  # they have been restored, so the part's writes are gone
                if (history := _table.find(buffer)) is not None:
                    history.overwrite(None)
        # Under a dispatch mode some of autograd's formulas give other bits, so a backward pass runs without one,
        # and only this count shows its collectives.
        if _count_collectives(loop) != before and not loop.uses_fsdp:
            loop.running.refuse_if_shared(loop.settings.ranks, "a call of torch.distributed in the backward pass")

    def call(self, function: Callable[..., Any], arguments: Sequence[Any], part: Hashable, loop: LoopContext) -> Any:
        """Return `function(*arguments)`, after the checks that are due. `part` identifies the part across passes."""
        if self._checks_purity:
            tracker = TaintTracker(_table, PartCall(part), loop.running.refuse_if_shared)
            return self._call_checked(function, arguments, tracker, loop)
        with loop.gradients.unchanged(with_placeholders=False) if loop.settings.trains else contextlib.nullcontext():
            if not self._expects_means:
                return function(*arguments)
            tracker = TaintTracker(HistoryTable(), PartCall(part), loop.running.refuse_if_shared)
            with tracker:
                result = function(*arguments)
        _refuse_summed_loss(result, tracker)
        return result

    def _call_checked(
        self, function: Callable[..., Any], arguments: Sequence[Any], tracker: TaintTracker, loop: LoopContext
    ) -> Any:
        tracker.taint_data(tensor for _, tensor in named_tensors_in(arguments))
        buffers = BufferChangeCheck(loop, tracker)
        _counters.before_part()
        with loop.gradients.unchanged(with_placeholders=True) as gradients:
            for gradient in gradients:
                tracker.call_before_write(gradient, _refuse_gradient_write)
            with tracker:
                result = function(*arguments)
        if loop.buffers.has_run_synced_norms():  # on one rank, torch's SyncBatchNorm makes no collective call
            loop.running.refuse_if_shared(loop.settings.ranks, "SyncBatchNorm")
        buffers.refuse_changes()
        combined = loop.buffers.tracked()
        # A script may replicate its model only on several ranks.
        if len(loop.settings.ranks) > 1 or runtime.replicas() or loop.settings.reruns_parts:
            _refuse_unreplicated_statistics(tracker, combined)
        _counters.after_part(tracker.self_updates, functools.partial(_exempt_from_counters, combined))
        for tensor in (*(tensor for _, tensor in named_tensors_in(result)), *combined):
            if leak := tracker.taint_of(tensor).leak:
                _refuse_leak(leak)
        if tracker.leak_into_parameter:
            _refuse_leak(tracker.leak_into_parameter)
        if self._expects_means:
            _refuse_summed_loss(result, tracker)
        return result


def _count_collectives(loop: LoopContext) -> int | None:
    """Count the process group's collectives so far. Return None if a communication hook would add its own to them."""
    if not dist.is_initialized() or any(model.comm_hook for model in loop.group.models):
        return None
    return count_collectives(loop.settings.process_group or dist.group.WORLD)


def _exempt_from_counters(combined: Sequence[Tensor]) -> Collection[StorageHistory | None]:
    """Return what a part may update without its data: the buffers that are combined, and the weights that train.

    A forward pass may normalise such weights in place, and the drift check covers them.
    """
    weights = [each for replica in runtime.replicas() for each in replica.named_parameters().values()]
    return set(map(_table.find, [*combined, *(each for each in weights if each.requires_grad)]))


def _refuse_unreplicated_statistics(tracker: TaintTracker, combined: Sequence[Tensor]) -> None:
    """Raise if the call has updated the running statistics of a norm layer that is in no replicated model."""
    of_combined = set(map(_table.find, combined))
    others = [(tensor, line) for tensor, line in tracker.updated_statistics if _table.find(tensor) not in of_combined]
    if not others:
        return
    # A replicated model's statistics that are not combined are local on purpose.
    models = filter(None, (replica.scan.root() for replica in runtime.replicas()))
    of_replicas = {_table.find(buffer) for model in models for buffer in model.buffers()}
    for tensor, line in others:
        if _table.find(tensor) not in of_replicas:
            raise RefusalError(
                f"a part has updated the running statistics of a norm layer that is in no replicated model, at {line}. "
                "Each rank would have those of its own parts only.\nCall instep.replicate on the model that holds the "
                "layer, also if it is frozen or a copy, such as a teacher. Or put it in eval mode."
            )


def _refuse_gradient_write() -> NoReturn:
    raise write_refusal(f"a replicated model at {user_line()}")


def _refuse_leak(leak: WriteRecord) -> NoReturn:
    name = name_of_leak(_table, leak)
    how = f"wrote at {leak.line}" if leak.line else "had as its data"
    fix = (
        "Return the value from the function, as in `loss, value = batch.backward(...)`, and update the state after "
        "that call. To use a value in a later pass over the same batch, take it from batch.map and index it with "
        "batch.rows."
    )
    if name.startswith(("running_mean", "running_var")):
        fix = "Call instep.replicate on the model that holds this norm layer, so that all parts' statistics count."
    elif name.startswith("weight of Embedding"):
        fix += " In place of max_norm=, renormalise all rows with weight.renorm_(2, 0, max_norm) after the step."
    elif name.startswith(("weight ", "bias ")):
        fix += " Run a lazy module, or an initialisation from data, once before instep.replicate."
    what = f"{name}, which" if name else "a tensor that"
    raise RefusalError(
        f"a part's result depends on {what} another part {how}. Which parts a rank has run depends on the number of "
        f"ranks, so the result would too.\n{fix} If the result is the same whichever part ran before, pass "
        "check_purity=False to instep.Batches."
    )


def _refuse_summed_loss(result: Any, tracker: TaintTracker) -> None:
    loss = result[0] if isinstance(result, tuple) and result else result
    history = tracker.table.find(loss) if isinstance(loss, Tensor) else None
    if history is not None and (write := history.full_write) is not None and write.is_summed_loss:
        raise RefusalError(
            f'the function returns a loss with reduction="sum", made at {write.line}, but batch.backward takes it for '
            'the part\'s mean.\nCall batch.backward(function, reduction="sum") for the sum over the whole batch, or '
            "let the function return a mean."
        )

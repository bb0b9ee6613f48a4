"""One *pass* over a batch, which is one call of `backward` or `map`. A script may make several, as a GAN does."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from instep._engine import shared_errors
from instep._engine.hooks.install import watch_steps
from instep._engine.runtime import group_of, runtime
from instep._parts import fsdp
from instep._parts.auto_parts import retrying
from instep._parts.backward import BackwardCollector, BackwardOptions
from instep._parts.bitwise.summation import BitwiseSummation
from instep._parts.context import LoopSettings
from instep._parts.loop import Collector, PassPlan, run_parts
from instep._parts.outputs import MapCollector
from instep._parts.part import Collated, LocalPart, PartInputs, parts_by_rank
from instep._parts.purity.check import PurityCheck
from instep._parts.purity.schedule import is_check_due
from instep._parts.rank_parts import RankParts
from instep._parts.summation import Summation
from instep._torch.autograd import in_backward
from instep._utils.errors import ArgumentTypeError, InstepError, RefusalError

_OTHER_PARTS = "a shard of a stream has ended, or their parts have gone to different ranks"


class BatchPass:
    """Plans the loop over the parts, and runs it again after the loss of a rank or a lack of memory.

    There are several `batches` if they are zipped. The first decides the weights and the random numbers.
    `options` is None for `map`.
    """

    def __init__(
        self,
        batches: Sequence[RankParts],
        running_data: Callable[[], Collated],
        function: Callable[..., Any],
        options: BackwardOptions | None,
        recomputes: bool = False,
    ) -> None:
        self._name = "batch.map" if options is None else "batch.backward"
        _check_call(self._name, function)
        self._batches, self._first, self._running_data = batches, batches[0], running_data
        self._function, self._options, self._recomputes = function, options, recomputes
        self._has_auto_parts = all(each.context.has_auto_parts for each in batches)
        self._is_check_due = is_check_due(function)
        self._collector: Collector | None = None

    def run(self) -> Any:
        """Return the whole batch's result. Collective."""
        watch_steps()  # which notices a model that nobody has replicated
        fsdp.prepare(self._first.context.process_group)
        attempt = retrying(self._attempt, self._batches) if self._has_auto_parts else self._attempt
        with shared_errors.with_original_class():
            runtime.fault_tolerance.run_parts(self._first.context.owner, attempt)
        for each in self._batches:
            each.passes += 1
            each.context.mark_used(each.index)
        assert self._collector is not None
        return self._collector.finish()

    def _attempt(self) -> None:
        batches, options, self._collector = self._batches, self._options, None
        for each in batches:
            each.read_again_if_outdated()
        parts, settings = self._local_parts(), self._loop_settings()
        context, label = self._first.context, f"{settings.batch}, pass {self._first.passes}"
        is_checked = self._is_check_due and all(each.context.checks_purity for each in batches)
        expects_means = is_checked and options is not None and options.is_mean
        check = PurityCheck(checks_purity=is_checked and settings.has_fixed_parts, expects_means=expects_means)
        compares = expects_means and context.count_in is None
        collector = (
            MapCollector(label) if options is None else BackwardCollector(options, label, context.device, compares)
        )
        timing = contextlib.nullcontext() if context.balance is None else context.balance.timing(len(parts))
        end = run_parts(PassPlan(parts, self._load, self._function, collector, check, settings, timing))
        self._collector = collector
        for each in batches if end.fields.trained else ():
            each.context.mark_trained()
        if context.balance is not None and len(batches) == 1:  # zipped batches must keep equal assignments
            context.balance.after_loop(end.group, context.epoch, context.can_move())

    @contextlib.contextmanager
    def _load(self, inputs: PartInputs) -> Iterator[Collated]:
        before = [each.running for each in self._batches]
        try:
            for each, part in zip(self._batches, inputs, strict=True):
                each.running = part
            yield self._running_data()
        finally:
            for each, former in zip(self._batches, before, strict=True):
                each.running = former

    def _local_parts(self) -> list[LocalPart]:
        first, total = self._first, self._first.count()
        try:
            _refuse_unpaired_parts(first, self._batches[1:])
        except RefusalError as error:  # the shards of a stream may have ended on one rank alone
            shared_errors.raise_on_all(group_of(first.context.process_group), "batch.zip", error)
        may_move = runtime.fault_tolerance.may_move_parts
        owner = id(first.context.owner), first.context.parts, first.passes if may_move else None
        inputs_by_part = zip(*(each.loaded_parts() for each in self._batches), strict=True)
        return [
            LocalPart(
                inputs,
                identity=(*owner, *inputs[0].part.key),
                seed_key=(*inputs[0].part.key, first.passes),
                weight=weight,
                fraction=weight / total if total else 0.0,
                is_last=position == len(first.weights) - 1,
            )
            for position, (inputs, weight) in enumerate(zip(inputs_by_part, first.weights, strict=True))
        ]

    def _loop_settings(self) -> LoopSettings:
        batches, first, options = self._batches, self._first, self._options
        context, rank_batch, summation, trains = first.context, first.rank_batch, Summation(), options is not None
        if any(each.context.is_bitwise for each in batches):
            summation = BitwiseSummation(rank_batch.assignment, context.rank, first.part_numbers(), trains=trains)
        return LoopSettings(
            batch=f"{self._name} of {' zipped with '.join(each.title() for each in batches)}",
            process_group=context.process_group,
            ranks=context.ranks,
            has_own_parts=bool(rank_batch.parts),
            leaves_ranks_out=rank_batch.leaves_ranks_out,
            has_fixed_parts=self._recomputes or any(each.context.has_fixed_parts for each in batches),
            trains=trains,
            input_ids=None if options is None else options.input_ids,
            summation=summation,
            most_parts=max(parts_by_rank(rank_batch.assignment)),
            is_check_due=self._is_check_due,
            has_auto_parts=self._has_auto_parts,
            recomputes=self._recomputes,
            rehearses=self._has_auto_parts and (self._is_check_due or first.is_cut_again),
            options_that_fsdp_lacks=tuple(name for each in batches for name in each.context.options_that_fsdp_lacks),
        )


def _refuse_unpaired_parts(first: RankParts, others: Sequence[RankParts]) -> None:
    for other in others:
        if other.part_numbers() != first.part_numbers() or other.rank_batch.assignment != first.rank_batch.assignment:
            counts = first.rank_batch.assignment[-1], other.rank_batch.assignment[-1]
            cause = "they have {} and {} parts".format(*counts) if len(set(counts)) > 1 else _OTHER_PARTS
            raise RefusalError(
                f"batch.zip cannot pair the parts of batches of {first.size} and {other.size} samples, since "
                f"{cause}.\nGive both instep.Batches the same `parts`, and leave out balance. If a short last "
                "batch has fewer samples than parts, pass drop_last=True."
            )


def _check_call(name: str, function: object) -> None:
    if not callable(function):
        raise ArgumentTypeError(
            f"{name} got a {type(function).__name__}.\nPass a function of one part, such as "
            "lambda x, y: F.cross_entropy(model(x), y)."
        )
    if runtime.state.in_backward and in_backward():
        raise InstepError(f"{name} was called during a backward pass.\nCall it before or after.")
    if runtime.state.loop is not None:
        raise RefusalError(
            f"{name} runs inside one of another batch's parts, and so would see only this rank's samples.\n"
            "Run one batch after the other. For their parts side by side, use a.zip(b)."
        )

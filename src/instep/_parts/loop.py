"""The one loop over a rank's parts of a batch. `batch.backward` and `batch.map` differ only in their collector."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from instep._engine import shared_errors
from instep._parts import fsdp
from instep._parts.auto_parts import catching_out_of_memory
from instep._parts.context import LoopContext, LoopSettings
from instep._parts.loop_end import LoopEnd, LoopReport, end_loop
from instep._parts.part import LoadPart, LocalPart
from instep._parts.purity.check import PurityCheck
from instep._parts.recompute import Recomputation
from instep._torch import rng


class Collector(Protocol):
    """What `backward` and `map` each do with the results of the parts."""

    def add(self, result: Any, part: LocalPart, data: Any, loop: LoopContext) -> None:
        """Take what the user's function has returned for one part."""

    def add_padding(self, result: Any, loop: LoopContext) -> None:
        """Take the result of a call that counts for nothing, but needs the same collectives as a part, under FSDP2."""

    def report(self) -> LoopReport:
        """Say what the other ranks must know about this rank's results."""

    def join(self, end: LoopEnd) -> None:
        """Make the whole batch's result. Collective."""

    def finish(self) -> Any:
        """Return that result. Until this is called, the loop may be run again with a new collector."""


class PassPlan(NamedTuple):
    """All that one rank needs for one pass over a batch."""

    parts: Sequence[LocalPart]
    load: LoadPart
    function: Callable[..., Any]
    collector: Collector
    check: PurityCheck
    settings: LoopSettings
    timing: contextlib.AbstractContextManager[None]


def run_parts(plan: PassPlan) -> LoopEnd:
    with LoopContext(plan.settings) as loop:
        try:
            with plan.timing, catching_out_of_memory() if plan.settings.has_auto_parts else contextlib.nullcontext():
                _run_own_parts(plan, loop)
        except Exception as error:
            if loop.has_failed_on_all_ranks:
                raise
            shared_errors.raise_on_all(loop.group, "a part", error)
        end = end_loop(loop, plan.collector.report())
        plan.collector.join(end)
    return end


def _run_own_parts(plan: PassPlan, loop: LoopContext) -> None:
    recomputation = Recomputation(plan.function, plan.load, loop) if plan.settings.recomputes else None

    def run(part: LocalPart, is_padding: bool) -> None:
        # The part's data and graph are freed when this returns, before the next part needs the memory.
        function = plan.function if recomputation is None else recomputation.function_for(part)
        with plan.load(part.inputs) as loaded:
            rng.seed_from("running", *part.seed_key)
            if is_padding:
                plan.collector.add_padding(function(*loaded.arguments), loop)
            else:
                result = plan.check.call(function, loaded.arguments, part.identity, loop)
                plan.collector.add(result, part, loaded.data, loop)

    with fsdp.keeping_in_step(loop, plan.parts, functools.partial(run, is_padding=True)):
        for part in plan.parts:
            with plan.check.around_part(loop), loop.part(part.weight, part.is_last):
                run(part, is_padding=False)

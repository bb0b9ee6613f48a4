"""The one loop over a rank's parts of a batch. `batch.backward` and `batch.map` differ only in their collector."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol

from instep._engine import shared_errors
from instep._parts.context import LoopContext, LoopSettings
from instep._parts.loop_end import LoopEnd, LoopReport, end_loop
from instep._parts.part import Collated
from instep._parts.purity.check import PurityCheck
from instep._torch import rng


class LocalPart(NamedTuple):
    """One of this rank's parts, ready to be run."""

    identity: Hashable  # equal in two passes over a batch only if the second is sure to run it on the same rank
    seed_key: tuple[int, ...]
    sizes: tuple[int, ...]  # its samples, in each of the batches that are zipped
    weight: float  # its samples, or its tokens under `count=`
    fraction: float  # of the whole batch's weight
    is_last: bool
    load: Callable[[], Collated]  # makes it the batch's present part, and returns its data, on the device


class Collector(Protocol):
    """What `backward` and `map` each do with the results of the parts."""

    def add(self, result: Any, part: LocalPart, data: Any, loop: LoopContext) -> None:
        """Take what the user's function has returned for one part."""

    def report(self) -> LoopReport:
        """Say what the other ranks must know about this rank's results."""

    def join(self, end: LoopEnd) -> None:
        """Make the whole batch's result. Collective."""

    def finish(self) -> Any:
        """Return that result. Until this is called, the loop may be run again with a new collector."""


def run_parts(
    parts: Sequence[LocalPart],
    function: Callable[..., Any],
    collector: Collector,
    check: PurityCheck,
    settings: LoopSettings,
    timing: contextlib.AbstractContextManager[None],
) -> LoopEnd:
    with LoopContext(settings) as loop:
        try:
            with timing:
                for part in parts:
                    with check.around_part(loop), loop.part(part.weight, part.is_last):
                        _run_part(part, function, collector, check, loop)
        except Exception as error:
            if loop.has_failed_on_all_ranks:
                raise
            shared_errors.raise_on_all(loop.group, "a part", error)
        end = end_loop(loop, collector.report())
        collector.join(end)
    return end


def _run_part(
    part: LocalPart, function: Callable[..., Any], collector: Collector, check: PurityCheck, loop: LoopContext
) -> None:
    # The part's data and graph are freed when this returns, before the next part needs the memory.
    data, is_arguments = part.load()
    rng.seed_from("running", *part.seed_key)
    result = check.call(function, data if is_arguments else (data,), part.identity, loop)
    collector.add(result, part, data, loop)

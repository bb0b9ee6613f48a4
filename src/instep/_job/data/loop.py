"""The one loop over a rank's parts of a batch. `batch.backward` and `batch.map` differ only in their collector."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol

from instep._job.data import failures
from instep._job.data.part_loader import Collated
from instep._purity import PassCheck
from instep._runtime import Ended, Loop, Offer, Terms, end, runtime
from instep._torch import generators


class OwnPart(NamedTuple):
    """One of this rank's parts, ready to be run."""

    identity: Hashable  # equal in two passes only if what it keeps in the first is there for it in the second
    seed_key: tuple[int, ...]
    sizes: tuple[int, ...]  # its samples, in each of the batches that are zipped
    weight: float  # its samples, or its tokens under `count=`
    share: float  # of the whole batch's weight
    is_last: bool
    begin: Callable[[], Collated]  # makes it the batch's present part, and gives its data, on the device


class Collector(Protocol):
    """What `backward` and `map` each do with the results of the parts."""

    def add(self, result: Any, part: OwnPart, data: Any, loop: Loop) -> None: ...

    def offer(self) -> Offer: ...

    def join(self, ended: Ended) -> None:
        """Make the whole batch's result. Collective."""

    def finish(self) -> Any:
        """Give that result. Until this is called, the loop may be run again with a new collector."""


def run_parts(
    parts: Sequence[OwnPart],
    function: Callable[..., Any],
    collector: Collector,
    check: PassCheck,
    terms: Terms,
    timing: contextlib.AbstractContextManager[None],
) -> Ended:
    with Loop(runtime, terms) as loop:
        try:
            with timing:
                for part in parts:
                    with check.watching(loop), loop.part(part.weight, part.is_last):
                        _run_part(part, function, collector, check, loop)
        except Exception as error:
            if loop.is_void:
                raise
            failures.raise_on_all(loop.group, "a part", error)
        ended = end(runtime, loop, collector.offer())
        collector.join(ended)
    return ended


def _run_part(part: OwnPart, function: Callable[..., Any], collector: Collector, check: PassCheck, loop: Loop) -> None:
    """Its data and its graph are freed when this returns, before the next part needs the memory."""
    data, is_arguments = part.begin()
    generators.seed_from("running", *part.seed_key)
    result = check.call(function, data if is_arguments else (data,), part.identity, loop)
    collector.add(result, part, data, loop)

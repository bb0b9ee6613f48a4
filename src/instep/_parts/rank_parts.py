"""What this rank holds of one batch: its parts, their data and their weights."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from instep._engine import shared_errors
from instep._engine.collectives.checked import gather_numbers
from instep._engine.runtime import group_of, runtime
from instep._parts.balance import Balancer
from instep._parts.part import Collated, LoadedPart, RankBatch
from instep._parts.to_device import move_to_device
from instep._utils.errors import ArgumentError, InstepError


class BatchContext(NamedTuple):
    """What a `Batch` knows about the `Batches` that made it."""

    owner: object  # that `Batches`
    title: str  # its epoch and settings, in the same words on all ranks
    rank: int
    epoch: int
    generation: int  # of the ranks, which changes when one is lost or joins
    process_group: dist.ProcessGroup | None
    ranks: list[int]  # numbered as in the whole job
    parts: int  # into which the batch is cut, if it has so many samples
    has_fixed_parts: bool
    has_auto_parts: bool
    present_parts: Callable[[], int]  # `batches.parts`, which may have been set since
    choose_parts: Callable[[int], None]  # under `parts="auto"`
    batch_size: Callable[[int], int]  # of a batch with this index, unless it is a short last one
    options_that_fsdp_lacks: tuple[str, ...]
    device: torch.device | None
    pins_memory: bool  # on a part's way to that device
    mark_used: Callable[[int], None]
    mark_trained: Callable[[], None]
    step_of: Callable[[int], int]
    read_again: Callable[[int], tuple[RankBatch, list[Collated], BatchContext]]  # if the ranks or parts change
    count_in: Callable[[Any], Any] | None  # the `count=` argument
    has_indices: bool
    is_bitwise: bool
    checks_purity: bool
    balance: Balancer | None
    can_move: Callable[[], bool]  # whether a part can cheaply go to another rank


class RankParts:
    """This rank's parts of a batch. They are read again if the ranks or the number of parts have changed."""

    def __init__(self, rank_batch: RankBatch, data: list[Collated], context: BatchContext) -> None:
        self.index, self.size = rank_batch.index, rank_batch.size
        self.passes = 0  # that have ended without an error
        self.running: LoadedPart | None = None
        self.is_cut_again = False  # by `parts="auto"`
        self._set_parts(rank_batch, data, context)

    def _set_parts(self, rank_batch: RankBatch, data: list[Collated], context: BatchContext) -> None:
        self.rank_batch, self.data, self.context = rank_batch, data, context
        self.weights: list[float] = [len(part.samples) for part in rank_batch.parts]  # or tokens, after `count`
        self._total: float | None = self.size if context.count_in is None else None

    def read_again_if_outdated(self) -> None:
        context = self.context
        # After a pass the parts stay, so that the next has the same data.
        is_cut_anew = not self.passes and context.parts != context.present_parts()
        if is_cut_anew or context.generation != runtime.fault_tolerance.generation:
            self._set_parts(*context.read_again(self.index))

    def cut_into(self, parts: int, least_for_later: int) -> None:
        """Read the batch again in so many parts, and give later batches at least as many."""
        if self.context.parts != parts:
            self.context.choose_parts(parts)
            self.is_cut_again = True
            self._set_parts(*self.context.read_again(self.index))
        self.context.choose_parts(max(parts, least_for_later))

    def loaded_parts(self) -> list[LoadedPart]:
        parts = self.rank_batch.parts
        starts = itertools.accumulate((len(part.samples) for part in parts), initial=self.rank_batch.start)
        return list(map(LoadedPart, parts, starts, self.data))

    def part_numbers(self) -> list[int]:
        return [part.key[-1] for part in self.rank_batch.parts]

    def title(self) -> str:
        """Name the batch, in the same words on all ranks."""
        samples = f", whose samples have the digest {self.rank_batch.digest:08x}" if self.rank_batch.digest else ""
        return f"batch {self.index} of {self.context.title}{samples}"

    def running_part(self, name: str) -> LoadedPart:
        """Return the part that is running, for the batch's attribute of this name."""
        if self.running is None:
            raise InstepError(
                f"batch.{name} was used outside the batch's parts.\nUse it in the function that batch.map or "
                "batch.backward gets."
            )
        return self.running

    def running_data(self) -> Collated:
        collated, context = self.running_part("part").collated, self.context
        return Collated(move_to_device(collated.data, context.device, context.pins_memory), collated.is_arguments)

    def count(self) -> float:
        """Return the sum of all ranks' weights. Under `count=`, the first call is collective."""
        if self._total is None:
            with shared_errors.with_original_class():
                total = runtime.fault_tolerance.repeat("batch.count", self._add_up_counts)
            if math.isnan(total):
                raise ArgumentError(
                    f"count gave a negative or infinite number in batch {self.index}.\nHave it count tokens."
                )
            self._total = int(total) if total == int(total) else total
        return self._total

    def _add_up_counts(self) -> float:
        self.read_again_if_outdated()
        assert self.context.count_in is not None
        group = group_of(self.context.process_group)
        try:
            self.weights = [float(self.context.count_in(each.data)) for each in self.data]
        except Exception as error:
            shared_errors.raise_on_all(group, "the function in count=", error)
        own = sum(self.weights) if all(0 <= each < math.inf for each in self.weights) else math.nan
        total = sum(each for (each,) in gather_numbers(group, [own], f"the count of batch {self.index}"))
        if self.context.is_bitwise and not math.isnan(total):  # counts need not be whole numbers
            with group.collective_scope():
                return math.fsum(count for counts in group.control.gather(self.weights) for count in counts)
        return total

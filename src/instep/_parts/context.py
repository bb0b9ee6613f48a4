"""Sets up a loop over a batch's parts, and then leaves `.grad`, the buffers and the RNGs as the script expects."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch.distributed as dist

from instep._engine.running_loop import RunningLoop
from instep._engine.runtime import runtime
from instep._parts.buffers.part_buffers import PartBuffers
from instep._parts.gradients import PartGradients
from instep._parts.summation import Summation
from instep._torch import rng


class LoopSettings(NamedTuple):
    """What is known of a loop before it begins."""

    batch: str  # its name, in the same words on all ranks
    process_group: dist.ProcessGroup | None
    ranks: list[int]  # numbered as in the whole job
    has_own_parts: bool
    leaves_ranks_out: bool  # some ranks have no part
    has_fixed_parts: bool  # `parts=` was given, so a rank may have any number of them
    trains: bool
    input_ids: frozenset[int] | None  # of the only tensors that may get a gradient
    summation: Summation
    most_parts: int  # that any rank has
    is_check_due: bool  # this is one of the few passes that get the costly checks
    has_auto_parts: bool
    recomputes: bool  # `batch.map(recompute=True)`
    rehearses: bool  # the backward pass of that, while the batch can still be cut into more parts
    options_that_fsdp_lacks: tuple[str, ...]  # those that are on

    @property
    def reruns_parts(self) -> bool:
        return self.has_auto_parts or self.recomputes


class LoopContext:
    def __init__(self, settings: LoopSettings) -> None:
        runtime.refresh()
        same_ranks = (group for group in runtime.groups if group.control.global_ranks == settings.ranks)
        with_models = next((group for group in same_ranks if group.models and not group.closed), None)
        self.settings, self.group = settings, with_models or runtime.group_for(settings.process_group)
        self.running = RunningLoop(
            settings.batch, self.group.control, settings.ranks, settings.has_fixed_parts, settings.leaves_ranks_out
        )
        self.has_trained = False
        self.parts_run = 0  # before the running one
        self.uses_fsdp = self.may_be_padded = False  # see `fsdp.py`
        self._shared_errors = self.group.shared_errors

    def __enter__(self) -> LoopContext:
        settings, summation, group = self.settings, self.settings.summation, self.group
        with contextlib.ExitStack() as undo:
            ranks = len(settings.ranks) if settings.trains and not summation.is_exact else 1
            self.gradients = PartGradients(settings.input_ids if settings.trains else frozenset(), ranks)
            undo.callback(self.gradients.close)

            summation.begin(group.models, [m for other in runtime.groups if other is not group for m in other.models])
            undo.callback(summation.close, is_done=False)

            self.buffers = PartBuffers(group.models, summation)
            undo.callback(self.buffers.close)

            group.buckets.use_sums(settings.trains)
            undo.callback(group.buckets.use_sums, False)

            runtime.state.in_bitwise_batch = summation.is_exact
            undo.enter_context(runtime.state.parts(self.running))

            self.rng_before = rng.RngSnapshot()
            undo.callback(self.rng_before.restore)
            self._undo = undo.pop_all()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is not None:
            runtime.counters.failures += 1
            if not isinstance(error, Exception) and self.group.buckets.launched:  # Ctrl-C must not wait for anyone
                self.group.abandon(error)
        self.close()

    def close(self) -> None:
        self._undo.close()

    @contextlib.contextmanager
    def part(self, weight: float, is_last: bool) -> Iterator[None]:
        """Surround one part, which has so many samples or tokens."""
        summation = self.settings.summation
        self.running.launches_buckets = is_last and not summation.is_exact and not self.may_be_padded
        try:
            yield
            if self.settings.trains and not self.running.launches_buckets:
                self.gradients.own_new_memory()
            summation.end_part()
            self.parts_run += 1
        finally:
            self.buffers.end_part(weight)

    def backward(self) -> contextlib.AbstractContextManager[None]:
        """Surround the backward pass of a part's loss."""
        self.has_trained = True
        return runtime.state.part_loss()

    @property
    def has_failed_on_all_ranks(self) -> bool:
        return self.group.shared_errors != self._shared_errors

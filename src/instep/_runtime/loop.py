"""The engine's side of one loop over this rank's parts of a batch, and what a part may not do."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import torch.distributed as dist

from instep._base.errors import RefusalError
from instep._model.replica import Replica
from instep._runtime.part_gradients import PartGradients
from instep._sync.buffers.in_parts.loop import LoopBuffers
from instep._sync.group import Group
from instep._sync.summing import Summing
from instep._torch import generators

if TYPE_CHECKING:
    from instep._runtime.process import Runtime

_WHOLE_BATCH = (
    "Return what it needs from the function of batch.map or batch.backward, and use the whole batch's result "
    "afterwards. For a mean over tokens, pass count= to instep.Batches. Or leave out `parts`, as SyncBatchNorm needs."
)


class Terms(NamedTuple):
    """What is known of a loop before it begins."""

    batch: str  # the same words on all ranks
    process_group: dist.ProcessGroup | None
    ranks: list[int]  # numbered as in the whole job
    has_own_parts: bool
    leaves_ranks_out: bool
    has_fixed_parts: bool  # so a rank may have any number of them
    trains: bool
    input_ids: frozenset[int] | None  # of the only tensors that may get a gradient
    summing: Summing


class Loop:
    """A context round the parts. Whatever happens in it, it leaves the RNGs and `.grad` as the script expects them."""

    def __init__(self, runtime: Runtime, terms: Terms) -> None:
        self._runtime, self.terms, self.batch = runtime, terms, terms.batch
        runtime.refresh()
        alike = (group for group in runtime.groups if group.control.names == terms.ranks)
        with_models = next((group for group in alike if group.members and not group.closed), None)
        self.group = with_models or runtime.group_for(terms.process_group)
        self.is_in_backward = False  # of a part's loss, as opposed to one that the function starts by itself
        self.has_called_collectives = self.has_trained = self.has_worked_locally = self.has_restarted = False
        self.reached: set[Replica] = set()
        self.to_reduce: set[Replica] = set()  # all that a backward pass has found outside no_sync
        self._is_at_last_part = False
        self._disputes = self.group.disputes

    def __enter__(self) -> Loop:
        runtime, terms, members = self._runtime, self.terms, self.group.members
        summing, others = terms.summing, [m for each in runtime.groups if each is not self.group for m in each.members]
        with contextlib.ExitStack() as undo:
            ranks = len(terms.ranks) if terms.trains and not summing.is_exact else 1
            self.gradients = PartGradients(runtime.replicas, terms.input_ids if terms.trains else frozenset(), ranks)
            undo.callback(self.gradients.close)
            summing.begin(members, others)
            undo.callback(summing.close, is_done=False)
            self.buffers = LoopBuffers(members, summing)
            undo.callback(self.buffers.close)
            self.group.queue.take_sums(terms.trains)
            undo.callback(self.group.queue.take_sums, False)
            runtime.parts.expect_bitwise(summing.is_exact)
            runtime.parts.enter(self)
            undo.callback(runtime.parts.leave)
            self.generators = generators.Snapshot()
            undo.callback(self.generators.put_back)
            self._undo = undo.pop_all()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is not None:
            self._runtime.passes.note_failure()
            if not isinstance(error, Exception) and self.group.queue.launched:  # Ctrl-C must not wait for anyone
                self.group.abandon(error)
        self.close()

    def close(self) -> None:
        self._undo.close()

    @contextlib.contextmanager
    def part(self, weight: float, is_last: bool) -> Iterator[None]:
        """Surround one part, which has so many samples or tokens."""
        self._is_at_last_part, summing = is_last, self.terms.summing
        try:
            yield
            if self.terms.trains and (summing.is_exact or not is_last):
                self.gradients.own_new_memory()
            summing.end_part()
        finally:
            self.buffers.note_part(weight)

    @contextlib.contextmanager
    def backward(self) -> Iterator[None]:
        """Surround the backward pass of a part's loss."""
        self.is_in_backward = self.has_trained = True
        try:
            yield
        finally:
            self.is_in_backward = False

    def lets_buckets_leave(self, group: Group) -> bool:
        """Say whether gradients may travel during this backward pass. Only those of the rank's last part are final."""
        return self._is_at_last_part and group is self.group and not self.terms.summing.is_exact

    def note_backward(self, replica: Replica, is_reached: bool, is_under_no_sync: bool, restarts: bool) -> None:
        self.reached.update([replica] * is_reached)
        self.to_reduce.update([replica] * (not is_under_no_sync))
        self.has_worked_locally |= is_under_no_sync
        self.has_restarted |= restarts

    @property
    def is_void(self) -> bool:
        """Say whether all ranks have already raised an error together."""
        return self.group.disputes != self._disputes

    def has_ranks_without_a_part(self, group: object) -> bool:
        return self.terms.leaves_ranks_out and group is self.group

    def admit(self, group: Any, doing: str) -> None:
        self.has_called_collectives = True
        self.refuse_collective(group.control.names, doing)
        if self.terms.leaves_ranks_out and group is not self.group and self._is_shared_by(group.control.names):
            raise RefusalError(
                f"{doing} needs ranks that have none of this batch's parts, and is on another process group than the "
                "batch.\nUse one process group for both, or pass drop_last=True to instep.Batches."
            )

    def refuse_collective(self, ranks: Collection[int], doing: str) -> None:
        """Raise if a collective call among these ranks would mix different parts of the batch."""
        if self.terms.has_fixed_parts and self._is_shared_by(ranks):
            raise RefusalError(
                f"{doing} is collective, and runs inside one of a batch's parts, so its result would depend on the "
                f"number of ranks.\n{_WHOLE_BATCH}"
            )

    def _is_shared_by(self, ranks: Collection[int]) -> bool:
        """Ranks that hold slices of one model, as in tensor parallelism, each have a `Batches` of their own."""
        ours, theirs = set(self.terms.ranks), set(ranks)
        return ours == theirs or len(ours & theirs) > 1


def refuse_in_part(doing: str) -> NoReturn:
    raise RefusalError(
        f"{doing} ran inside one of a batch's parts, where the gradient is not yet the whole batch's.\n"
        "Step after batch.backward, and clip there too. Between two steps, call batch.backward again."
    )

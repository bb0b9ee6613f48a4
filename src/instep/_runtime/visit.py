"""One loop over this rank's parts of a batch, and what a part may not do."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import torch.distributed as dist

from instep._base.errors import InstepError, RefusalError, first_line
from instep._model.ledger import Reading
from instep._model.replica import Replica
from instep._protocol.header import Ending, Header, Vote
from instep._protocol.masks import ModelMask
from instep._runtime.weight import Weighing
from instep._sync.buffers.in_parts.loop import LoopBuffers
from instep._sync.group import Group, Meeting
from instep._sync.member import Member
from instep._sync.summing import Summing
from instep._torch import generators
from instep._torch.autograd import Roots

if TYPE_CHECKING:
    from instep._runtime.process import Runtime

_WHOLE_BATCH = (
    "Return what it needs from the function of batch.map or batch.backward, and use the whole batch's result "
    "afterwards. For a mean over tokens, pass count= to instep.Batches. Or leave out `parts`, as SyncBatchNorm needs."
)


class Terms(NamedTuple):
    """What is known of a loop before it begins."""

    batch: str  # the same words on all ranks
    source: object
    process_group: dist.ProcessGroup | None
    ranks: list[int]  # numbered as in the whole job
    own_parts: int
    leaves_ranks_out: bool
    has_fixed_parts: bool  # so a rank may have any number of them
    may_be_a_look: bool
    summing: Summing


class Visit:
    def __init__(self, runtime: Runtime, terms: Terms) -> None:
        self._runtime, self.terms, self.batch = runtime, terms, terms.batch
        self.begun = 0  # parts
        self.weighing = Weighing(terms.leaves_ranks_out)  # of the present part
        self.has_trained = self.has_trained_in_part = self.has_worked_locally = False
        self.reached: set[Replica] = set()
        self.deferred: set[Replica] = set()  # whose gradients were kept local only because more was to come
        self.cleared: set[Replica] = set()  # whose gradients a part has dropped
        self.has_called_collectives = False
        self.is_over = False  # the ranks have ended it together
        self.buffers: LoopBuffers | None = None  # only the first of several open loops has them
        self._present: dict[Replica, ModelMask] = {}  # the gradients that the present part found or made
        self._disputes = self._count_disputes()

    def known_group(self) -> Group | None:
        """Give the group in which the loop will end, if it is there yet. A look must not make it."""
        alike = (group for group in self._runtime.groups if group.control.names == self.terms.ranks)
        with_models = next((group for group in alike if group.members and not group.closed), None)
        return with_models or self._runtime.existing_group(self.terms.process_group)

    def group(self) -> Group:
        return self.known_group() or self._runtime.group_for(self.terms.process_group)

    def _count_disputes(self) -> int:
        return 0 if (group := self.known_group()) is None else group.disputes

    def begin(self) -> None:
        runtime = self._runtime
        for other in runtime.parts.open:
            if not other.terms.may_be_a_look:
                other.refuse_inner_loop()
            if other.terms.source is self.terms.source or not self.terms.may_be_a_look:  # so they are not zipped
                other.abandon(keeps_buffers=True)  # a look whose iterator was kept; if it goes on, that is refused
        if runtime.parts.first is None:
            runtime.refresh()
            group = self.known_group()
            members = group.members if group else []
            self.terms.summing.begin(members, [m for each in runtime.groups if each is not group for m in each.members])
            self.buffers = LoopBuffers(members, self.terms.has_fixed_parts, self.terms.summing)
        runtime.parts.expect_bitwise(any(each.terms.summing.is_exact for each in (self, *runtime.parts.open)))
        runtime.parts.enter(self, generators.keep())

    @property
    def divisor(self) -> int:
        """By which the sum of the ranks' gradients will be divided, and which each part's weight makes up for."""
        return 1 if self.terms.summing.is_exact else len(self.terms.ranks)

    @property
    def is_open(self) -> bool:
        return self in self._runtime.parts.open

    def begin_part(self) -> None:
        self.begun, self.has_trained_in_part = self.begun + 1, False
        self.weighing = Weighing(self.terms.leaves_ranks_out)
        self._present = {replica: Reading(replica.scan.parameters()).present for replica in self._runtime.replicas()}

    def end_part(self) -> None:
        if self.is_over:
            return
        if not self.is_open:  # it was taken for a look when another loop began
            self.refuse_inner_loop()
        self._note_cleared()
        self._present = {}
        try:
            self.terms.summing.end_part()
        except RefusalError as refusal:
            self.refuse(str(refusal))
        if self.buffers is not None:
            self.buffers.note_part()

    def _note_cleared(self) -> None:
        for replica, found in self._present.items():
            if found and not replica.changed and found - Reading(replica.scan.parameters()).present:
                self.cleared.add(replica)

    @property
    def is_at_last_part(self) -> bool:
        return self.begun == self.terms.own_parts

    def leave(self) -> None:
        self._runtime.parts.leave(self)
        if self.buffers is not None:
            self.buffers.close()

    def finish(self) -> None:
        self.is_over = True
        self.leave()

    def abandon(self, keeps_buffers: bool) -> None:
        """Leave a loop that the ranks do not end together. The buffers keep this rank's parts' changes, or none."""
        self.leave()
        self.terms.summing.close(is_done=False)
        buffers, self.buffers = self.buffers, None
        if buffers is not None:
            buffers.note_part()
            if keeps_buffers:
                buffers.keep_own()

    def combine_buffers(self, group: Group, meeting: Meeting, votes: Mapping[Member, Vote]) -> None:
        buffers, self.buffers = self.buffers, None
        if buffers is not None:
            buffers.combine(group, meeting, votes)

    def defers(self, group: Group) -> bool:
        """Say whether a backward pass stays local for now. Only the last part's may be averaged as it runs."""
        return self.terms.summing.is_exact or not self.is_at_last_part or group is not self.known_group()

    def begin_backward(self, roots: Roots) -> None:
        if not any(each.weighing.is_done for each in self._runtime.parts.open):
            self.refuse(
                "this part's loss was not multiplied by its weight, so the gradient would depend on the ranks.\n"
                "Use batch.backward(function), or call (weight * loss).backward() in the loop over the parts. For a "
                "gradient that does not train, use torch.autograd.grad."
            )
        if not self.weighing.find_unweighted_means(roots):
            self.refuse(
                "some ranks have no part of this batch, and it is not clear whether the loss weighs the result of "
                "instep.global_mean.\nMultiply the whole loss by the weight, or use batch.backward(function)."
            )
        self._note_cleared()

    def note_training(self, is_local: bool = False) -> None:
        """Note a backward pass, or a `skip`. One that `is_local` was under `no_sync`."""
        self.has_trained = self.has_trained_in_part = True
        self.has_worked_locally |= is_local

    def note_reached(self, replica: Replica, present: ModelMask, is_deferred: bool) -> None:
        self.reached.add(replica)
        self._present[replica] = present
        self.deferred.update([replica] * is_deferred)

    def has_ranks_without_a_part(self, group: object) -> bool:
        return self.terms.leaves_ranks_out and group is self.known_group()

    def admit(self, group: Any, doing: str) -> None:
        self.has_called_collectives = True
        ours, theirs = set(self.terms.ranks), set(group.control.names)
        if ours != theirs and len(ours & theirs) < 2:
            return  # its ranks do not share this batch
        if self.terms.has_fixed_parts:
            self.refuse(
                f"{doing} is collective, and runs inside one of a batch's parts, so its result would depend on the "
                f"number of ranks.\n{_WHOLE_BATCH}"
            )
        if self.terms.leaves_ranks_out and group is not self.known_group():
            self.refuse(
                f"{doing} needs ranks that have none of this batch's parts, and is on another process group than the "
                "batch.\nUse one process group for both, or pass drop_last=True to instep.Batches."
            )

    def refuse_in_part(self, doing: str) -> NoReturn:
        self.refuse(
            f"{doing} ran inside the loop over a batch's parts, where the gradient is not yet the whole batch's.\n"
            "Step after that loop, and clip there too. Between two steps, go through the batch again."
        )

    def refuse_inner_loop(self) -> NoReturn:
        self.refuse(
            "a loop over a batch's parts runs inside one of another batch's parts, and so would see only this rank's "
            "share.\nGo through one batch after the other. Two batches can be zipped if they come from two "
            "instep.Batches, and have equally many parts."
        )

    def refuse(self, text: str) -> NoReturn:
        try:
            raise RefusalError(text)
        except RefusalError as refusal:
            with contextlib.suppress(InstepError):  # this rank's own error says more
                (self._runtime.parts.first or self).share_failure(refusal)
            raise

    def share_failure(self, error: Exception) -> None:
        """Tell the other ranks, unless they know. That raises the error that they get."""
        if self._count_disputes() == self._disputes:
            header = Header(ending=Ending.HERE, failed=True)
            with (group := self.group()).operation():
                group.meet(lambda: header, "a part", first_line(error))

"""A round: the ranks vote, average what the tally calls for, and commit. An error ends it on all of them."""

from __future__ import annotations

from collections.abc import Sequence

from instep._base.errors import RefusalError
from instep._base.source import user_line
from instep._base.timings import Activity
from instep._protocol import decide, explain
from instep._protocol.decide import Decision
from instep._protocol.header import Claim, Header, Kind, point
from instep._protocol.masks import ModelMask
from instep._sync.drift import diagnosis
from instep._sync.group import Group, Meeting
from instep._sync.rounds import dense, sparse
from instep._sync.rounds.ballot import Ballot, Occasion
from instep._sync.transfer import new_models
from instep._tensors import checksum
from instep._torch.tensors import plain_parts
from instep._transport.connect import Transport

_CLAIM_WIDTH = 128


class Round:
    meeting: Meeting  # the first, once it has run
    _transport: Transport  # from that meeting

    def __init__(self, group: Group, occasion: Occasion) -> None:
        self._group, self._occasion = group, occasion
        self._control = group.control
        self._ballot = Ballot(group, occasion)
        self._active: Sequence[int] = range(self._control.size)  # the first is the source of buffers and new weights
        self._scale = 1.0

    def run(self) -> Header | None:
        """The tally, unless the other ranks had not come for gradients."""
        group, occasion = self._group, self._occasion
        with group.operation():
            self.meeting = group.meet(self._ballot.cast, occasion.doing, occasion.failure, occasion.row, occasion.batch)
            decision, _, self._transport = self.meeting
            has_nothing_to_add = decision.tally.ending and not decision.tally.point
            if decision.is_at_odds or decision.kind == Kind.PASS or has_nothing_to_add:
                return None
            if decision.tally.idle:
                self._count_active_ranks()
            is_surveyed = group.agreed.plan.surveying and decision.kind == Kind.BACKWARD
            while decision.needs_another_vote:
                decision, is_surveyed = self._vote_again(decision.tally), False
            tally = decision.tally
            self._refuse_absent(decision)
            if decision.averages or decision.kind == Kind.BACKWARD:
                with group.clock.doing(Activity.TRANSFER, "instep.average", ends_turn=decision.kind == Kind.BACKWARD):
                    self._average_all(decision)
                    group.queue.discard()
            if decision.is_sharded:
                diagnosis.compare_written(group, self._transport, decision)
            if occasion.before_commit is not None:
                occasion.before_commit(tally, self._transport)
            self._commit(decision, self._control.gather(group.queue.survey) if is_surveyed else ())
            if tally.has_remarks and tally.point and not tally.idle:
                group.exchange_remarks()
            return tally

    def _count_active_ranks(self) -> None:
        shadows = self._group.shadows
        self._active = [rank for rank, idle in enumerate(self._control.gather(self._occasion.header.idle)) if not idle]
        self._scale = 1.0 if shadows is None or shadows.count_in_the_mean else self._control.size / len(self._active)

    def _vote_again(self, tally: Header) -> Decision:
        group = self._group
        changed = [
            member for member, vote in zip(group.members, tally.votes, strict=True) if vote.changed and vote.reached
        ]
        group.queue.discard()
        self._ballot.scan(thoroughly=bool(changed))
        for member in changed:
            agreed = group.agree_on(member, self._active[0])
            used = self._ballot.fired_names(member.replica)
            if warning := new_models.adopt_new(self._transport, member, agreed, self._active[0], used):
                group.warn_afterwards(warning)
        return group.meet(self._ballot.cast, self._occasion.doing).decision

    def _refuse_absent(self, decision: Decision) -> None:
        for member, work in zip(self._group.members, decision.works, strict=True):
            if work.lacking:
                self._group.queue.discard()
                replica, gather = member.replica, self._control.gather_by_name
                missing = gather((replica.absent() & work.lacking).select(replica.names))
                raise explain.dropped(replica.title, missing, gather(user_line()))

    def _average_all(self, decision: Decision) -> None:
        members, readings, votes = self._group.members, self._ballot.readings, decision.tally.votes
        moving = {index: work.wanted for index, work in enumerate(decision.works) if work.wanted}
        if decision.kind != Kind.BACKWARD:
            for index in self._found_equal({i: mask for i, mask in moving.items() if decision.works[i].may_be_equal}):
                del moving[index]
        if moving:
            # This comes before any mean is written, since the gradients of two models may share memory too.
            shared = dense.sharing_memory(readings, self._ballot.forms)
            for index, mask in moving.items():
                members[index].reductions.make_writable(readings[index], mask - votes[index].irregular, shared)
            for index in moving:
                self._average(index, decision)

    def _found_equal(self, wanted: dict[int, ModelMask]) -> set[int]:
        """The models whose gradients need not travel, since all ranks have scaled or clamped them alike."""
        if not wanted:
            return set()
        readings, bits = self._ballot.readings, 0
        sums = checksum.of_groups(readings[i].chosen(mask & readings[i].present) for i, mask in wanted.items())
        for place, ((index, mask), value) in enumerate(zip(wanted.items(), sums, strict=True)):
            claim: int = Claim.of(value)
            if self._occasion.header.idle and not mask - self._group.members[index].replica.ledger.fresh:
                claim = Claim()  # its share is in them already
            elif mask - readings[index].present:
                claim |= Claim.of(~value)
            bits |= claim << _CLAIM_WIDTH * place
        bits = self._control.combine(bits, _CLAIM_WIDTH * len(wanted))
        claims = (Claim(bits >> _CLAIM_WIDTH * place & (1 << _CLAIM_WIDTH) - 1) for place in range(len(wanted)))
        return {index for index, claim in zip(wanted, claims, strict=True) if not claim.disputed}

    def _average(self, index: int, decision: Decision) -> None:
        member, now = self._group.members[index], self._ballot.readings[index]
        vote, wanted = decision.tally.votes[index], decision.works[index].wanted
        queue, specs, regular = self._group.queue, member.reductions.specs, wanted - vote.irregular
        if self._occasion.summing.is_exact:
            self._occasion.summing.add_gradients(self._transport, member, now, wanted)
            self._group.clock.count_bytes(member.reductions.sent_bytes(wanted))
            return
        if member.reducer is not None and decision.kind == Kind.BACKWARD:
            queue.launch_for_reducer(index, now.gradients, regular)
        # The rest leaves first, so that it travels while the buckets are still on their way.
        launched = queue.launched_of(index) & decision.works[index].final
        if rest := regular - launched:
            member.reductions.average(now.gradients, rest, queue.divisor)
            self._group.clock.count_bytes(member.reductions.sent_bytes(rest))
        queue.collect(index, now.gradients, launched)
        if wanted & vote.irregular:
            own = now.chosen(wanted & vote.irregular & now.present)
            self._group.clock.count_bytes(sum(part.nbytes for gradient in own for part in plain_parts(gradient)))
            sparse.average(self._transport, now, specs, wanted & vote.irregular, queue.divisor)
        if self._scale != 1 and member.reducer is None:
            for mean in now.chosen(wanted):
                mean.mul_(self._scale)

    def _commit(self, decision: Decision, surveys: Sequence[Sequence[int]]) -> None:
        group, before, tally = self._group, self._group.agreed, decision.tally
        faults: list[str] = []
        for member, now, model, vote, work in zip(
            group.members, self._ballot.readings, before.models, tally.votes, decision.works, strict=True
        ):
            if tally.point == point(Kind.BACKWARD) and not group.parts.batch:
                member.buffers.note_backward_without_a_batch()
            if work.copies_buffers and (member.buffers.are_shared or vote.buffers_changed):
                if vote.uses_wrapper:
                    member.buffers.make_offer(self._active[0], vote.buffers_changed)
                else:
                    faults.append(member.buffers.exchange(self._active, vote.buffers_changed))
            ledger = member.replica.ledger
            if not vote.changed:
                ledger.note_meeting(now, work.wanted, model.owned)
                member.replica.write_watch.note_meeting()
                member.samples.suspect(vote.written, vote.held & vote.unheld)
            if tally.point:
                ledger.keep_clipping(work.clipping_left)
            if self._occasion.header.idle:
                ledger.note_step(vote.held, locally=False)
        if decide.looks_for_drift(before, decision) and self._control.size > 1:
            diagnosis.look(group, self._transport, decision)
        group.advance(decide.commit(before, decision, surveys))
        for fault in filter(None, faults):
            raise RefusalError(fault)

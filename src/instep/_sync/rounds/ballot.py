"""What this rank says in a round, read from its models."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import NamedTuple

from torch import nn

from instep._model.ledger import Reading
from instep._model.replica import Replica
from instep._protocol.header import Claim, Header, Kind, Vote
from instep._protocol.masks import NOTHING, ModelMask
from instep._sync.group import Group
from instep._sync.member import Member
from instep._sync.rounds.dense import Forms
from instep._sync.summing import Summing
from instep._transport.connect import Transport


class Occasion(NamedTuple):
    """Why a rank comes to a round."""

    doing: str  # in words, for messages
    header: Header  # all but its votes
    fired: Mapping[Replica, ModelMask] = MappingProxyType({})  # the gradients that its backward has written
    readings: Mapping[Replica, Reading] = MappingProxyType({})  # which the ledgers have just observed
    ids: frozenset[int] = frozenset()  # of the parameters that it is about to step or clip
    measured_ids: frozenset[int] = frozenset()
    needs_fresh: bool = False  # so a gradient that has been stepped on before is in doubt
    retains_graph: bool = False
    failure: str = ""
    summing: Summing = Summing()
    batch: str = ""  # the one whose parts have ended
    row: bytes = b""  # which rides on the header
    add_to_vote: Callable[[Member, Vote], Vote] | None = None
    before_commit: Callable[[Header, Transport], None] | None = None  # the tally's votes still match the members


class Ballot:
    """`readings` and `forms` are those of the last vote, by the models' indices."""

    def __init__(self, group: Group, occasion: Occasion) -> None:
        self.readings: list[Reading] = []
        self.forms: dict[int, Forms] = {}
        self._group, self._occasion = group, occasion
        self._fired, self._offered = occasion.fired, occasion.readings
        self._hasty = occasion.header.hasty
        self._buffer_owners: list[nn.Module | None] = []  # held, so that no buffer is collected during the round

    def fired_names(self, replica: Replica) -> set[str]:
        return set(self._fired.get(replica, NOTHING).select(replica.names))

    def scan(self, thoroughly: bool = False) -> None:
        names = {replica: self.fired_names(replica) for replica in self._fired}
        self._group.refresh(thoroughly)
        self._fired, self._hasty = {replica: replica.mask_of(own) for replica, own in names.items()}, False

    def cast(self) -> Header:
        group, own = self._group, self._occasion.header
        offered, self._offered, self.forms = self._offered, {}, {}
        self.readings = [offered.get(member.replica) or member.replica.observe() for member in group.members]
        votes = tuple(map(self._vote_on, range(len(group.members))))
        if self._hasty and any(vote.reached for vote in votes):
            self.scan()  # which saves all ranks a second exchange
            return self.cast()
        if self._occasion.add_to_vote is not None:
            votes = tuple(map(self._occasion.add_to_vote, group.members, votes))
        if own.kind == Kind.BACKWARD and not self._occasion.summing.is_exact:
            ready = {index: votes[index].fired - forms.irregular for index, forms in self.forms.items()}
            group.queue.launch_rest(self.readings, {} if self._occasion.failure else ready)
        return own._replace(
            failed=bool(self._occasion.failure), hasty=self._hasty, has_remarks=group.has_remarks(), votes=votes
        )

    def _vote_on(self, index: int) -> Vote:
        occasion, member, now = self._occasion, self._group.members[index], self.readings[index]
        replica, ledger, own = member.replica, member.replica.ledger, occasion.header
        fired, chosen = self._fired.get(replica, NOTHING), replica.holding(occasion.ids) & replica.owned
        trusted = now.present & ledger.fresh if occasion.needs_fresh else now.present
        unsure = ledger.doubtful(now) | (chosen - trusted)
        buffers_changed = buffers_busy = False
        if replica.options.syncs_buffers and not self._hasty and not own.ending:
            self._buffer_owners += replica.scan.buffer_owners()
            buffers_changed, buffers_busy = member.buffers.has_news(), member.buffers.are_busy(occasion.retains_graph)
        if own.kind in (Kind.STEP, Kind.IN_STEP):
            replica.write_watch.observe(now.parameters)
        checksum = member.samples.due()
        needs_masks = own.shard.value and chosen and replica.changed  # so the ranks must first agree on the model
        vote = Vote(
            reached=bool(fired or chosen & unsure & now.present or needs_masks),
            changed=replica.changed,
            needed=self._group.is_needed(replica),
            may_drift=replica.trains_locally or member.samples.silenced,
            buffers_changed=buffers_changed,
            buffers_busy=buffers_busy,
            uses_wrapper=replica.policy.has_had_forward,
            wrote_in_backward=replica.write_watch.wrote_in_last_backward,
            sample_late=checksum is None,
            checksum=checksum or Claim(),
            trail=Claim() if own.idle else Claim.of(ledger.trail),
        )
        if replica.changed:
            return vote
        present = now.present & replica.owned
        if not self._hasty:
            self.forms[index] = member.reductions.forms(now.chosen(present), present)
        asked, held = (NOTHING, chosen) if own.point else (chosen, NOTHING)
        return vote._replace(
            absent=replica.absent(),
            present=present,
            irregular=NOTHING if self._hasty else self.forms[index].irregular,
            fired=fired & now.present,
            rewritten=self._group.queue.rewritten(index, now),
            pending=ledger.pending,
            unsure=unsure,
            clipped=ledger.clipped - asked,
            asked=asked,
            measured=replica.holding(occasion.measured_ids) & asked,
            held=held,
            written=replica.write_watch.written & replica.owned,
            unheld=NOTHING if own.idle or not own.point else ModelMask.full(len(replica.names)) - held,
        )

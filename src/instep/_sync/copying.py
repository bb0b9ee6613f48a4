"""The collective operations on whole models: following, copying and comparing them."""

from __future__ import annotations

from typing import Literal

from instep._base.errors import DriftError
from instep._model.replica import Replica
from instep._protocol import decide
from instep._protocol.header import Header, Kind, Vote, point
from instep._sync import agreement, drift, optimizer_state
from instep._sync.group import Group
from instep._sync.member import Member

Copies = Literal["everything", "parameters", "nothing"]


def follow(group: Group, replica: Replica, copies: Copies) -> None:
    with group.operation():
        votes = tuple(Vote(needed=group.is_needed(member.replica)) for member in group.members)
        tally, _ = group.meet(lambda: Header(point(Kind.REPLICATE), votes=votes), "instep.replicate")
        group.advance(decide.without_unneeded(group.agreed, tally))
        member = Member(replica, group.agreed.models_ever, group.transport)
        agreed = group.agree_on(member, with_buffers=copies == "everything")
        if copies != "nothing":
            agreement.copy_parameters(group.transport, replica, agreed.usable, agreed.sources, 0)
        if copies == "everything":
            member.buffers.copy(0, changed=True, transient=True)
        replica.note_copied()


def _meet_on(group: Group, member: Member, kind: Kind, name: str) -> None:
    group.refresh(thoroughly=True)
    group.meet_at(kind, f"instep.{name} of model {member.number} ({member.replica.title})", str(member.number))


def _copy(group: Group, member: Member, source: int, with_buffers: bool) -> None:
    agreed = group.agree_on(member, source)
    agreement.copy_parameters(group.transport, member.replica, agreed.usable, agreed.sources, source)
    if with_buffers:
        member.buffers.copy(source, changed=True)
    member.replica.note_copied()
    member.samples.clear()
    member.samples.silence(False)


def sync(group: Group, replica: Replica) -> None:
    member = group.member_of(replica)
    with group.operation():
        _meet_on(group, member, Kind.SYNC, "sync")
        _copy(group, member, 0, with_buffers=True)


def end_join(group: Group, replica: Replica, is_last_joiner: bool) -> int:
    """Give all ranks the weights and optimizer state of one that trained to the end, and return that rank."""
    member = group.member_of(replica)
    with group.operation():
        group.meet_at(Kind.PASS, "the end of join")
        source = max(rank for rank, is_last in enumerate(group.transport.control.gather(is_last_joiner)) if is_last)
        group.refresh(thoroughly=True)
        _copy(group, member, source, replica.options.syncs_buffers)
        optimizer_state.copy(group, [member], source)
    return source


def verify(group: Group, replica: Replica) -> None:
    control, member = group.transport.control, group.member_of(replica)
    with group.operation():
        _meet_on(group, member, Kind.VERIFY, "verify")
        agreed = group.agree_on(member)
        agreement.copy_parameters(group.transport, replica, list(agreed.sources), agreed.sources, 0)
        if group.agreed.models[group.members.index(member)].owes_buffers:
            member.buffers.copy(0, changed=True)
        parameters, buffers = replica.named_parameters(), replica.scan.buffers()
        tensors = {name: parameters[name] for name in agreed.usable}
        if replica.options.syncs_buffers:
            tensors |= {name: buffers[name] for name in sorted(set(buffers).intersection(*control.gather([*buffers])))}
        if differing := agreement.compare(control, tensors):
            raise DriftError(drift.explain(group, member, differing))

"""The collective operations on whole models: following, copying and comparing them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

from torch.amp import GradScaler
from torch.optim import Optimizer

from instep._base.classes import all_instances
from instep._base.errors import DriftError, RefusalError
from instep._model.replica import Replica
from instep._protocol import decide
from instep._protocol.header import Header, Kind, Vote, point
from instep._sync.drift import diagnosis
from instep._sync.group import Group
from instep._sync.member import Member
from instep._sync.transfer import copier, new_models, optimizer_state
from instep._transport.connect import Transport

Copies = Literal["everything", "parameters", "nothing"]


def follow(group: Group, replica: Replica, copies: Copies) -> None:
    with group.operation():
        votes = tuple(Vote(needed=group.is_needed(member.replica)) for member in group.members)
        decision, _, transport = group.meet(lambda: Header(point(Kind.REPLICATE), votes=votes), "instep.replicate")
        group.advance(decide.without_unneeded(group.agreed, decision.tally))
        member = Member(replica, group.agreed.models_ever, transport)
        agreed = group.agree_on(member, with_buffers=copies == "everything")
        if copies != "nothing":
            new_models.copy_parameters(transport, replica, agreed.usable, agreed.sources, 0)
        if copies == "everything":
            member.buffers.copy(0, transient=True)
        replica.note_copied()


def _title(member: Member) -> str:
    return f"model {member.number} ({member.replica.title})"


def _copy(group: Group, transport: Transport, member: Member, source: int, with_buffers: bool) -> None:
    agreed = group.agree_on(member, source)
    new_models.copy_parameters(transport, member.replica, agreed.usable, agreed.sources, source)
    if with_buffers:
        member.buffers.copy(source)
    member.replica.note_copied()
    member.samples.start_afresh()


def _copy_state(group: Group, transport: Transport, thing: Any, source: int) -> None:
    state = copier.equalise(copier.to_all(transport, source, group.devices()), thing.state_dict())
    if group.control.rank != source:
        thing.load_state_dict(state)


def sync(group: Group, things: Sequence[Any]) -> None:
    """Each is a replica, an optimizer, or something else that has a `state_dict`."""
    with group.operation():
        group.refresh(thoroughly=True)
        titles = ", ".join(_title(group.member_of(t)) if isinstance(t, Replica) else type(t).__name__ for t in things)
        held = [optimizer_state.identity(group, thing) for thing in things if isinstance(thing, Optimizer)]
        transport = group.meet_at(Kind.SYNC, f"instep.sync of {titles}", f"{titles} {held}").transport
        for thing in things:
            if isinstance(thing, Replica):
                _copy(group, transport, group.member_of(thing), 0, with_buffers=True)
            elif isinstance(thing, Optimizer):
                optimizer_state.copy_one(group, transport, thing, {id for r in group.replicas for id in r.scan.ids}, 0)
            else:
                _copy_state(group, transport, thing, 0)


def end_join(group: Group, replica: Replica, is_last_joiner: bool, scalers: list[GradScaler]) -> int:
    """Give all ranks the weights, optimizer state and loss scales of one that trained to the end, and return it."""
    member, control = group.member_of(replica), group.control
    with group.operation():
        transport = group.meet_at(Kind.PASS, "the end of join").transport
        source = max(rank for rank, is_last in enumerate(control.gather(is_last_joiner)) if is_last)
        group.refresh(thoroughly=True)
        _copy(group, transport, member, source, replica.options.syncs_buffers)
        optimizer_state.copy(group, transport, [member], source)
        if len(scalers) < (count := control.announce(len(scalers), source)):
            scalers += [one for one in all_instances(GradScaler) if one.is_enabled() and one not in scalers]
        if count and set(control.gather(len(scalers))) != {count}:
            group.warn_afterwards("the ranks' loss scalers could not be paired after join. Call instep.sync(scaler).")
        else:
            for scaler in scalers[:count]:
                _copy_state(group, transport, scaler, source)
    return source


def combine_buffers(group: Group) -> None:
    """Bring in what buffers with a rule have gained since the last step."""
    ruled = [m for m, model in zip(group.members, group.agreed.models, strict=True) if model.options.buffers]
    if ruled and not group.closed:
        with group.operation():
            group.meet_at(Kind.SYNC, "instep.save", "buffers with a rule")
            for member in ruled:
                member.buffers.combine_now()


def copy_buffers_as_stock(group: Group, replica: Replica) -> None:
    """Give all ranks rank 0's buffers before a forward pass of the drop-in, if all make one."""
    member = group.member_of(replica)
    with group.operation():
        doing = f"a forward pass of {_title(member)}"
        if meeting := group.meet_if_all_come(doing, flag=member.buffers.has_news()):
            member.buffers.exchange(range(group.control.size), changed=meeting.decision.tally.flag)
        else:
            member.buffers.take_offer()


def heal_rounding(group: Group) -> None:
    """Make equal the weights of each model that differ by rounding, and by nothing else."""
    if not group.closed:
        with group.operation():
            transport = group.meet_at(Kind.VERIFY, "instep.save", "rounding").transport
            for member in group.members:
                own = [] if member.replica.changed else list(member.replica.named_parameters())
                names = sorted(set(own).intersection(*group.control.gather(own)))
                diagnosis.heal_rounding(group, transport, member, names)


def verify(group: Group, replica: Replica) -> None:
    control, member = group.control, group.member_of(replica)
    with group.operation():
        group.refresh(thoroughly=True)
        transport = group.meet_at(Kind.VERIFY, f"instep.verify of {_title(member)}", str(member.number)).transport
        agreed = group.agree_on(member)
        new_models.copy_parameters(transport, replica, list(agreed.sources), agreed.sources, 0)
        owes = group.agreed.models[group.members.index(member)].owes_buffers or member.buffers.has_offer
        if any(control.gather(owes)) and (fault := member.buffers.exchange(range(control.size), changed=True)):
            raise RefusalError(fault)
        parameters, buffers = replica.named_parameters(), replica.scan.buffers()
        tensors = {name: parameters[name] for name in agreed.usable}
        if replica.options.syncs_buffers:
            tensors |= {name: buffers[name] for name in sorted(set(buffers).intersection(*control.gather([*buffers])))}
        if differing := new_models.compare(control, tensors):
            raise DriftError(diagnosis.explain(group, member, differing))

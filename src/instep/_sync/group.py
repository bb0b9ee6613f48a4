"""Serves all models on one process group, so that their collectives have one order."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from operator import methodcaller
from typing import Any, NamedTuple, Protocol

import torch
from torch.optim import Optimizer

from instep._base.errors import InstepError, describe, first_line, warn
from instep._base.source import user_line
from instep._base.timings import Activity, Clock
from instep._model.replica import Replica
from instep._protocol import decide, explain, header
from instep._protocol.agreed import Agreed
from instep._protocol.decide import Decision
from instep._protocol.header import Claim, Ending, Header, Kind
from instep._sync.buckets.queue import Queue
from instep._sync.drift.strays import Strays
from instep._sync.member import Member
from instep._sync.parts import Parts
from instep._sync.rounds.remarks import Topic
from instep._sync.transfer import new_models
from instep._torch.graphs import refuse_capture
from instep._torch.optim import parameters_of
from instep._transport.connect import Transport

_ALLOWED_IN_PARTS = (Kind.NONE, Kind.BACKWARD, Kind.END_OF_PARTS, Kind.BATCH, Kind.PASS)


class Shadows(Protocol):
    """An adapter, such as join, whose ranks may be idle and must be woken for each operation."""

    @property
    def count_in_the_mean(self) -> bool: ...

    @property
    def follow_steps(self) -> bool: ...

    def wake(self) -> None:
        """Wake the idle ranks for the coming operation, unless that has been done."""

    def begin_operation(self) -> None: ...


class Meeting(NamedTuple):
    """Shows that all ranks have come to one point. Only this hands out the means to move tensors between them."""

    decision: Decision
    rows: bytes  # of all ranks, if the header had room for them
    transport: Transport


class Group:
    def __init__(
        self,
        transport: Transport,
        launch_owed: Callable[[], None],
        optimizers: Callable[[], list[Optimizer]],
        topics: Sequence[Topic],
        strays: Strays,
        parts: Parts[Any],
        clock: Clock,
    ) -> None:
        """`launch_owed` launches, in all groups, the buckets for which another rank's device waits."""
        self.optimizers, self.parts, self.clock = optimizers, parts, clock
        self.members: list[Member] = []  # one for each agreed model
        self.replicas: list[Replica] = []  # those of the members that this rank has not released
        self.shadows: Shadows | None = None
        self.is_idle = False  # at the last exchange
        self.disputes = 0  # exchanges that ended in an error on all ranks
        # A backward that reaches this leaf takes part in a round, as if it had reached a parameter.
        self.stand_in = torch.zeros((), device="cpu", requires_grad=True)
        self.strays, self._topics = strays, topics
        self._launch_owed = launch_owed
        self._warnings: list[str] = []
        self.start_afresh(transport)

    def start_afresh(self, transport: Transport) -> None:
        """Work with these ranks, which have agreed on nothing yet."""
        self.control, self.link, self._transport = transport.control, transport.link, transport
        self.overlaps, self.transport_name = transport.overlaps, transport.name  # each asks of a type of device
        self.agreed, self.closed = Agreed(), False
        self.last_decision: Decision | None = None
        self.queue = Queue(transport.link, transport.control.size, self.clock, self._wake_shadows)
        self._set_members([])
        if transport.link is not None:
            transport.link.on_spoiled_weights(self._refuse_checkpoints)

    def _set_members(self, members: list[Member]) -> None:
        self.members, self.replicas = members, [member.replica for member in members if not member.replica.released]

    def devices(self) -> list[torch.device]:
        """List the models' devices, in an order that is the same on all ranks."""
        return [device for member in self.members for _, device in sorted(member.reductions.devices.items())]

    def device_of(self, kind: str) -> torch.device:
        """Give this rank's device of that type."""
        return next((device for device in self.devices() if device.type == kind), torch.device(kind))

    def follows(self, leaf: torch.Tensor | None) -> bool:
        """Say whether a backward that reaches this leaf of its graph concerns the group."""
        for replica in self.replicas:
            if id(leaf) in replica.scan.ids:
                return True
        return leaf is self.stand_in

    def member_of(self, replica: Replica) -> Member:
        return next(member for member in self.members if member.replica is replica)

    def refresh(self, thoroughly: bool = False) -> None:
        """Catch up with whatever the user has done to the models. This is local."""
        has_changed = False
        for replica in self.replicas:
            has_changed |= replica.scan.refresh(thoroughly)
        if has_changed:
            self._follow_scans(self.members)

    @staticmethod
    def _follow_scans(members: Sequence[Member]) -> None:
        first_holders: dict[int, str] = {}
        for member in members:
            member.replica.follow_scan(first_holders, member.number)

    def release(self, replicas: Sequence[Replica]) -> None:
        """Stop following these replicas on this rank. They keep their places in the header until no rank needs them."""
        for replica in replicas:
            self.member_of(replica).release()
        self._set_members(self.members)
        self._follow_scans(self.members)

    def is_needed(self, replica: Replica) -> bool:
        """Say whether this rank still trains the replica.

        A dropped model lasts while a parameter of it lives that no whole model holds.
        """
        if replica.released or replica.scan.root() is not None:
            return not replica.released
        whole = (other.scan.ids for other in self.replicas if other.scan.root() is not None)
        return bool(replica.scan.ids.difference(*whole))

    def advance(self, agreed: Agreed) -> None:
        """Take the next agreed state, which a pure function has made of the present one."""
        if len(agreed.models) < len(self.members):
            numbers = {model.number for model in agreed.models}
            self.release([member.replica for member in self.members if member.number not in numbers])
            self._set_members([member for member in self.members if member.number in numbers])
            self.queue.free_memory()
        self.clock.count_steps(agreed.steps - self.agreed.steps)
        self.agreed = agreed
        self.queue.follow(agreed, self.members)

    def agree_on(self, member: Member, source: int = 0, with_buffers: bool = False) -> new_models.Agreement:
        """Bring the ranks to one view of a model that is new or has changed."""
        members = self.members if member in self.members else [*self.members, member]
        self._follow_scans(members)
        result = new_models.agree(self._transport, member, source, with_buffers)
        self._set_members(members)
        if member.accept(result.model.specs):
            self.queue.free_memory()
        for device in self.devices():
            self.clock.use_device(device)
        self.advance(decide.with_model(self.agreed, result.model))
        return result

    def _wake_shadows(self) -> None:
        if self.shadows is not None:
            self.shadows.wake()

    def attach(self, shadows: Shadows) -> None:
        self.shadows = shadows

    @contextlib.contextmanager
    def operation(self) -> Iterator[None]:
        """Surrounds everything collective."""
        if self.shadows is not None:
            self.shadows.begin_operation()
        try:
            with torch.inference_mode(False), torch.no_grad():
                yield
        except InstepError:
            raise  # all ranks raise these together
        except BaseException as error:
            self.abandon(error)
            raise
        while self._warnings:
            warn(self._warnings.pop(0))

    def warn_afterwards(self, text: str) -> None:
        """Warn when the operation has ended, since a filter may turn a warning into an error."""
        self._warnings.append(text)

    def meet(
        self, vote: Callable[[], Header], doing: str, failure: str = "", row: bytes = b"", batch: str = ""
    ) -> Meeting:
        """Exchange headers until the ranks are at one point, or this one gives way. Disputes raise on all ranks."""
        while True:
            own = vote()
            if own.kind not in _ALLOWED_IN_PARTS:
                self.parts.admit(self, doing)
            tally, rows = self._exchange(own, row, self.parts.batch if own.kind == Kind.BACKWARD else batch)
            decision = decide.decide(tally, self.agreed.models)
            dispute, at_odds = decision.dispute, decision.is_at_odds
            # Ranks that have no part are about to answer a collective in the backward pass that launched the buckets.
            is_question = tally.ending and decision.kind == Kind.ROWS
            if dispute or (at_odds and not is_question) or decision.kind not in (Kind.BACKWARD, Kind.ROWS):
                self.queue.discard()
            if dispute:
                self.disputes += 1
                report = self._report(own, doing, failure, batch or self.parts.batch)
                raise explain.error_for(dispute, self.control.gather_by_name(report), self.agreed.steps)
            if tally.has_strays and not (at_odds or tally.idle):
                self._compare_strays()
            if not at_odds or decide.gives_way(own, tally):
                self.last_decision = decision
                return Meeting(decision, rows, self._transport)
            if self.shadows is not None:
                self.shadows.begin_operation()

    def _compare_strays(self) -> None:
        try:
            self.strays.compare(self.control, self.warn_afterwards)
        except InstepError:
            self.queue.discard()
            self.disputes += 1
            raise

    @staticmethod
    def _report(own: Header, doing: str, failure: str, batch: str) -> explain.Report:
        error = sys.exc_info()[1] if failure else None
        original = None if error is None else describe(error)
        return explain.Report(
            kind=own.kind, doing=doing, line=user_line(), failure=failure, original=original, idle=own.idle, batch=batch
        )

    def meet_at(self, kind: Kind, doing: str, subject: str = "", flag: bool = False, count: int = 0) -> Meeting:
        """Meet for something other than gradients. The ranks must agree on the subject, and on any count."""
        own = Header(header.point(kind, subject), flag=flag, batch=Claim.of(count) if count else Claim())
        return self.meet(lambda: own, doing)

    def share_failure(self, doing: str, error: Exception) -> None:
        """Tell the other ranks of the error that is being handled. This raises the `PeerError` that they get."""
        with self.operation():
            self.meet(lambda: Header(ending=Ending.HERE, failed=True), doing, first_line(error))

    def meet_if_all_come(self, doing: str, flag: bool = False) -> Meeting | None:
        """Ranks that have come for something else exchange again, and this one goes on without them."""
        own = Header(optional=Claim.of(header.digest(doing)), flag=flag)
        meeting = self.meet(lambda: own, doing)
        return None if meeting.decision.is_at_odds else meeting

    def _exchange(self, own: Header, row: bytes, batch: str) -> tuple[Header, bytes]:
        control, room = self.control, max(self.agreed.rides)
        claim = Claim.of(header.digest(batch)) if batch else own.batch
        own = own._replace(launched=self.queue.launched, batch=claim, has_strays=self.strays.have_news_for(control))
        bits, width = header.encode(own, self.agreed)
        size = len(row) if len(row) <= room else 0
        bits |= int.from_bytes(row[:size], "little") << width + 8 * size * control.rank
        with self.clock.doing(Activity.WAITING, "instep.wait_for_peers"):
            bits = control.combine(bits, width + 8 * room * control.size, self._launch_owed)
        tally = header.decode(bits, self.agreed)
        self.agreed, self.is_idle = decide.after_exchange(self.agreed, tally), own.idle
        # Before any other collective, since an accelerator's pair in the order of their launch.
        self.queue.catch_up(tally.launched)
        return tally, (bits >> width).to_bytes(room * control.size, "little")[: size * control.size]

    def has_remarks(self) -> bool:
        return any(map(methodcaller("has_news", self.control.size), self._topics))

    def exchange_remarks(self) -> None:
        control = self.control
        reports = control.gather_by_name([topic.report(control.size) for topic in self._topics])
        for index, topic in enumerate(self._topics):
            topic.hear({rank: report[index] for rank, report in reports.items()})

    def refuse_capture(self, doing: str) -> None:
        if self.link is not None:
            for replica in self.replicas:
                refuse_capture(doing, replica.scan.devices.values())

    @property
    def meets_at_steps(self) -> bool:
        """Say whether the ranks meet before a step.

        They do, unless some are idle and cannot be woken for one. All ranks know that.
        """
        return not self.agreed.some_idle or self.shadows is None or self.shadows.follow_steps

    def note_step(self) -> None:
        """Mark the start or the end of a step. An abort from now on counts against the weights."""
        if self.link is not None:
            self.link.note_step()

    def _refuse_checkpoints(self, cause: InstepError) -> None:
        for member in self.members:
            ids = member.replica.scan.ids
            holders = [each for each in self.optimizers() if not ids.isdisjoint(map(id, parameters_of(each)))]
            member.refuse_checkpoints(cause, holders)

    def abandon(self, cause: BaseException) -> None:
        """Tell the other ranks that this one will not finish what it has begun."""
        if self.link is not None:
            self.link.waiter.abandon(cause)

    def close(self, in_forked_child: bool = False) -> None:
        link, self.closed = None if self.closed else self.link, True
        if link is not None:
            if in_forked_child:
                link.disown()
            else:
                link.close()

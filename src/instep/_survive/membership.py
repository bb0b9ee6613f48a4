"""Keeps this process in a group with the roster's members: it notices a loss, and makes a new group."""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch.distributed as dist

from instep._engine.broadcast.whole_models import add_model
from instep._engine.collectives import transfer
from instep._engine.group import ReplicaGroup
from instep._engine.model.replica import Replica
from instep._engine.runtime import group_of, runtime
from instep._protocol.sync_points import SyncReason
from instep._survive.lease import Lease, leave, log
from instep._survive.limits import refuse
from instep._survive.roster import Roster, place_of
from instep._survive.top import Top
from instep._transport.default_group import GroupSpec, RendezvousInfo
from instep._transport.peers.monitor import GroupFailure
from instep._utils.background import finishes_within, in_background
from instep._utils.errors import InstepError, PeerError, StallError, format_ranks
from instep._utils.user_code import main_thread_frame, user_line

_TORCH_DISTRIBUTED = os.path.dirname(dist.__file__) + os.sep
_NEWS_WITHIN_S = 1.0  # a supervisor reports a death in this time
_STUCK_AFTER_S = 3.0
_LOST_AT_THE_START = "was lost before instep.load had ended"


def lost_in(error: PeerError) -> str:
    return format_ranks(error.ranks) if error.ranks else "a connection"


class Membership:
    """Until `attach`, a loss among the founders restarts them all."""

    group: ReplicaGroup

    def __init__(self, lease: Lease, roster: Roster) -> None:
        self.lease, self.generation = lease, roster.generation
        self._is_attached = False
        self.is_founder = lease.name in roster.founders
        self._names = roster.founders if self.is_founder else [lease.name]
        self._timeout = dist.default_pg_timeout.total_seconds()
        self._store = lease.settings.connect()
        store = dist.PrefixStore(f"start-{roster.starts}", self._store) if self.is_founder else dist.HashStore()
        seat = RendezvousInfo(store, self._names.index(lease.name), len(self._names))
        # A rank that the script may take for its own: that of its place, but never the one that does the job's chores.
        rank = max(1, min(sum(place < place_of(lease.name) for place in roster.places), roster.size - 1))
        self.top = Top(seat, roster.size, None if self.is_founder else rank, is_first_start=roster.starts == 1)
        self._is_forming = False
        self._stuck_since: float | None = None
        self._received: Any = None  # the offer that this process got as a guest
        lease.on_look = self._look_for_losses

    def attach(self) -> None:
        self.group, self._is_attached = group_of(None), True
        backend = dist.get_backend_config() if dist.get_backend() == dist.Backend.UNDEFINED else dist.get_backend()
        self.lease.change(lambda roster: setattr(roster, "backend", roster.backend or backend))

    def _missing(self, roster: Roster) -> list[int]:
        return [rank for rank, name in enumerate(self._names) if name not in roster.states]

    def _look_for_losses(self, roster: Roster) -> None:
        """End every wait for a rank that is off the roster. This runs on the lease's thread."""
        link = self._link  # before the names, which change before it does
        if self._is_forming or not (missing := self._missing(roster)):
            self._stuck_since = None
            return
        if not self._is_attached:
            self.give_up(f"{format_ranks(missing)} {_LOST_AT_THE_START}")
        if link is not None:
            link.waiter.monitor.announce(GroupFailure(f"{format_ranks(missing)} has left the job.", ranks=missing))
        frame = main_thread_frame()
        if frame is None or not frame.f_code.co_filename.startswith(_TORCH_DISTRIBUTED):
            self._stuck_since = None
        elif self._stuck_since is None:
            self._stuck_since = time.monotonic()
        elif time.monotonic() - self._stuck_since > _STUCK_AFTER_S:
            self.give_up(f"{format_ranks(missing)} was lost in the script's own collective call at {user_line()}")

    @property
    def _link(self) -> Any:
        return self.group.link if self._is_attached else None

    @property
    def has_loss(self) -> bool:
        """Tell the loss of a rank from a peer's failed backward, after which the ranks are still together."""
        return self._link is not None and self._link.waiter.monitor.failure is not None

    def give_up_if_caused_by_a_rank(self, error: Exception) -> None:
        """Look at an error that ends the script. After any other, the survivors go on without this rank."""
        why = ""
        if isinstance(error, PeerError) and not self._is_attached:
            why = f"{lost_in(error)} {_LOST_AT_THE_START}"
        elif isinstance(error, PeerError) and self.has_loss:
            self.refuse_to_outlast(error)
            why = f"{lost_in(error)} was lost in a collective call that cannot be made again"
        elif isinstance(error, StallError):
            why = "a rank is stuck"
        elif traceback.extract_tb(error.__traceback__)[-1].filename.startswith(_TORCH_DISTRIBUTED):
            time.sleep(_NEWS_WITHIN_S)
            if missing := self._missing(self.lease.change()):
                why = f"{format_ranks(missing)} was lost in the script's own collective call"
        if why:
            traceback.print_exception(error)
            self.give_up(why)

    def give_up(self, why: str) -> NoReturn:
        """End all members, so that their replacements read the checkpoint."""
        # The log comes first, since this process may be ended as soon as it is off the roster.
        if self.lease.name in self.lease.change().having("member"):
            log.warning("instep: all ranks restart from the checkpoint, since %s.", why)
            self.lease.change(lambda roster: roster.move(roster.having("member"), None))
        leave()

    def refuse_to_outlast(self, error: PeerError) -> None:
        """Ranks that have come to the end of the script are not lost. This one would train on for too long."""
        if error.ranks and {self._names[rank] for rank in error.ranks} <= set(self.lease.change().leavers):
            refuse(
                f"{format_ranks(error.ranks)} came to its end while this rank was at {user_line()}",
                "Let all ranks stop together. A newcomer starts from the top, so take each loop's bounds from the "
                "state, as in `while batches.epoch < 10`.",
            )

    def change_if_current(self, edit: Callable[[Roster], object]) -> None:
        """Edit the roster, unless another rank has changed it since this group was made."""
        self.lease.change(lambda roster: edit(roster) if roster.generation == self.generation else None)

    def note_loss(self, error: InstepError) -> None:
        """Only the first to notice is believed, since a rank that leaves its group then looks dead itself."""
        lost = [self._names[rank] for rank in getattr(error, "ranks", ())]

        def drop(roster: Roster) -> None:
            roster.move(lost, None)
            roster.generation += 1

        self.change_if_current(drop)

    @property
    def first(self) -> str:
        """Name rank 0's process."""
        return self._names[0]

    def regroup(self, report: Any, offer: Any = None) -> list[Any]:
        """Make a group of the members, with this rank's models in it, and give all ranks' reports.

        Any guests first get rank 0's `offer`, and so become members.
        """
        start, before, replicas = time.monotonic(), self._names, self._replicas()
        while True:
            with self._trying(roster := self.lease.change()):
                self._form(roster)
                if roster.having("guest"):
                    self._serve_guests(roster, offer)
                    continue
                self._add_models(replicas)
                reports = self.group.control.gather(report)
                break
        self.change_if_current(lambda roster: vars(roster).update(has_gap=False, is_refused=False))
        if self._names[0] == self.lease.name:
            self._log_change(before, time.monotonic() - start)
        return reports

    def _log_change(self, before: list[str], seconds: float) -> None:
        lost = [rank for rank, name in enumerate(before) if name not in self._names]
        news = [f"lost {format_ranks(lost)} of {len(before)}"] if lost else []
        news += [f"took in {new} more"] if (new := len(set(self._names) - set(before))) else []
        if news:
            log.warning("instep: %s, and went on with %d after %.2f s.", " and ".join(news), len(self._names), seconds)

    def wait_for_state(self) -> Any:
        """As a newcomer, get a member's offer, and be alone again. If nobody survives, this process ends."""
        replicas, name = self._replicas(), self.lease.name
        self.lease.change(lambda roster: roster.move([name], "waiting"))
        while (roster := self.lease.change()).states[name] != "member":
            self._received = None
            if roster.states[name] == "waiting":
                time.sleep(0.05)
                continue
            with self._trying(roster):
                self._form(roster)
                self._serve_guests(roster, None)
        self._names, self._is_forming = [name], False
        self._replace(GroupSpec(dist.HashStore(), 0, 1, roster.backend, self._timeout), check=lambda: None)
        self._add_models(replicas)
        offer, self._received = self._received, None
        return offer

    def _replicas(self) -> list[Replica]:
        gc.collect()  # so that all ranks have let go of the same models
        return list(filter(self.group.is_needed, self.group.replicas))

    @contextlib.contextmanager
    def _trying(self, roster: Roster) -> Iterator[None]:
        """Surround one try at a group. A further loss only ends that try."""
        try:
            yield
        except InstepError as error:
            if not isinstance(error, PeerError):  # Gloo may have failed to dial a rank that has just died
                time.sleep(_NEWS_WITHIN_S)
                if self.lease.change().generation == roster.generation:
                    raise
            self.note_loss(error)

    def _form(self, roster: Roster) -> None:
        def check() -> None:
            if self.lease.latest.generation > roster.generation:
                raise PeerError("the ranks changed while they made a group.")

        if self.group.link is not None:  # the script may have set it
            self._timeout = self.group.link.waiter.timeout
        self._is_forming = True
        self._names, self.generation = roster.having("member") + roster.having("guest"), roster.generation
        # A new connection asks the name server, which may take seconds. But Gloo may still wait in the old one.
        if not finishes_within(in_background(functools.partial(self._store.check, ["roster"])), _NEWS_WITHIN_S / 4):
            self._store = self.lease.settings.connect()
        store, rank = dist.PrefixStore(str(roster.generation), self._store), self._names.index(self.lease.name)
        self._replace(GroupSpec(store, rank, len(self._names), roster.backend, self._timeout), check)
        self._is_forming = False

    def _replace(self, place: GroupSpec, check: Callable[[], None]) -> None:
        with self.top.lifted():
            runtime.replace_ranks(self.group, place, check)
        if self.group.link is not None:
            self.group.link.make_host_wait()
        os.environ["GROUP_WORLD_SIZE"] = str(len({name.split("/")[0] for name in self._names}))
        self.top.move_to(place.rank, place.world_size)

    def _add_models(self, replicas: list[Replica]) -> None:
        """No weight is copied or compared. One rank may have made a step that another is about to make."""
        for replica in replicas:
            add_model(self.group, replica, "nothing")
        self.start_sums_afresh()

    def start_sums_afresh(self) -> None:
        """Tell buffers with the rule "sum" that their present values are no rank's own change."""
        for member in self.group.models:
            member.buffers.after_load(set(map(id, member.replica.scan.buffers(with_non_persistent=True).values())))

    def _serve_guests(self, roster: Roster, offer: Any) -> None:
        """Send rank 0's offer to each guest. No member is written to, so a loss on the way spoils nothing."""
        group, guests = self.group, roster.having("guest")
        with group.collective_scope():
            transport = group.barrier(SyncReason.JOB, "the copy to a newcomer").transport
            if has_offer := group.control.broadcast(offer is not None, 0):  # the rank that had it may have died
                for rank in map(self._names.index, guests):
                    if group.control.rank in (0, rank):
                        delivered = transfer.TreeTransfer(transfer.between(transport, 0, rank), offer).deliver()
                        # It is kept at once, since the others may make this guest a member though it misses the end.
                        self._received = delivered if group.control.rank == rank else None
            group.barrier(SyncReason.JOB, "the end of the copy to a newcomer")
        self.change_if_current(lambda roster: roster.move(guests, "member" if has_offer else "waiting"))

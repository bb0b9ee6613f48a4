"""Keeps this process in a process group with the roster's members: it notices a lost rank, and regroups."""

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
from instep._survive.lease import Lease, exit_as_dropped, log
from instep._survive.refusals import refuse
from instep._survive.roster import Roster, host_of, slot_of
from instep._survive.setup_phase import SetupPhase
from instep._transport.default_group import GroupSpec, RendezvousInfo
from instep._transport.peers.monitor import GroupFailure, PeerMonitor
from instep._utils.background import finishes_within, in_background
from instep._utils.errors import InstepError, PeerError, StallError, format_ranks
from instep._utils.user_code import main_thread_frame, user_line

_TORCH_DISTRIBUTED = os.path.dirname(dist.__file__) + os.sep
_DEATH_REPORTED_WITHIN_S = 1.0  # on the roster, by the rank's supervisor
_STORE_REPLIES_WITHIN_S = 0.25
_STUCK_AFTER_S = 3.0
_LOST_BEFORE_LOAD = "was lost before instep.load had ended"


def describe_lost(error: PeerError) -> str:
    return format_ranks(error.ranks) if error.ranks else "a connection"


class Membership:
    """Knows which process has which rank in the default process group, and replaces that group.

    Until `instep.load` has called `attach`, the loss of an initial rank restarts all of them.
    """

    group: ReplicaGroup

    def __init__(self, lease: Lease, roster: Roster) -> None:
        self.lease, self.generation = lease, roster.generation
        self.is_initial_rank = lease.name in roster.initial_ranks
        self._names = roster.initial_ranks if self.is_initial_rank else [lease.name]  # of the processes, by rank
        self._timeout = dist.default_pg_timeout.total_seconds()
        self._store = lease.settings.connect()
        self._is_attached, self._is_forming_group = False, False
        self._stuck_since: float | None = None
        self._received_state: Any = None

        store: dist.Store
        if self.is_initial_rank:
            store, shown_rank = dist.PrefixStore(f"start-{roster.starts}", self._store), None
        else:
            # The script sees the rank that goes with this slot, but never 0, on which it would repeat one-off work.
            slot_index = sum(slot < slot_of(lease.name) for slot in roster.slots)
            store, shown_rank = dist.HashStore(), max(1, min(slot_index, roster.initial_world_size - 1))
        info = RendezvousInfo(store, self._names.index(lease.name), len(self._names))
        self.setup_phase = SetupPhase(info, roster.initial_world_size, shown_rank, is_first_start=roster.starts == 1)
        lease.on_poll = self._interrupt_waits

    def attach(self) -> None:
        """Take over the default process group, and put its backend on the roster for later groups."""
        self.group, self._is_attached = group_of(None), True
        backend = dist.get_backend_config() if dist.get_backend() == dist.Backend.UNDEFINED else dist.get_backend()
        self.lease.update_roster(lambda roster: setattr(roster, "backend", roster.backend or backend))

    @property
    def is_rank0(self) -> bool:
        return self._names[0] == self.lease.name

    def update_roster_if_current(self, edit: Callable[[Roster], object]) -> None:
        """Edit the roster, unless a new generation has begun since this process group was made."""
        self.lease.update_roster(lambda roster: edit(roster) if roster.generation == self.generation else None)

    # Noticing a lost rank

    @property
    def _peer_monitor(self) -> PeerMonitor | None:
        link = self.group.link if self._is_attached else None
        return None if link is None else link.waiter.monitor

    @property
    def has_lost_a_rank(self) -> bool:
        """Whether a `PeerError` means a lost rank. It may also mean a peer's failed backward, which ends no rank."""
        monitor = self._peer_monitor
        return monitor is not None and monitor.failure is not None

    def _missing_ranks(self, roster: Roster) -> list[int]:
        return [rank for rank, name in enumerate(self._names) if name not in roster.states]

    def _interrupt_waits(self, roster: Roster) -> None:
        """End every wait for a rank that is off the roster. This runs on the lease's thread."""
        monitor = self._peer_monitor  # read before the names, since a regroup changes those first
        if self._is_forming_group or not (missing := self._missing_ranks(roster)):
            self._stuck_since = None
            return
        if not self._is_attached:
            self.restart_all(f"{format_ranks(missing)} {_LOST_BEFORE_LOAD}")
        if monitor is not None:
            monitor.announce(GroupFailure(f"{format_ranks(missing)} has left the job.", ranks=missing))
        # That does not interrupt a call that the script itself has made to torch.distributed.
        frame = main_thread_frame()
        if frame is None or not frame.f_code.co_filename.startswith(_TORCH_DISTRIBUTED):
            self._stuck_since = None
        elif self._stuck_since is None:
            self._stuck_since = time.monotonic()
        elif time.monotonic() - self._stuck_since > _STUCK_AFTER_S:
            self.restart_all(f"{format_ranks(missing)} was lost in the script's own collective call at {user_line()}")

    def report_loss(self, error: InstepError) -> None:
        """Remove the ranks that the error names from the roster, and start a new generation.

        Only a generation's first report counts, since a rank that leaves its group to regroup looks dead itself.
        """
        lost = [self._names[rank] for rank in getattr(error, "ranks", ())]

        def remove_lost(roster: Roster) -> None:
            roster.remove(lost)
            roster.generation += 1

        self.update_roster_if_current(remove_lost)

    # When the survivors cannot continue

    def restart_all(self, why: str) -> NoReturn:
        """End all members, so that their replacements read the checkpoint."""
        # The log comes first, since this process may be ended as soon as it is off the roster.
        if self.lease.name in self.lease.read_roster().members:
            log.warning("instep: all ranks restart from the checkpoint, since %s.", why)
            self.lease.update_roster(lambda roster: roster.remove(roster.members))
        exit_as_dropped()

    def restart_all_if_peer_caused(self, error: Exception) -> None:
        """Restart all ranks if a lost or stuck rank has caused this error, which has ended the script.

        After any other error this returns, and the survivors continue without this rank.
        """
        why = ""
        if isinstance(error, PeerError) and not self._is_attached:
            why = f"{describe_lost(error)} {_LOST_BEFORE_LOAD}"
        elif isinstance(error, PeerError) and self.has_lost_a_rank:
            self.refuse_if_peers_finished(error)
            why = f"{describe_lost(error)} was lost in a collective call that cannot be made again"
        elif isinstance(error, StallError):
            why = "a rank is stuck"
        elif traceback.extract_tb(error.__traceback__)[-1].filename.startswith(_TORCH_DISTRIBUTED):
            time.sleep(_DEATH_REPORTED_WITHIN_S)
            if missing := self._missing_ranks(self.lease.read_roster()):
                why = f"{format_ranks(missing)} was lost in the script's own collective call"
        if why:
            traceback.print_exception(error)
            self.restart_all(why)

    def refuse_if_peers_finished(self, error: PeerError) -> None:
        """Raise if the ranks that seem lost have reached the end of the script. This rank would train for too long."""
        if error.ranks and {self._names[rank] for rank in error.ranks} <= set(self.lease.read_roster().reached_end):
            refuse(
                f"{format_ranks(error.ranks)} came to its end while this rank was at {user_line()}",
                "Let all ranks stop together. A joining rank runs the script from its first line, so take each loop's "
                "bounds from the state, as in `while batches.epoch < 10`.",
            )

    # Making a new group

    def regroup(self, report: Any, live_state: Any = None) -> list[Any]:
        """Make a group of the members, with this rank's models in it, and return all ranks' reports.

        Joining ranks that have been admitted first get rank 0's `live_state`, and so become members.
        """
        start, old_names, replicas = time.monotonic(), self._names, self._needed_replicas()
        while True:
            roster = self.lease.read_roster()
            with self._suppress_further_loss(roster):
                self._form_group(roster)
                if roster.in_state("receiving"):
                    self._transfer_state(roster, live_state)
                    continue
                self._add_models(replicas)
                reports = self.group.control.gather(report)
                break
        self.update_roster_if_current(Roster.mark_recovered)
        if self.is_rank0:
            self._log_change(old_names, time.monotonic() - start)
        return reports

    def wait_for_state(self) -> Any:
        """On a joining rank, wait for the live state and return it. If no member survives, this process ends.

        Afterwards the rank is in a group of its own again, until its first batch.
        """
        replicas, name = self._needed_replicas(), self.lease.name
        self.lease.update_roster(lambda roster: roster.move([name], "waiting"))
        while (roster := self.lease.read_roster()).states[name] != "member":
            self._received_state = None
            if roster.states[name] == "waiting":
                time.sleep(0.05)
                continue
            with self._suppress_further_loss(roster):
                self._form_group(roster)
                self._transfer_state(roster, None)
        self._names, self._is_forming_group = [name], False
        self._replace_group(GroupSpec(dist.HashStore(), 0, 1, roster.backend, self._timeout), check=lambda: None)
        self._add_models(replicas)
        live_state, self._received_state = self._received_state, None
        return live_state

    def _log_change(self, old_names: list[str], seconds: float) -> None:
        changes = []
        if lost := [rank for rank, name in enumerate(old_names) if name not in self._names]:
            changes.append(f"lost {format_ranks(lost)} of {len(old_names)}")
        if added := len(set(self._names) - set(old_names)):
            changes.append(f"added {added} joining rank{'s' if added > 1 else ''}")
        if changes:
            text = " and ".join(changes)
            log.warning("instep: %s, and went on with %d after %.2f s.", text, len(self._names), seconds)

    def _needed_replicas(self) -> list[Replica]:
        gc.collect()  # so that all ranks have let go of the same models
        return list(filter(self.group.is_needed, self.group.replicas))

    @contextlib.contextmanager
    def _suppress_further_loss(self, roster: Roster) -> Iterator[None]:
        """Surround one attempt to make a group. If another rank is lost, report that, and let the caller try again."""
        try:
            yield
        except InstepError as error:
            if not isinstance(error, PeerError):  # Gloo may have failed to connect to a rank that has just died
                time.sleep(_DEATH_REPORTED_WITHIN_S)
                if self.lease.read_roster().generation == roster.generation:
                    raise
            self.report_loss(error)

    def _form_group(self, roster: Roster) -> None:
        """Make this generation's process group, of the members and then the ranks that receive the state."""

        def check() -> None:
            if self.lease.cached_roster.generation > roster.generation:
                raise PeerError("the ranks changed while they made a group.")

        if self.group.link is not None:  # the script may have set the timeout
            self._timeout = self.group.link.waiter.timeout
        self._is_forming_group = True
        self._names, self.generation = roster.members + roster.in_state("receiving"), roster.generation
        # Reuse the connection unless Gloo still waits in it. A new one asks the name server, which may take seconds.
        ping = in_background(functools.partial(self._store.check, ["roster"]))
        if not finishes_within(ping, _STORE_REPLIES_WITHIN_S):
            self._store = self.lease.settings.connect()
        store, rank = dist.PrefixStore(str(roster.generation), self._store), self._names.index(self.lease.name)
        self._replace_group(GroupSpec(store, rank, len(self._names), roster.backend, self._timeout), check)
        self._is_forming_group = False

    def _replace_group(self, spec: GroupSpec, check: Callable[[], None]) -> None:
        with self.setup_phase.unpatched():
            runtime.replace_ranks(self.group, spec, check)
        if self.group.link is not None:
            self.group.link.make_host_wait()
        os.environ["GROUP_WORLD_SIZE"] = str(len(set(map(host_of, self._names))))
        self.setup_phase.set_rank(spec.rank, spec.world_size)

    def _add_models(self, replicas: list[Replica]) -> None:
        # No weight is copied or compared, since one rank may have made a step that another is about to make.
        for replica in replicas:
            add_model(self.group, replica, "nothing")
        self.rebase_summed_buffers()

    def rebase_summed_buffers(self) -> None:
        """Make the present values of buffers with the rule "sum" the base from which each rank's changes count."""
        for model in self.group.models:
            model.buffers.after_load(set(map(id, model.replica.scan.buffers(with_non_persistent=True).values())))

    def _transfer_state(self, roster: Roster, live_state: Any) -> None:
        """Send rank 0's live state to each receiving rank. No member is written to, so a failure spoils nothing."""
        group, receivers = self.group, roster.in_state("receiving")
        with group.collective_scope():
            transport = group.barrier(SyncReason.JOB, "the copy to a joining rank").transport
            has_state = group.control.broadcast(live_state is not None, 0)  # the rank that had it may have died
            for rank in map(self._names.index, receivers):
                if has_state and group.control.rank in (0, rank):
                    delivered = transfer.TreeTransfer(transfer.between(transport, 0, rank), live_state).deliver()
                    # Keep it at once: the others may make this rank a member even if the barrier below fails here.
                    self._received_state = delivered if group.control.rank == rank else None
            group.barrier(SyncReason.JOB, "the end of the copy to a joining rank")
        self.update_roster_if_current(lambda roster: roster.move(receivers, "member" if has_state else "waiting"))

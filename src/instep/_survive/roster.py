"""The list of the processes that belong to the job. It is one value in the store, so the ranks need no consensus."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Literal, NamedTuple

import torch.distributed as dist

# An initial rank:  starting -> member -> finished
# A joining rank:   setting_up -> waiting -> receiving -> member -> finished
# A process that has failed is taken off the roster.
ProcessState = Literal[
    "starting",  # waits for the other initial ranks
    "setting_up",  # runs the script alone, up to `instep.load`
    "waiting",  # in `instep.load`, until the members are between two batches
    "receiving",  # is in the members' process group, to get the live state
    "member",
    "finished",  # has exited with status 0
]
SETTINGS_VARIABLE = "INSTEP_SURVIVE"


class HostSettings(NamedTuple):
    """What `instep run` tells the supervisors of its host, as JSON in the environment."""

    store_host: str
    store_port: int
    run_id: str
    host: str  # a unique name that sorts by --node-rank
    initial_hosts: int  # how many the job starts with
    lease_s: float
    max_restarts: int | None

    def connect(self) -> dist.Store:
        """Open a new connection to the store. A connection serves only one call at a time."""
        store = dist.TCPStore(self.store_host, self.store_port, timeout=timedelta(minutes=10), wait_for_workers=False)
        return dist.PrefixStore(f"instep-survive/{self.run_id}", store)


def host_of(name: str) -> str:
    return name.partition("/")[0]


def slot_of(name: str) -> str:
    return name.rpartition("/")[0]


@dataclasses.dataclass
class Roster:
    """The state of each of the job's processes, and the few facts that all of them need.

    Each supervisor has a slot, named `host/local rank`. A process that it forks is named `host/local rank/random id`.
    """

    states: dict[str, ProcessState] = dataclasses.field(default_factory=dict)  # members are in the order of their ranks
    generation: int = 0  # rises whenever the members must make a new process group
    initial_hosts: dict[str, int] = dataclasses.field(default_factory=dict)  # with their numbers of ranks
    slots: list[str] = dataclasses.field(default_factory=list)  # of the supervisors that would still restart a rank
    initial_ranks: list[str] = dataclasses.field(default_factory=list)  # of the latest start
    starts: int = 0  # the first one, and each restart of all ranks
    initial_world_size: int = 0  # at the first start
    seed: int = 0
    backend: str = ""
    reached_end: list[str] = dataclasses.field(default_factory=list)  # of the script, but may not have exited yet
    signalled: list[str] = dataclasses.field(default_factory=list)  # their launchers will soon kill them
    needs_recovery: bool = False  # a member was lost, and the job has neither regrouped nor restarted since
    is_refused: bool = False  # that member raised `RefusalError`, so a restart would fail again

    def in_state(self, *states: ProcessState) -> list[str]:
        return [name for name, state in self.states.items() if state in states]

    @property
    def members(self) -> list[str]:
        return self.in_state("member")

    @property
    def is_finished(self) -> bool:
        return bool(self.in_state("finished")) and not self.members and not self.needs_recovery

    @property
    def must_restart(self) -> bool:
        return self.needs_recovery and not self.members and not self.is_refused

    @property
    def is_stopping(self) -> bool:
        return any(self.states.get(name) == "member" for name in self.signalled)

    def add(self, name: str) -> None:
        """List a new process, as an initial rank if the job is about to start, and otherwise as a joining rank."""
        is_initial = self.must_restart if self.starts else host_of(name) in self.initial_hosts
        self.states[name] = "starting" if is_initial else "setting_up"

    def start_if_ready(self, hosts: int, is_overdue: bool) -> None:
        """Make the starting processes members, once all have come.

        The first start waits for all ranks of `hosts` hosts. A restart waits for the slots, until they are overdue.
        """
        starting = sorted(self.in_state("starting"))
        if self.starts:
            is_ready = is_overdue or len(starting) >= min(self.initial_world_size, len(self.slots))
        else:
            is_ready = len(self.initial_hosts) == hosts and len(starting) == sum(self.initial_hosts.values())
        if starting and is_ready:
            self.starts += 1
            self.initial_world_size = self.initial_world_size or len(starting)
            self.initial_ranks, self.needs_recovery = starting[: self.initial_world_size], False
            self.move(self.initial_ranks, "member")
            self.move(starting[self.initial_world_size :], "setting_up")
            self.remove(self.in_state("finished"))

    def mark_signalled(self, name: str) -> None:
        self.signalled = sorted({*self.signalled, name} & self.states.keys())

    def mark_refused(self, name: str) -> None:
        self.is_refused |= name in self.members

    def mark_recovered(self) -> None:
        self.needs_recovery = self.is_refused = False

    def add_slot(self, slot: str) -> None:
        self.slots = sorted({*self.slots, slot})

    def remove_slot(self, slot: str) -> None:
        self.slots = [each for each in self.slots if each != slot]

    def move(self, names: Iterable[str], state: ProcessState | None) -> None:
        """Give these processes a new state, and list them last. Those that are no longer listed are skipped."""
        before = self.members, self.in_state("receiving")
        for name in [name for name in names if name in self.states]:
            old_state = self.states.pop(name)
            if state is not None:
                self.states[name] = state
            elif old_state == "member":
                self.needs_recovery = True
        if self.needs_recovery and not self.members:
            # The joining ranks cannot become initial ranks, since their scripts have already seen other rank numbers.
            self.states = {name: state for name, state in self.states.items() if state in ("starting", "finished")}
        if before != (self.members, self.in_state("receiving")):
            self.generation += 1

    def remove(self, names: Iterable[str]) -> None:
        self.move(names, None)

    def remove_silent(self, names: list[str]) -> None:
        """Remove processes whose leases have expired, and their slots. A live supervisor adds its slot again."""
        self.remove(names)
        for name in names:
            self.remove_slot(slot_of(name))


class RosterStore:
    """A connection to the store, which reads the roster and updates it atomically."""

    def __init__(self, settings: HostSettings) -> None:
        self.store = settings.connect()
        self.store.compare_set("roster", "", json.dumps(vars(Roster())))

    def read(self) -> Roster:
        return Roster(**json.loads(self.store.get("roster")))

    def update(self, edit: Callable[[Roster], object]) -> Roster:
        """Apply the edit, and return the result. The edit runs again if another process has written meanwhile."""
        stored = self.store.get("roster").decode()
        while True:
            roster = Roster(**json.loads(stored))
            edit(roster)
            edited = json.dumps(vars(roster))
            if edited != stored:
                stored = self.store.compare_set("roster", stored, edited).decode()
            if edited == stored:
                return roster

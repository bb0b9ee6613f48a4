"""Says which processes belong to the job. It is one value in the store, so the ranks need no consensus."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Literal, NamedTuple

import torch.distributed as dist

# A process that finds no member is a founder, and waits for the others to start the job. Any other is alone until its
# `load`, then waits, is a guest while it gets the state, and is a member from then on. One that has failed is unlisted.
State = Literal["founder", "alone", "waiting", "guest", "member", "ended"]
SETTINGS = "INSTEP_SURVIVE"


class Settings(NamedTuple):
    """What `instep run` tells the processes of its host."""

    store_host: str
    store_port: int
    run_id: str
    host: str  # a name that sorts by --node-rank
    hosts: int  # that the job starts with
    lease_s: float
    max_restarts: int | None

    def connect(self) -> dist.Store:
        """Open a connection of its own, since one serves a single call at a time."""
        store = dist.TCPStore(self.store_host, self.store_port, timeout=timedelta(minutes=10), wait_for_workers=False)
        return dist.PrefixStore(f"instep-survive/{self.run_id}", store)


def place_of(name: str) -> str:
    return name.rpartition("/")[0]


@dataclasses.dataclass
class Roster:
    """A process is named `host/local rank/start`, and its supervisor's place is `host/local rank`.

    Members are listed in the order of their ranks.
    """

    states: dict[str, State] = dataclasses.field(default_factory=dict)
    generation: int = 0  # rises whenever the members must make a new group
    founding_hosts: dict[str, int] = dataclasses.field(default_factory=dict)  # with their numbers of ranks
    places: list[str] = dataclasses.field(default_factory=list)  # that would start a rank if all restarted
    founders: list[str] = dataclasses.field(default_factory=list)  # of the latest start
    starts: int = 0
    size: int = 0  # at the first start
    seed: int = 0
    backend: str = ""
    leavers: list[str] = dataclasses.field(default_factory=list)  # have come to the end of the script
    signalled: list[str] = dataclasses.field(default_factory=list)  # their launchers will soon kill them
    has_gap: bool = False  # a member has failed, and nobody has taken over its work
    is_refused: bool = False  # that member would fail again

    def having(self, *states: State) -> list[str]:
        return [name for name, state in self.states.items() if state in states]

    @property
    def is_finished(self) -> bool:
        return bool(self.having("ended")) and not self.having("member") and not self.has_gap

    @property
    def must_restart(self) -> bool:
        return self.has_gap and not self.having("member") and not self.is_refused

    @property
    def is_stopping(self) -> bool:
        return any(self.states.get(name) == "member" for name in self.signalled)

    def add_signalled(self, name: str) -> None:
        self.signalled = sorted({*self.signalled, name} & self.states.keys())

    def enlist(self, name: str) -> None:
        may_found = self.must_restart if self.starts else name.split("/")[0] in self.founding_hosts
        self.states[name] = "founder" if may_found else "alone"

    def start_if_ready(self, hosts: int, is_overdue: bool) -> None:
        """The first start waits for all its hosts. A later one waits for the places, until they are overdue."""
        founders = sorted(self.having("founder"))
        if self.starts:
            is_ready = is_overdue or len(founders) >= min(self.size, len(self.places))
        else:
            is_ready = len(self.founding_hosts) == hosts and len(founders) == sum(self.founding_hosts.values())
        if founders and is_ready:
            self.size, self.starts = self.size or len(founders), self.starts + 1
            self.founders, self.has_gap = founders[: self.size], False
            self.move(self.founders, "member")
            self.move(founders[self.size :], "alone")
            self.move(self.having("ended"), None)

    def refuse(self, name: str) -> None:
        self.is_refused |= name in self.having("member")

    def keep_place(self, place: str, is_kept: bool) -> None:
        self.places = sorted({*self.places, place} if is_kept else set(self.places) - {place})

    def move(self, names: Iterable[str], state: State | None) -> None:
        """Give those that are still listed a new state, and the last places. None takes them off the roster."""
        before = self.having("member"), self.having("guest")
        for name in [name for name in names if name in self.states]:
            self.has_gap |= self.states.pop(name) == "member" and state is None
            if state is not None:
                self.states[name] = state
        if self.has_gap and not self.having("member"):  # the newcomers have run the script's top as other ranks
            self.states = {name: state for name, state in self.states.items() if state in ("founder", "ended")}
        self.generation += before != (self.having("member"), self.having("guest"))

    def drop_silent(self, names: list[str]) -> None:
        """Their supervisors may be gone too. One that is not takes its place again."""
        self.move(names, None)
        for name in names:
            self.keep_place(place_of(name), False)


class Board:
    """Reads and changes the roster."""

    def __init__(self, settings: Settings) -> None:
        self.store = settings.connect()
        self.store.compare_set("roster", "", json.dumps(vars(Roster())))

    def read(self) -> Roster:
        return Roster(**json.loads(self.store.get("roster")))

    def change(self, edit: Callable[[Roster], object]) -> Roster:
        """Apply the edit, again if another process was quicker, and give the result."""
        text = self.store.get("roster").decode()
        while True:
            edit(roster := Roster(**json.loads(text)))
            wanted = json.dumps(vars(roster))
            if wanted == text or (text := self.store.compare_set("roster", text, wanted).decode()) == wanted:
                return roster

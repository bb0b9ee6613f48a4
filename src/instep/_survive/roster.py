"""Says which processes belong to the job. It is one value in the store, so the ranks need no consensus."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Literal, NamedTuple

import torch.distributed as dist

# A founder waits for the others to start the job. Any later process is alone until its `load`, then waits, is a guest
# while it gets the state, and is a member from then on. One that has failed is not listed.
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
    max_restarts: int

    def connect(self) -> dist.Store:
        """Open a connection of its own, since one serves a single call at a time."""
        store = dist.TCPStore(self.store_host, self.store_port, timeout=timedelta(minutes=10), wait_for_workers=False)
        return dist.PrefixStore(f"instep-survive/{self.run_id}", store)


@dataclasses.dataclass
class Roster:
    """A process is named `host/local rank/start`. Members are listed in the order of their ranks."""

    states: dict[str, State] = dataclasses.field(default_factory=dict)
    generation: int = 0  # rises whenever the members must make a new group
    founding_hosts: dict[str, int] = dataclasses.field(default_factory=dict)  # with their numbers of ranks
    founders: int = 0  # once all have come
    seed: int = 0
    backend: str = ""
    leavers: list[str] = dataclasses.field(default_factory=list)  # have come to the end of the script
    has_gap: bool = False  # a member has failed, and nobody has taken over its work

    def having(self, *states: State) -> list[str]:
        return [name for name, state in self.states.items() if state in states]

    @property
    def is_finished(self) -> bool:
        return bool(self.having("ended")) and not self.having("member") and not self.has_gap

    def enlist(self, name: str, hosts: int) -> None:
        is_founder = not self.founders and name.split("/")[0] in self.founding_hosts
        self.states[name] = "founder" if is_founder else "alone"
        founders = self.having("founder")
        if is_founder and len(self.founding_hosts) == hosts and len(founders) == sum(self.founding_hosts.values()):
            self.founders = len(founders)
            self.move(sorted(founders), "member")

    def move(self, names: Iterable[str], state: State | None) -> None:
        """Give those that are still listed a new state, and the last places. None takes them off the roster."""
        before = self.having("member"), self.having("guest")
        for name in [name for name in names if name in self.states]:
            self.has_gap |= self.states.pop(name) == "member" and state is None
            if state is not None:
                self.states[name] = state
        if not self.having("member"):  # so nobody is left to give the guests a state
            self.states |= dict.fromkeys(self.having("guest"), "waiting")
        self.generation += before != (self.having("member"), self.having("guest"))

    def restart_from_file(self, name: str) -> None:
        """Make this process the only member, if there is none and the job is not finished."""
        if not self.having("member") and not self.is_finished:
            self.move(self.having("ended"), None)
            self.move([name], "member")


class Board:
    """Reads and changes the roster, and holds the processes' heartbeats."""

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

    def beat(self, name: str) -> None:
        self.store.add(f"beats/{name}", 1)

    def beats_of(self, names: list[str]) -> list[bytes]:
        return self.store.multi_get([f"beats/{name}" for name in names]) if names else []

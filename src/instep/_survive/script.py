"""Runs the script in a rank's own process, as a founder of the job or as a newcomer."""

from __future__ import annotations

import os
import runpy
import sys
import time
import traceback

import torch
import torch.distributed as dist

from instep._base.errors import RefusalError, StallError
from instep._base.orphans import end_after
from instep._runtime import runtime
from instep._survive.lease import Lease
from instep._survive.limits import WatchedParts
from instep._survive.roster import Roster, Settings
from instep._survive.survivor import Survivor

REFUSED = os.EX_CONFIG


def run_rank(settings: Settings, name: str, command: list[str]) -> None:
    end_after(os.getppid())
    lease = Lease(settings, name)
    roster = _wait_for_founders(lease)
    _set_variables(settings, roster, name)
    torch.manual_seed(roster.seed)  # `init` may take this seed, and a newcomer must get the founders'
    runtime.guard = survivor = Survivor(lease, roster)
    runtime.parts = WatchedParts(survivor.before_collective)
    try:
        try:
            _run(command)
        except Exception as error:
            survivor.membership.give_up_if_caused_by_a_rank(error)
            raise
    except RefusalError:
        traceback.print_exc()
        sys.exit(REFUSED)
    except SystemExit as end:
        if end.code:
            raise
    lease.change(lambda roster: roster.leavers.append(name))


def _wait_for_founders(lease: Lease) -> Roster:
    deadline = time.monotonic() + dist.default_pg_timeout.total_seconds()
    while not (roster := lease.change()).founders:
        if time.monotonic() >= deadline:
            raise StallError(
                f"only {len(roster.founding_hosts)} of {lease.settings.hosts} hosts have come, with "
                f"{len(roster.having('founder'))} ranks.\nStart the others, or pass a lower --nnodes."
            )
        time.sleep(0.02)
    return roster


def _set_variables(settings: Settings, roster: Roster, name: str) -> None:
    """The founders meet at the job's store. A newcomer is a job of one rank, with a store of its own."""
    members = roster.having("member")
    place: tuple[object, ...] = (0, 1, "127.0.0.1", 0, False)
    if name in members:
        place = (members.index(name), len(members), settings.store_host, settings.store_port, True)
    names = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_USE_AGENT_STORE")
    os.environ.update(zip(names, map(str, place), strict=True))


def _run(command: list[str]) -> None:
    if command[0] == "-m":
        sys.argv = command[1:]
        runpy.run_module(command[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv, sys.path[0] = command, os.path.dirname(os.path.realpath(command[0]))
        runpy.run_path(command[0], run_name="__main__")

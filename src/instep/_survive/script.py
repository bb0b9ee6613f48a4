"""Runs the script in a rank's own process, as a founder of the job or as a newcomer."""

from __future__ import annotations

import os
import runpy
import sys
import time
import traceback

import torch
import torch.distributed as dist

from instep._engine.runtime import runtime
from instep._survive.budget import Budget
from instep._survive.lease import DROPPED, REFUSED, Lease, log
from instep._survive.roster import Roster, Settings
from instep._survive.survivor import Survivor
from instep._utils.errors import PeerError, RefusalError, StallError
from instep._utils.long_waits import logged_if_long
from instep._utils.orphans import exit_with_parent


def run_rank(settings: Settings, name: str, budget: Budget, command: list[str]) -> None:
    exit_with_parent(os.getppid())
    lease = Lease(settings, name)
    roster = _wait_for_founders(lease)
    os.environ.update(MASTER_ADDR=settings.store_host, MASTER_PORT=str(settings.store_port))
    if roster.starts > 1 and roster.founders[0] == name:
        log.warning("instep: no rank has survived, so the job starts again on %d.", len(roster.founders))
    torch.manual_seed(roster.seed)  # `init` may take this seed, and a newcomer must get the founders'
    runtime.fault_tolerance = survivor = Survivor(lease, roster, budget)
    try:
        try:
            _run(command)
        except Exception as error:
            survivor.membership.give_up_if_caused_by_a_rank(error)
            raise
    except RefusalError:
        traceback.print_exc()
        lease.change(lambda roster: roster.refuse(name))
        sys.exit(REFUSED)
    except PeerError:  # the rank whose error it was pays for the restart
        traceback.print_exc()
        sys.exit(DROPPED)
    except SystemExit as end:
        if end.code:
            raise
    lease.change(lambda roster: roster.leavers.append(name))


def _wait_for_founders(lease: Lease) -> Roster:
    settings, start = lease.settings, time.monotonic()

    def start_if_ready(roster: Roster) -> None:
        roster.start_if_ready(settings.hosts, is_overdue=time.monotonic() - start > settings.lease_s)

    def absent() -> str:
        roster = lease.latest
        hosts = f"{len(roster.founding_hosts)} of {settings.hosts} hosts have come, with " * (not roster.starts)
        ranks = f"{len(roster.having('founder'))} ranks" + " have come" * bool(roster.starts)
        return f"the other ranks at {settings.store_host}:{settings.store_port}: {hosts}{ranks}."

    with logged_if_long(absent):
        while (roster := lease.change(start_if_ready)).states[lease.name] == "founder" or not roster.starts:
            if time.monotonic() - start >= dist.default_pg_timeout.total_seconds():
                raise StallError(f"gave up waiting for {absent()}\nStart the others, or pass a lower --nnodes.")
            time.sleep(0.02)
    return roster


def _run(command: list[str]) -> None:
    if command[0] == "-m":
        sys.argv = command[1:]
        runpy.run_module(command[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv, sys.path[0] = command, os.path.dirname(os.path.realpath(command[0]))
        runpy.run_path(command[0], run_name="__main__")

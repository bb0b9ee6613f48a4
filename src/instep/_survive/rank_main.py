"""The main function of a rank's process, which a supervisor has just forked."""

from __future__ import annotations

import os
import runpy
import sys
import time
import traceback

import torch
import torch.distributed as dist

from instep._engine.runtime import runtime
from instep._survive.lease import EXIT_DROPPED, EXIT_REFUSED, Lease, log
from instep._survive.manager import SurvivalManager
from instep._survive.restart_policy import RestartPolicy
from instep._survive.roster import HostSettings, Roster
from instep._utils.errors import PeerError, RefusalError, StallError
from instep._utils.long_waits import logged_if_long
from instep._utils.orphans import exit_with_parent


def run_rank(settings: HostSettings, name: str, restart_policy: RestartPolicy, command: list[str]) -> None:
    """List this process on the roster, and run the script. The exit status tells the supervisor how it went."""
    exit_with_parent(os.getppid())
    lease = Lease(settings, name)
    roster = _wait_for_start(lease)
    os.environ.update(MASTER_ADDR=settings.store_host, MASTER_PORT=str(settings.store_port))
    if roster.starts > 1 and roster.initial_ranks[0] == name:
        log.warning("instep: no rank has survived, so the job starts again on %d.", len(roster.initial_ranks))
    torch.manual_seed(roster.seed)  # `init` may take this seed, and a joining rank must get the same one
    runtime.fault_tolerance = manager = SurvivalManager(lease, roster, restart_policy)
    try:
        try:
            _run_script(command)
        except Exception as error:
            manager.membership.restart_all_if_peer_caused(error)
            raise
    except RefusalError:
        traceback.print_exc()
        lease.update_roster(lambda roster: roster.mark_refused(name))
        sys.exit(EXIT_REFUSED)
    except PeerError:  # the failure counts only against the rank whose error it was
        traceback.print_exc()
        sys.exit(EXIT_DROPPED)
    except SystemExit as end:
        if end.code:
            raise
    lease.update_roster(lambda roster: roster.reached_end.append(name))


def _wait_for_start(lease: Lease) -> Roster:
    """Wait until the job has started and this process is an initial or a joining rank, and return the roster."""
    settings, start = lease.settings, time.monotonic()

    def start_if_ready(roster: Roster) -> None:
        roster.start_if_ready(settings.initial_hosts, is_overdue=time.monotonic() - start > settings.lease_s)

    def describe_wait() -> str:
        roster = lease.cached_roster
        ranks = len(roster.in_state("starting"))
        if roster.starts:
            progress = f"{ranks} ranks have come"
        else:
            progress = f"{len(roster.initial_hosts)} of {settings.initial_hosts} hosts have come, with {ranks} ranks"
        return f"the other ranks at {settings.store_host}:{settings.store_port}: {progress}."

    with logged_if_long(describe_wait):
        while (roster := lease.update_roster(start_if_ready)).states[lease.name] == "starting" or not roster.starts:
            if time.monotonic() - start >= dist.default_pg_timeout.total_seconds():
                raise StallError(f"gave up waiting for {describe_wait()}\nStart the others, or pass a lower --nnodes.")
            time.sleep(0.02)
    return roster


def _run_script(command: list[str]) -> None:
    if command[0] == "-m":
        sys.argv = command[1:]
        runpy.run_module(command[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv, sys.path[0] = command, os.path.dirname(os.path.realpath(command[0]))
        runpy.run_path(command[0], run_name="__main__")

"""`instep run --survive` on one host: it connects to the job's store, and has torchrun run a supervisor for each rank.

Each host's torchrun is standalone. One that knew of the others would stop its workers whenever a host joins.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import secrets
import socket
import time
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.distributed import run as torchrun
from torch.distributed.elastic.rendezvous import RendezvousParameters, c10d_rendezvous_backend
from torch.distributed.elastic.rendezvous.utils import parse_rendezvous_endpoint

from instep._survive import identity
from instep._survive.lease import HeartbeatMonitor, log
from instep._survive.restart_policy import MAX_RESTARTS_WITHOUT_PROGRESS
from instep._survive.roster import SETTINGS_VARIABLE, HostSettings, Roster, RosterStore
from instep._torch import stores
from instep._utils.long_waits import logged_if_long

_DEFAULT_PORT = 29500
_DEFAULT_LEASE_S = 30.0
_LINGER_S = 5.0  # for the other hosts to read the outcome, before the store may close


def run_host(args: argparse.Namespace, launch: Callable[[argparse.Namespace], None]) -> int:
    """Run torchrun with these arguments, and return the exit status of the whole job."""
    min_hosts, max_hosts = torchrun.parse_min_max_nnodes(args.nnodes)
    ranks = torchrun.determine_local_world_size(args.nproc_per_node)
    store = _open_store(args, is_only_host=max_hosts == 1)
    if differences := identity.differences_from_the_job(store, args):
        where = f"{store.host}:{store.port}"
        log.error(
            "instep: the job at %s differs from this one in its %s, so this host does not join it. To join, run the "
            "same on every host. For a job of its own, choose another port.",
            where,
            " and ".join(differences),
        )
        return 2
    host = f"{args.node_rank:05}-{socket.gethostname()}-{secrets.token_hex(3)}"
    lease_s = args.lease or _DEFAULT_LEASE_S
    settings = HostSettings(store.host, store.port, args.rdzv_id, host, min_hosts, lease_s, args.max_restarts)

    def add_host(roster: Roster) -> None:
        roster.seed = roster.seed or secrets.randbits(63)
        if len(roster.initial_hosts) < min_hosts:
            roster.initial_hosts[host] = ranks

    roster_store = RosterStore(settings)
    roster_store.update(add_host)
    roster_store.store.add("hosts", 1)
    os.environ[SETTINGS_VARIABLE] = json.dumps(settings)
    command = [args.training_script, *args.training_script_args]
    args.training_script_args = ["-m", *command] if args.module else command
    args.training_script, args.module = "instep._survive.supervisor", True
    args.max_restarts = max(MAX_RESTARTS_WITHOUT_PROGRESS, args.max_restarts or 0)  # of the supervisors themselves
    launch(args)
    if not _wait_for_job(roster_store, settings):
        log.error("instep: the job has failed, and this host starts no more ranks.")
        return 1
    return 0


def _open_store(args: argparse.Namespace, is_only_host: bool) -> dist.TCPStore:
    """Host the store, or connect to it, at the address at which torchrun would have its own."""
    options: dict[str, Any] = {"read_timeout": 600}
    options.update(pair.split("=", 1) for pair in args.rdzv_conf.split(",") if pair)
    endpoint = args.rdzv_endpoint or f"{args.master_addr}:{args.master_port or (0 if is_only_host else _DEFAULT_PORT)}"
    if args.rdzv_backend == "static":
        options["is_host"] = args.node_rank == 0
    parameters = RendezvousParameters("c10d", endpoint, args.rdzv_id, 1, 1, **options)
    host, port = parse_rendezvous_endpoint(endpoint, c10d_rendezvous_backend.DEFAULT_PORT)
    is_host = parameters.get_as_bool("is_host")
    may_host = stores.names_this_host(host) if is_host is None else is_host
    if stores.is_loopback(host) or (is_only_host and may_host):
        host = stores.confine_to_loopback(host)
        if is_host:
            return stores.host_or_exit(host, port, advice="Choose another.")
        # If the arguments do not say who hosts the store, whoever comes first does.
        if may_host and (own_store := stores.host_if_port_is_free(host, port)) is not None:
            return own_store
        parameters.endpoint = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        parameters.config["is_host"] = False
    with logged_if_long(lambda: f"the first host to open the store at {endpoint}."):
        _, store = c10d_rendezvous_backend.create_backend(parameters)
    assert isinstance(store, dist.TCPStore)
    return store


def _wait_for_job(roster_store: RosterStore, settings: HostSettings) -> bool:
    """Wait for the ranks on other hosts, whose store may be in this process, and return whether the job finished."""
    monitor, roster = HeartbeatMonitor(roster_store, settings.lease_s), Roster()
    with contextlib.suppress(dist.DistError):  # the store's host has gone
        last_active_at = time.monotonic()
        while not (roster := roster_store.read()).is_finished:
            if roster.in_state("member", "starting"):
                last_active_at = time.monotonic()
            elif not roster.slots or time.monotonic() - last_active_at > settings.lease_s:
                break
            monitor.check_if_due(roster)
            time.sleep(0.1)
        roster_store.store.add("hosts", -1)
        deadline = time.monotonic() + _LINGER_S
        while roster_store.store.add("hosts", 0) and time.monotonic() < deadline:
            time.sleep(0.1)
    return roster.is_finished

"""Runs torchrun for `instep run`. A job on one host stays on loopback, and SIGUSR1 is forwarded to the ranks."""

from __future__ import annotations

import argparse
import contextlib
import os
import signal
import uuid

import psutil
from torch.distributed import run as torchrun
from torch.distributed.elastic.rendezvous.utils import parse_rendezvous_endpoint

from instep._torch import stores
from instep._utils.long_waits import logged_if_long


def launch(args: argparse.Namespace) -> None:
    """Run torchrun with its parsed arguments, until the ranks have ended."""
    if args.standalone or torchrun.parse_min_max_nnodes(args.nnodes)[1] == 1:
        stores.confine_to_loopback()
        port = 0 if args.standalone else parse_rendezvous_endpoint(args.rdzv_endpoint, args.master_port or 0)[1]
        launch_alone(args, port)
        return
    where = args.rdzv_endpoint or f"{args.master_addr}:{args.master_port or 29500}"
    hosts = f"the other hosts of --nnodes {args.nnodes}, at {where}."
    with logged_if_long(lambda: "" if psutil.Process().children() else hosts):
        _run(args)


def launch_alone(args: argparse.Namespace, port: int = 0) -> None:
    """Run a torchrun that knows no other host, with its store on loopback."""
    store = stores.host_or_exit(stores.LOOPBACK, port, advice="Choose another, or none.")
    args.rdzv_id = str(uuid.uuid4()) if not port and args.rdzv_id == "none" else args.rdzv_id
    args.standalone, args.nnodes, args.node_rank, args.rdzv_conf = False, "1", 0, ""
    # Only the static rendezvous shares our store's server, and opens no other.
    args.rdzv_backend, args.rdzv_endpoint = "static", f"{store.host}:{store.port}"
    _run(args)


def _run(args: argparse.Namespace) -> None:
    signal.signal(signal.SIGUSR1, _forward_signal)  # by default it would end this process, and the store with it
    torchrun.run(args)


def _forward_signal(number: int, _: object) -> None:
    for worker in psutil.Process().children():
        with contextlib.suppress(ProcessLookupError):
            kill = os.killpg if os.getpgid(worker.pid) == worker.pid else os.kill
            kill(worker.pid, number)

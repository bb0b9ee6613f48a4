"""Keeps a job on one host to loopback. Torch's store listens on all interfaces, whatever address it is given."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import socket
import sys
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from instep._utils.wrapping import around

LOOPBACK = "127.0.0.1"


def is_loopback(host: str) -> bool:
    """A host's name does not count. It may be a loopback address here, and another for the other hosts."""
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def names_this_host(host: str) -> bool:
    """Decide as torchrun does which host of a job opens the store."""
    from torch.distributed.elastic.rendezvous.utils import _matches_machine_hostname

    return _matches_machine_hostname(host)


def loopback_variables() -> dict[str, str]:
    return dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), socket.if_indextoname(1))


def host_on_loopback(host: str = LOOPBACK, port: int = 0) -> dist.TCPStore:
    """While this store lives, one that torch makes on its port in this process shares its server."""
    listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    port, options = listener.getsockname()[1], {"is_master": True, "wait_for_workers": False, "multi_tenant": True}
    return dist.TCPStore(host, port, master_listen_fd=listener.detach(), **options)  # type: ignore[arg-type]


def is_hosted_by_torchrun() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def keep_the_scripts_store_on_loopback(is_one_host: bool) -> None:
    """Do so for `init_process_group` if it is given a loopback address, or with any address if `is_one_host`."""

    @around(sys.modules["torch.distributed.rendezvous"], "_create_c10d_store")
    def create(original: Callable[..., Any], host: str, port: int, rank: int, *others: Any) -> Any:
        if is_hosted_by_torchrun() or not (is_one_host or is_loopback(host)):
            return original(host, port, rank, *others)
        os.environ.update(loopback_variables())
        host, servers = host if is_loopback(host) else LOOPBACK, []
        if rank == 0:
            with contextlib.suppress(OSError):  # torch then shares this process's earlier server, or says what is wrong
                servers.append(host_on_loopback(host, port))
        return original(host, port, rank, *others)

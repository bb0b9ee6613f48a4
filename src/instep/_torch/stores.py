"""Keeps a job on one host to loopback. Torch's store listens on all interfaces, whatever address it is given."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import socket
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist

from instep._utils.monkey_patching import monkey_patch

LOOPBACK = "127.0.0.1"


def address_family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def is_loopback(host: str) -> bool:
    """Say whether this is "localhost" or a loopback address.

    Other names do not count: they may resolve to loopback here, and to another address on the other hosts.
    """
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def names_this_host(host: str) -> bool:
    """Say whether this name or address is this machine's, by the test with which torchrun picks the store's host."""
    from torch.distributed.elastic.rendezvous.utils import _matches_machine_hostname

    return _matches_machine_hostname(host)


def is_hosted_by_torchrun() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def loopback_variables() -> dict[str, str]:
    """Return the environment variables that keep Gloo and NCCL on the loopback interface."""
    return dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), socket.if_indextoname(1))


def confine_to_loopback(host: str = LOOPBACK) -> str:
    """Keep Gloo and NCCL on loopback, here and in child processes. Return the store's address to use for `host`."""
    os.environ.update(loopback_variables())
    return host if is_loopback(host) else LOOPBACK


def host_on_loopback(host: str = LOOPBACK, port: int = 0) -> dist.TCPStore:
    """Start a store's server that listens on this address alone. Raise `OSError` if the port is taken.

    While the store lives, any other that torch makes on its port in this process shares its server.
    """
    listener = socket.create_server((host, port), family=address_family(host))
    port, options = listener.getsockname()[1], {"is_master": True, "wait_for_workers": False, "multi_tenant": True}
    return dist.TCPStore(host, port, master_listen_fd=listener.detach(), **options)  # type: ignore[arg-type]


def host_if_port_is_free(host: str, port: int) -> dist.TCPStore | None:
    """Like `host_on_loopback`, but return None if it fails.

    The caller then lets torch open the store, which uses the server that has the port, or says what is wrong.
    """
    with contextlib.suppress(OSError):
        return host_on_loopback(host, port)
    return None


def host_or_exit(host: str, port: int, advice: str) -> dist.TCPStore:
    """Like `host_on_loopback`, but end the command with a message if it fails."""
    try:
        return host_on_loopback(host, port)
    except OSError as error:
        raise SystemExit(f"instep: cannot listen on port {port} ({error.strerror}). {advice}") from None


def keep_the_scripts_store_on_loopback(is_one_host: bool) -> None:
    """Patch `init_process_group` to stay on loopback if it is given a loopback address, or always if `is_one_host`."""

    @monkey_patch(sys.modules["torch.distributed.rendezvous"], "_create_c10d_store")
    def create(original: Callable[..., Any], host: str, port: int, rank: int, *others: Any) -> Any:
        if is_hosted_by_torchrun() or not (is_one_host or is_loopback(host)):
            return original(host, port, rank, *others)
        host = confine_to_loopback(host)
        # This reference keeps the server alive until torch's own store shares it.
        _server = host_if_port_is_free(host, port) if rank == 0 else None
        return original(host, port, rank, *others)


def allow_a_group_of_one() -> None:
    """Let a bare `init_process_group()`, as `fully_shard` calls it, succeed in a process that has no launcher."""
    handlers = sys.modules["torch.distributed.rendezvous"]._rendezvous_handlers
    original = handlers["env"]

    def handler(url: str, **options: Any) -> Iterator[tuple[dist.Store, int, int]]:
        if url != "env://" or "RANK" in os.environ:
            yield from original(url, **options)
        else:
            confine_to_loopback()
            yield dist.HashStore(), 0, 1

    handlers["env"] = handler

"""Finds the address at which the other ranks can reach this one, for Gloo and the liveness port."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import socket
from collections.abc import Iterator

import psutil

from instep._transport.peers.rendezvous import Rendezvous
from instep._utils.errors import ArgumentError


def family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def _addresses_by_interface() -> dict[str, list[str]]:
    """IPv4 first. An IPv6 address with a scope is of no use to another host."""
    return {
        name: [entry.address for entry in entries if entry.family == socket.AF_INET]
        + [entry.address for entry in entries if entry.family == socket.AF_INET6 and "%" not in entry.address]
        for name, entries in psutil.net_if_addrs().items()
    }


def interface_of(address: str) -> str | None:
    return next((name for name, addresses in _addresses_by_interface().items() if address in addresses), None)


def gloo_interfaces() -> list[str]:
    return list(filter(None, os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")))


def nccl_interfaces(setting: str, names: list[str]) -> list[str]:
    """Read NCCL_SOCKET_IFNAME as NCCL does: prefixes, after "^" of those to avoid, after "=" of whole names."""
    patterns = [pattern.partition(":")[0] for pattern in setting.lstrip("^=").split(",") if pattern]
    exact = setting.removeprefix("^").startswith("=")
    matching = [
        name for pattern in patterns for name in names if (name == pattern if exact else name.startswith(pattern))
    ]
    return [name for name in names if name not in matching] if setting.startswith("^") else matching


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _resolved(host: str) -> list[str]:
    with contextlib.suppress(OSError):
        return [str(entry[4][0]) for entry in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]
    return []


def _of_host_name() -> Iterator[str]:
    for address in _resolved(socket.gethostname()):
        with contextlib.suppress(OSError):
            socket.create_server((address, 0), family=family(address)).close()
            yield address


def _on_route_to(host: str | None) -> Iterator[str]:
    if host:
        for target in _resolved(host):
            with contextlib.suppress(OSError), socket.socket(family(target), socket.SOCK_DGRAM) as probe:
                probe.connect((target, 9))  # this picks a route, and sends nothing
                yield probe.getsockname()[0]


def _configured() -> list[str]:
    known = _addresses_by_interface()
    for name in gloo_interfaces():
        if not known.get(name):
            raise ArgumentError(
                f"GLOO_SOCKET_IFNAME names {name!r}, which has no address on this host.\n"
                f"Use one of {', '.join(name for name in known if known[name])}, or leave it unset."
            )
    names = gloo_interfaces() or nccl_interfaces(os.environ.get("NCCL_SOCKET_IFNAME", ""), list(known))
    return sorted((address for name in names for address in known[name][:1]), key=_is_loopback)


def choose(meeting: Rendezvous, only_gloo: bool) -> str:
    """Choose the address at which this rank listens.

    Collective. A job with `only_gloo` goes by its host's name, as torch's Gloo does. Others cannot rely on it.
    """
    configured = _configured()
    route, named = _on_route_to(meeting.store_host), _of_host_name()
    first, second = (named, route) if only_gloo else (route, named)
    address = next(iter(configured), None) or next(first, None) or next(second, "127.0.0.1")

    def any_outside(addresses: list[str]) -> list[str | None]:
        return [next((other for other in addresses if not _is_loopback(other)), None)] * len(addresses)

    if not configured and _is_loopback(address):
        address = next(_on_route_to(meeting.store_host), address)
    # The store's own host may know its name as a loopback address, which only a peer's address can correct.
    outside = meeting.ask("addresses", address, any_outside)
    return address if configured or not _is_loopback(address) else next(_on_route_to(outside), address)

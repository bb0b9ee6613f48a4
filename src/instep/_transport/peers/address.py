"""Finds the address at which the other ranks can reach this one, for Gloo and the liveness port."""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Iterator

import psutil

from instep._torch.stores import address_family, is_loopback
from instep._transport.peers.rendezvous import Rendezvous
from instep._utils.errors import ArgumentError


def _addresses_by_interface() -> dict[str, list[str]]:
    """Return each interface's addresses, IPv4 first. Scoped IPv6 ones are left out: other hosts cannot use them."""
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
    """Return the interfaces among `names` that a value of NCCL_SOCKET_IFNAME selects.

    As in NCCL, the value lists prefixes. A leading "^" excludes the matches, and a leading "=" asks for whole names.
    """
    patterns = [pattern.partition(":")[0] for pattern in setting.lstrip("^=").split(",") if pattern]
    exact = setting.removeprefix("^").startswith("=")
    matching = [
        name for pattern in patterns for name in names if (name == pattern if exact else name.startswith(pattern))
    ]
    return [name for name in names if name not in matching] if setting.startswith("^") else matching


def _resolve(host: str) -> list[str]:
    with contextlib.suppress(OSError):
        return [str(entry[4][0]) for entry in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]
    return []


def _host_name_addresses() -> Iterator[str]:
    """Yield the addresses of this host's name on which it can listen."""
    for address in _resolve(socket.gethostname()):
        with contextlib.suppress(OSError):
            socket.create_server((address, 0), family=address_family(address)).close()
            yield address


def _addresses_towards(host: str | None) -> Iterator[str]:
    """Yield the local addresses from which packets to `host` would be sent."""
    if host:
        for target in _resolve(host):
            with contextlib.suppress(OSError), socket.socket(address_family(target), socket.SOCK_DGRAM) as probe:
                probe.connect((target, 9))  # this picks a route, and sends nothing
                yield probe.getsockname()[0]


def _configured_addresses() -> list[str]:
    """Return the addresses that GLOO_SOCKET_IFNAME or else NCCL_SOCKET_IFNAME selects, with loopback last."""
    known = _addresses_by_interface()
    for name in gloo_interfaces():
        if not known.get(name):
            raise ArgumentError(
                f"GLOO_SOCKET_IFNAME names {name!r}, which has no address on this host.\n"
                f"Use one of {', '.join(name for name in known if known[name])}, or leave it unset."
            )
    names = gloo_interfaces() or nccl_interfaces(os.environ.get("NCCL_SOCKET_IFNAME", ""), list(known))
    return sorted((address for name in names for address in known[name][:1]), key=is_loopback)


def choose(rendezvous: Rendezvous, only_gloo: bool) -> str:
    """Choose the address at which this rank listens. Collective.

    The environment variables come first. Then a job with `only_gloo` prefers the address of its host's name, as
    torch's Gloo does. Other jobs cannot rely on that name, and prefer the route to the store.
    """
    configured = _configured_addresses()
    by_route, by_name = _addresses_towards(rendezvous.store_host), _host_name_addresses()
    first, second = (by_name, by_route) if only_gloo else (by_route, by_name)
    address = next(iter(configured), None) or next(first, None) or next(second, "127.0.0.1")

    def first_external(addresses: list[str]) -> list[str | None]:
        return [next((other for other in addresses if not is_loopback(other)), None)] * len(addresses)

    if not configured and is_loopback(address):
        address = next(_addresses_towards(rendezvous.store_host), address)
    # The store's own host may know its name as a loopback address, which only a peer's address can correct.
    external = rendezvous.exchange("addresses", address, first_external)
    return address if configured or not is_loopback(address) else next(_addresses_towards(external), address)

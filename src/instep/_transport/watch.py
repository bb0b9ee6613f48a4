"""Lets ranks ask after each other when a wait goes wrong.

Each rank has a daemon thread that sleeps in `accept`, so nothing runs while all is well. The store
is not used: it often lives on rank 0, and a call to it cannot be given up when that rank is the
one that is stuck. A refused connection also tells a dead rank from a slow one, which Gloo cannot
do when forked data workers still hold the dead rank's sockets.
"""

from __future__ import annotations

import contextlib
import errno
import hmac
import json
import os
import selectors
import socket
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import psutil

Message = dict[str, Any]
Address = tuple[str, int]
REFUSED: Message = {"refused": True}
_LONGEST_MESSAGE = 1 << 16
_SOCKETS_AT_ONCE = 256


def _family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def _listen() -> socket.socket:
    """Listen where Gloo does, so that every rank that can train with this one can also reach it."""
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]
    hosts: list[str] = []
    with contextlib.suppress(OSError):
        if interface:
            internet = (socket.AF_INET, socket.AF_INET6)
            hosts = [a.address for a in psutil.net_if_addrs().get(interface, ()) if a.family in internet]
        else:
            found = socket.getaddrinfo(socket.gethostname(), None, type=socket.SOCK_STREAM)
            hosts = [str(entry[4][0]) for entry in found]
    for host in hosts:
        with contextlib.suppress(OSError):
            return socket.create_server((host, 0), family=_family(host), backlog=4096)
    return socket.create_server(("127.0.0.1", 0), backlog=4096)


class Responder:
    """Answers each message that carries this job's token with `answer(message)`."""

    def __init__(self, answer: Callable[[Message], Message]) -> None:
        self._answer = answer
        self._listener = _listen()
        self.address: Address = self._listener.getsockname()[:2]
        self.token = os.urandom(16).hex()
        threading.Thread(target=self._serve, name="instep-watch", daemon=True).start()

    def _serve(self) -> None:
        while True:
            try:
                connection, _ = self._listener.accept()
            except OSError as error:
                if error.errno in (errno.EBADF, errno.EINVAL) or self._listener.fileno() < 0:
                    return
                time.sleep(0.05)  # out of descriptors, or the caller gave up
                continue
            with connection, contextlib.suppress(OSError, ValueError, RecursionError):
                connection.settimeout(1)
                with connection.makefile("rb") as stream:
                    token, _, text = stream.readline(_LONGEST_MESSAGE).partition(b" ")
                if hmac.compare_digest(token, self.token.encode()):
                    connection.sendall(json.dumps(self._answer(json.loads(text))).encode())

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # wakes the thread
        self._listener.close()

    def disown(self) -> None:
        """In a forked child: let go of the port without closing it for the parent."""
        self._listener.close()


def ask(peers: Mapping[int, tuple[Address, str]], message: Message, seconds: float) -> dict[int, Message]:
    """Send `message` to all peers at once. A dead one maps to REFUSED; a silent one is left out."""
    ranks = list(peers)
    replies: dict[int, Message] = {}
    for first in range(0, len(ranks), _SOCKETS_AT_ONCE):
        batch = {rank: peers[rank] for rank in ranks[first : first + _SOCKETS_AT_ONCE]}
        replies.update(_ask_batch(batch, json.dumps(message), time.monotonic() + seconds))
    return replies


def _ask_batch(peers: Mapping[int, tuple[Address, str]], text: str, deadline: float) -> Iterable[tuple[int, Message]]:
    with contextlib.ExitStack() as stack:
        selector = stack.enter_context(selectors.DefaultSelector())
        for rank, ((host, port), _) in peers.items():
            with contextlib.suppress(OSError):
                line = stack.enter_context(socket.socket(_family(host)))
                line.setblocking(False)
                if line.connect_ex((host, port)) == errno.ECONNREFUSED:
                    yield rank, REFUSED
                else:
                    selector.register(line, selectors.EVENT_WRITE, (rank, line, bytearray()))
        while selector.get_map() and (left := deadline - time.monotonic()) > 0:
            for key, _ in selector.select(left):
                rank, line, received = key.data
                selector.unregister(line)
                try:
                    if key.events == selectors.EVENT_WRITE:
                        line.sendall(f"{peers[rank][1]} {text}\n".encode())
                    elif part := line.recv(_LONGEST_MESSAGE):
                        received += part
                    else:
                        yield rank, json.loads(received)
                        continue
                    selector.register(line, selectors.EVENT_READ, key.data)
                except ConnectionRefusedError:
                    yield rank, REFUSED
                except (OSError, ValueError):
                    pass

"""The liveness port: a small TCP server on each rank, and the client with which the other ranks query it.

The server's daemon thread sleeps until it is asked, so nothing runs while all is well. A refused connection tells a
dead rank from a slow one. Gloo cannot do that when forked data workers still hold the dead rank's sockets.

A request is one line: the server's token, a space, and JSON. The reply is JSON, after which the server hangs up.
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
from typing import Any, NamedTuple

from instep._torch.stores import address_family

Message = dict[str, Any]
Address = tuple[str, int]
Endpoint = tuple[Address, str]  # a server's address and token
REFUSED: Message = {"refused": True}
_MAX_MESSAGE_BYTES = 1 << 16
_MAX_CLIENTS = 64
_CLIENT_TIMEOUT_S = 2.0


class _Client(NamedTuple):
    """An accepted connection whose request is not complete yet."""

    deadline: float
    received: bytearray


class LivenessServer:
    """Replies with `handler(message)` to each message that carries this server's token."""

    def __init__(self, host: str, handler: Callable[[Message], Message]) -> None:
        self._handler = handler
        self._listener = socket.create_server((host, 0), family=address_family(host), backlog=256)
        self._listener.setblocking(False)
        self.address: Address = self._listener.getsockname()[:2]
        self.token = os.urandom(16).hex()
        threading.Thread(target=self._serve, name="instep-liveness", daemon=True).start()

    def _serve(self) -> None:
        """Serve all clients side by side, so that idle connections, as from a port scanner, hold up no rank."""
        with selectors.PollSelector() as selector, contextlib.suppress(ValueError):  # the listener may be closed
            selector.register(self._listener, selectors.EVENT_READ)
            clients: dict[socket.socket, _Client] = {}  # the oldest first
            while self._listener.fileno() >= 0:
                ready = {key.fileobj for key, _ in selector.select(0.1 if clients else None)}
                for connection, client in list(clients.items()):
                    is_done = connection in ready and self._read(connection, client.received)
                    if is_done or time.monotonic() >= client.deadline or len(clients) > _MAX_CLIENTS:
                        selector.unregister(connection)
                        connection.close()
                        del clients[connection]
                if self._listener in ready and (accepted := self._accept()):
                    clients[accepted] = _Client(time.monotonic() + _CLIENT_TIMEOUT_S, bytearray())
                    selector.register(accepted, selectors.EVENT_READ)
            for connection in clients:
                connection.close()

    def _accept(self) -> socket.socket | None:
        try:
            connection, _ = self._listener.accept()
        except OSError:
            time.sleep(0.01)  # closed, out of descriptors, or the client gave up
            return None
        connection.setblocking(False)
        return connection

    def _read(self, connection: socket.socket, received: bytearray) -> bool:
        """Read what has arrived, and reply if the request is complete. Return whether to close the connection."""
        with contextlib.suppress(OSError, ValueError, RecursionError):
            chunk = connection.recv(_MAX_MESSAGE_BYTES - len(received))
            received += chunk
            if chunk and not received.endswith(b"\n"):
                return False
            token, _, text = received.partition(b" ")
            if hmac.compare_digest(token, self.token.encode()):
                connection.sendall(json.dumps(self._handler(json.loads(text))).encode())
        return True

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # wakes the thread
        self._listener.close()

    def close_in_forked_child(self) -> None:
        """Close this process's descriptor only, so that the parent goes on listening."""
        self._listener.close()


def query(peers: Mapping[int, Endpoint], message: Message, seconds: float) -> dict[int, Message]:
    """Send `message` to all peers at once, and return their replies by rank.

    A peer that refuses the connection maps to `REFUSED`. One that does not reply within `seconds` is left out.
    """
    return dict(_replies(peers, json.dumps(message), time.monotonic() + seconds))


def _replies(peers: Mapping[int, Endpoint], text: str, deadline: float) -> Iterable[tuple[int, Message]]:
    with contextlib.ExitStack() as stack:
        selector = stack.enter_context(selectors.DefaultSelector())
        for rank, ((host, port), _) in peers.items():
            with contextlib.suppress(OSError):
                connection = stack.enter_context(socket.socket(address_family(host)))
                connection.setblocking(False)
                outcome = connection.connect_ex((host, port))
                if outcome == errno.ECONNREFUSED:
                    yield rank, REFUSED
                elif outcome in (0, errno.EINPROGRESS, errno.EWOULDBLOCK):
                    selector.register(connection, selectors.EVENT_WRITE, (rank, connection, bytearray()))
        while selector.get_map() and (remaining := deadline - time.monotonic()) > 0:
            for key, _ in selector.select(remaining):
                rank, connection, received = key.data
                selector.unregister(connection)
                try:
                    if key.events == selectors.EVENT_WRITE:
                        if code := connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                            raise OSError(code, os.strerror(code))
                        connection.sendall(f"{peers[rank][1]} {text}\n".encode())
                    elif chunk := connection.recv(_MAX_MESSAGE_BYTES):
                        received += chunk
                    else:
                        yield rank, json.loads(received)
                        continue
                    selector.register(connection, selectors.EVENT_READ, key.data)
                except (ConnectionRefusedError, BrokenPipeError):  # on macOS, a refusal may show as a broken pipe
                    yield rank, REFUSED
                except (OSError, ValueError):
                    pass

"""Lets ranks ask after each other when a wait goes wrong.

Each rank has a daemon thread that sleeps until it is asked, so nothing runs while all is well. The store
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
from typing import Any, NamedTuple

from instep._transport.peers.address import family

Message = dict[str, Any]
Address = tuple[str, int]
REFUSED: Message = {"refused": True}
_LONGEST_MESSAGE = 1 << 16
MOST_CLIENTS, CLIENT_S = 64, 2.0


class _Client(NamedTuple):
    deadline: float
    received: bytearray


class Responder:
    """Answers each message that carries this job's token with `answer(message)`."""

    def __init__(self, host: str, answer: Callable[[Message], Message]) -> None:
        self._answer = answer
        self._listener = socket.create_server((host, 0), family=family(host), backlog=256)
        self._listener.setblocking(False)
        self.address: Address = self._listener.getsockname()[:2]
        self.token = os.urandom(16).hex()
        threading.Thread(target=self._serve, name="instep-watch", daemon=True).start()

    def _serve(self) -> None:
        """Serve all clients side by side, so that idle connections, as from a port scanner, hold up no rank."""
        with selectors.PollSelector() as selector, contextlib.suppress(ValueError):  # it may be closed already
            selector.register(self._listener, selectors.EVENT_READ)
            clients: dict[socket.socket, _Client] = {}  # the oldest first
            while self._listener.fileno() >= 0:
                ready = {key.fileobj for key, _ in selector.select(0.1 if clients else None)}
                for line in list(clients):
                    is_done = line in ready and self._read(line, clients[line].received)
                    if is_done or time.monotonic() >= clients[line].deadline or len(clients) > MOST_CLIENTS:
                        selector.unregister(line)
                        line.close()
                        del clients[line]
                if self._listener in ready and (line := self._accept()):
                    clients[line] = _Client(time.monotonic() + CLIENT_S, bytearray())
                    selector.register(line, selectors.EVENT_READ)
            for line in clients:
                line.close()

    def _accept(self) -> Any:
        try:
            line, _ = self._listener.accept()
        except OSError:
            time.sleep(0.01)  # closed, out of descriptors, or the caller gave up
            return None
        line.setblocking(False)
        return line

    def _read(self, line: socket.socket, received: bytearray) -> bool:
        """Take what has come, answer a whole message, and say whether the client is done with."""
        with contextlib.suppress(OSError, ValueError, RecursionError):
            received += (part := line.recv(_LONGEST_MESSAGE - len(received)))
            if part and not received.endswith(b"\n"):
                return False
            token, _, text = received.partition(b" ")
            if hmac.compare_digest(token, self.token.encode()):
                line.sendall(json.dumps(self._answer(json.loads(text))).encode())
        return True

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # wakes the thread
        self._listener.close()

    def disown(self) -> None:
        """Let go of the port in a forked child, without closing it for the parent."""
        self._listener.close()


def ask(peers: Mapping[int, tuple[Address, str]], message: Message, seconds: float) -> dict[int, Message]:
    """Send `message` to all peers at once. A dead one maps to REFUSED; a silent one is left out."""
    return dict(_replies(peers, json.dumps(message), time.monotonic() + seconds))


def _replies(peers: Mapping[int, tuple[Address, str]], text: str, deadline: float) -> Iterable[tuple[int, Message]]:
    with contextlib.ExitStack() as stack:
        selector = stack.enter_context(selectors.DefaultSelector())
        for rank, ((host, port), _) in peers.items():
            with contextlib.suppress(OSError):
                line = stack.enter_context(socket.socket(family(host)))
                line.setblocking(False)
                outcome = line.connect_ex((host, port))
                if outcome == errno.ECONNREFUSED:
                    yield rank, REFUSED
                elif outcome in (0, errno.EINPROGRESS, errno.EWOULDBLOCK):
                    selector.register(line, selectors.EVENT_WRITE, (rank, line, bytearray()))
        while selector.get_map() and (left := deadline - time.monotonic()) > 0:
            for key, _ in selector.select(left):
                rank, line, received = key.data
                selector.unregister(line)
                try:
                    if key.events == selectors.EVENT_WRITE:
                        if failure := line.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                            raise OSError(failure, os.strerror(failure))
                        line.sendall(f"{peers[rank][1]} {text}\n".encode())
                    elif part := line.recv(_LONGEST_MESSAGE):
                        received += part
                    else:
                        yield rank, json.loads(received)
                        continue
                    selector.register(line, selectors.EVENT_READ, key.data)
                except (ConnectionRefusedError, BrokenPipeError):  # on macOS, a refusal may show as the second
                    yield rank, REFUSED
                except (OSError, ValueError):
                    pass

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

from instep._transport.peers.address import family

Message = dict[str, Any]
Address = tuple[str, int]
REFUSED: Message = {"refused": True}
_LONGEST_MESSAGE = 1 << 16


class Responder:
    """Answers each message that carries this job's token with `answer(message)`."""

    def __init__(self, host: str, answer: Callable[[Message], Message]) -> None:
        self._answer = answer
        self._listener = socket.create_server((host, 0), family=family(host), backlog=256)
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

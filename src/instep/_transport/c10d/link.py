"""The connections to the other ranks: Gloo, and for an accelerator the library that the user chose for it.

The groups are private. On the user's own group, a bucket could pair with a collective that the
user calls inside backward, and both would be wrong with no error.
"""

from __future__ import annotations

import ctypes
import functools
import sys
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from instep._torch.distributed import QUIET_WATCHDOG, Library, collectives_so_far, libraries_of
from instep._transport.c10d.communicator import Communicator, UsersGroup
from instep._transport.c10d.gloo import Gloo
from instep._transport.default_group import warn_if_started_for_cpu
from instep._transport.peers.rendezvous import Rendezvous
from instep._transport.peers.waiting import Waiter
from instep._utils.background import ends_within, in_background
from instep._utils.errors import InstepError, first_line
from instep._utils.launchers import variables_set


def _done(future: torch.futures.Future[Any]) -> threading.Event:
    done = threading.Event()
    future.add_done_callback(lambda _: done.set())
    return done


class Link:
    def __init__(
        self, group: dist.ProcessGroup, names: list[int], host: str, meeting: Rendezvous, waiter: Waiter
    ) -> None:
        self.waiter = waiter
        self.gloo = Gloo(group.rank(), len(names), host, meeting, waiter)
        self._rank, self._names = group.rank(), names
        self._meeting, self._users_group = meeting, weakref.ref(group)
        self._libraries = libraries_of(group)
        self._sum_options = dist.AllreduceOptions()
        self._communicator: Communicator | None = None
        self._host_waits = False
        self._on_spoiled_weights: Callable[[InstepError], None] = lambda error: None

    def wait_on_the_host(self) -> None:
        """Have the host wait for each result on an accelerator, so that nothing uses that of an aborted collective."""
        assert self._communicator is None
        self._host_waits = True

    def carrier(self, device: torch.device) -> Gloo | Communicator:
        if device.type == "cpu":
            return self.gloo
        if device.type not in self._libraries:
            raise InstepError(
                f"the process group has no backend for tensors on {device}.\nName one for {device.type!r} in "
                "torch.distributed.init_process_group, or let instep.replicate start the group."
            )
        if self._libraries[device.type].name == "gloo":
            warn_if_started_for_cpu(self._users_group(), device)
            return self.gloo
        if self._communicator is None:  # all ranks come here together, and torch allows one kind of accelerator
            library = self._libraries[device.type]
            backend = self._connect(library, device)
            users = UsersGroup(library, self.users_collectives)
            self._communicator = Communicator(
                backend, device, self.waiter, users, self._on_spoiled_weights, self._host_waits
            )
        return self._communicator

    def _connect(self, library: Library, device: torch.device) -> Any:
        """Make the private backend. NCCL blocks until all ranks have come, so this runs on a thread of its own."""
        store, label = self._meeting.store_for(device.type), f"instep-{self._meeting.session}"

        def connect() -> Any:
            torch.accelerator.set_device_index(device.index)
            backend = library.make_private(store, self._rank, self._names, label, self.waiter.timeout, device)
            backend.allreduce([torch.zeros(1, dtype=torch.float32, device=device)], self._sum_options)
            return backend  # the first collective has made its connections

        self.waiter.check()
        with variables_set(QUIET_WATCHDOG):
            connecting = in_background(connect)
            self.waiter.wait_uncounted(functools.partial(ends_within, connecting))
        return self.waiter.call_library("waits", connecting.result)

    def library_name(self, device_type: str) -> str:
        return "gloo" if device_type == "cpu" else self._libraries[device_type].name

    def start_sum(self, flat: Tensor) -> Callable[[], None]:
        return self.carrier(flat.device).launch("allreduce", self._sum_options, [flat])

    def start_divided_sum(self, flat: Tensor, divisor: int) -> Callable[[], None]:
        return self.start_sum(flat if divisor == 1 else flat.mul_(1 / divisor))

    def count_bucket(self) -> None:
        """Let the other ranks see that this one is launching a planned bucket."""
        self.waiter.neighbours.begin("buckets")

    def buckets_owed(self) -> int:
        """Say how many more planned buckets another rank has launched. It answers even while its device is stuck."""
        neighbours = self.waiter.neighbours
        return max(0, neighbours.most_buckets() - neighbours.begun["buckets"])

    def wait_until_done(self, future: torch.futures.Future[Any]) -> None:
        """The ranks' timing decides whether this has to wait at all."""
        if not future.done():
            self.waiter.wait_uncounted(_done(future).wait)

    def follow(self, future: torch.futures.Future[Any], device: torch.device) -> Callable[[], Any]:
        """Gives the call that waits for the value of a future that depends on other ranks."""
        carrier = self.carrier(device)
        hold_up_stream = carrier.watch(future.wait, device) if isinstance(carrier, Communicator) else lambda: None

        def value() -> Any:
            self.waiter.wait(_done(future).wait)
            hold_up_stream()
            return future.wait()

        return value

    def users_collectives(self) -> int | None:
        """Say how many have been launched on the user's own group, if its backends count them."""
        return collectives_so_far(group) if (group := self._users_group()) is not None else None

    def wait_for_results(self) -> None:
        """Wait until the accelerator has the results of its collectives, or they are aborted."""
        if self._communicator is not None:
            self._communicator.wait_for_results()

    def note_step(self) -> None:
        """Note that the weights now depend on every collective so far."""
        if self._communicator is not None:
            self._communicator.note_step()

    def on_spoiled_weights(self, callback: Callable[[InstepError], None]) -> None:
        """Have `callback` called, on any thread, when weights depend on a collective that was aborted."""
        self._on_spoiled_weights = callback

    def close(self) -> None:
        """Free threads, sockets and memory. This does not wait for other ranks."""
        neighbours, communicator = self.waiter.neighbours, self._communicator
        error = getattr(sys, "last_value", None) or sys.exc_info()[1]
        cause = first_line(error) if isinstance(error, Exception | KeyboardInterrupt) else ""
        if communicator is not None and not communicator.finish(hurry=bool(cause)):
            neighbours.announce_own_end(cause)
        # After an error, any of the script's own collectives may be missing.
        neighbours.ended["users"] = -1 if cause else self.users_collectives() or 0
        neighbours.say_farewell(cause)
        if communicator is not None:
            # A library's `shutdown` may wait for all ranks. An abort harms none once its last bytes have left.
            deadline = time.monotonic() + 1
            while not (neighbours.verdict or neighbours.all_said_farewell()) and time.monotonic() < deadline:
                time.sleep(0.005)
            communicator.abort()
            communicator.free_backend()
        neighbours.close()
        self.gloo.close()

    def disown(self) -> None:
        """Let go in a forked child, and leave everything working for the parent."""
        self.waiter.neighbours.responder.disown()
        # A destructor would wait for threads that the child does not have.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

"""The connections to the other ranks: Gloo, and for an accelerator the library that the user chose for it.

The groups are private. On the user's own group, a bucket could pair with a collective that the
user calls inside backward, and both would be wrong with no error.
"""

from __future__ import annotations

import ctypes
import sys
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from instep._base.errors import InstepError, first_line
from instep._torch.distributed import collectives_so_far, libraries_of
from instep._transport.c10d.communicator import Communicator
from instep._transport.c10d.gloo import Gloo
from instep._transport.peers.rendezvous import Rendezvous
from instep._transport.peers.waiting import Waiter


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
        self.share = 1 / len(names)  # of each rank, taken before a sum so that half precision does not overflow
        self._rank, self._names = group.rank(), names
        self._meeting, self._users_group = meeting, weakref.ref(group)
        self._libraries = libraries_of(group)
        self._sum_options = dist.AllreduceOptions()
        self._communicator: Communicator | None = None
        self._on_spoiled_weights: Callable[[InstepError], None] = lambda error: None

    def carrier(self, device: torch.device) -> Gloo | Communicator:
        if device.type == "cpu":
            return self.gloo
        if device.type not in self._libraries:
            raise InstepError(
                f"the process group has no backend for tensors on {device}.\nName one for {device.type!r} in "
                "torch.distributed.init_process_group, or let instep.replicate start the group."
            )
        if self._libraries[device.type].name == "gloo":
            return self.gloo
        if self._communicator is None:  # all ranks come here together, and torch allows one kind of accelerator
            self.waiter.check()
            library, store = self._libraries[device.type], self._meeting.store_for(device.type)
            label = f"instep-{self._meeting.session}"
            backend = library.make_private(store, self._rank, self._names, label, self.waiter.timeout)
            self._communicator = Communicator(backend, device, self.waiter, self._on_spoiled_weights)
        return self._communicator

    def library_name(self, device_type: str) -> str:
        return "gloo" if device_type == "cpu" else self._libraries[device_type].name

    def start_sum(self, flat: Tensor) -> Callable[[], None]:
        return self.carrier(flat.device).launch("allreduce", self._sum_options, [flat])

    def count_bucket(self) -> None:
        """Let the other ranks see that this one is launching a planned bucket."""
        self.waiter.neighbours.begun["buckets"] += 1

    def buckets_owed(self) -> int:
        """How many more planned buckets another rank has launched. It answers even while its device is stuck."""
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
        """How many have been launched on the user's own group, if its backends count them."""
        return collectives_so_far(group) if (group := self._users_group()) is not None else None

    def use_users_group(self, device: torch.device) -> None:
        """Note that a hook or `Join` has collectives on the user's own group, which a failure must end too."""
        if isinstance(carrier := self.carrier(device), Communicator):
            carrier.also_abort(self._libraries[device.type].abort)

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
        neighbours.say_farewell(cause)
        if communicator is not None:
            # A library's `shutdown` may wait for all ranks. An abort harms none once its last bytes have left.
            deadline = time.monotonic() + 1
            while not (neighbours.verdict or neighbours.all_said_farewell()) and time.monotonic() < deadline:
                time.sleep(0.005)
            communicator.abort()
        neighbours.close()
        self.gloo.close()

    def disown(self) -> None:
        """In a forked child: let go, and leave everything working for the parent."""
        self.waiter.neighbours.responder.disown()
        # A destructor would wait for threads that the child does not have.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

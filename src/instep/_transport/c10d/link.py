"""A rank's connections to the other ranks: Gloo, and for an accelerator the backend that the user chose for it.

These are private groups. On the user's own group, a bucket could pair with a collective that the
user calls inside backward, and both would be wrong with no error.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from instep._torch.distributed import QUIET_NCCL_WATCHDOG, UserBackend, backends_of, count_collectives
from instep._transport.c10d.communicator import Communicator, UserGroup
from instep._transport.c10d.gloo import GlooGroups
from instep._transport.default_group import warn_if_started_for_cpu
from instep._transport.peers.rendezvous import Rendezvous
from instep._transport.peers.waiting import Waiter
from instep._utils.background import finishes_within, in_background
from instep._utils.errors import InstepError, first_line
from instep._utils.launchers import temporary_environment


def _done_event(future: torch.futures.Future[Any]) -> threading.Event:
    """Return an event that is set once the future is done. Unlike the future, it can be awaited with a timeout."""
    done = threading.Event()
    future.add_done_callback(lambda _: done.set())
    return done


class Link:
    """Owns the private groups that stand in for one process group, and picks the right one for each device."""

    def __init__(
        self, group: dist.ProcessGroup, global_ranks: list[int], host: str, rendezvous: Rendezvous, waiter: Waiter
    ) -> None:
        self.waiter = waiter
        self.gloo = GlooGroups(group.rank(), len(global_ranks), host, rendezvous, waiter)
        self._rank, self._global_ranks = group.rank(), global_ranks
        self._rendezvous, self._user_group = rendezvous, weakref.ref(group)
        self._user_backends = backends_of(group)
        self._sum_options = dist.AllreduceOptions()
        self._communicator: Communicator | None = None
        self._host_waits = False
        self._on_corrupted_weights: Callable[[InstepError], None] = lambda error: None

    def make_host_wait(self) -> None:
        """Make the host wait for each collective on an accelerator, so that nothing uses an aborted one's result."""
        assert self._communicator is None
        self._host_waits = True

    def group_for(self, device: torch.device) -> GlooGroups | Communicator:
        """Return the private group for tensors on this device. The first call for an accelerator is collective."""
        if device.type == "cpu":
            return self.gloo
        if device.type not in self._user_backends:
            raise InstepError(
                f"the process group has no backend for tensors on {device}.\nName one for {device.type!r} in "
                "torch.distributed.init_process_group, or let instep.replicate start the group."
            )
        if self._user_backends[device.type].name == "gloo":
            warn_if_started_for_cpu(self._user_group(), device)
            return self.gloo
        if self._communicator is None:  # all ranks come here together, and torch allows one kind of accelerator
            user_backend = self._user_backends[device.type]
            backend = self._connect(user_backend, device)
            user_group = UserGroup(user_backend, self.count_user_collectives)
            self._communicator = Communicator(
                backend, device, self.waiter, user_group, self._on_corrupted_weights, self._host_waits
            )
        return self._communicator

    def _connect(self, user_backend: UserBackend, device: torch.device) -> Any:
        """Make the private backend. NCCL blocks until all ranks have come, so this runs on a thread of its own."""
        store, label = self._rendezvous.store_for(device.type), f"instep-{self._rendezvous.session}"

        def connect() -> Any:
            torch.accelerator.set_device_index(device.index)
            backend = user_backend.make_private(
                store, self._rank, self._global_ranks, label, self.waiter.timeout, device
            )
            backend.allreduce([torch.zeros(1, dtype=torch.float32, device=device)], self._sum_options)
            return backend  # the first collective has made its connections

        self.waiter.raise_if_failed()
        with temporary_environment(QUIET_NCCL_WATCHDOG):
            connecting = in_background(connect)
            self.waiter.wait_uncounted(functools.partial(finishes_within, connecting))
        return self.waiter.call_backend("waits", connecting.result)

    def backend_name(self, device_type: str) -> str:
        return "gloo" if device_type == "cpu" else self._user_backends[device_type].name

    def start_sum(self, flat: Tensor) -> Callable[[], None]:
        """Start an all-reduce in place, and return the call that waits for it."""
        return self.group_for(flat.device).launch("allreduce", self._sum_options, [flat])

    def start_divided_sum(self, flat: Tensor, divisor: int) -> Callable[[], None]:
        """Like `start_sum`, but divide first, so that half precision does not overflow."""
        return self.start_sum(flat if divisor == 1 else flat.mul_(1 / divisor))

    def record_bucket_launch(self) -> None:
        """Let the other ranks see that this one is launching a planned bucket."""
        self.waiter.monitor.start("buckets")

    def forget_bucket_launch(self) -> None:
        self.waiter.monitor.started["buckets"] -= 1

    def buckets_behind(self) -> int:
        """Return how many more planned buckets than this rank any of its contacts has launched.

        A rank replies even while its device is stuck.
        """
        monitor = self.waiter.monitor
        return max(0, monitor.most_buckets_launched() - monitor.started["buckets"])

    def wait_until_done(self, future: torch.futures.Future[Any]) -> None:
        """Wait for a future that depends on other ranks."""
        if not future.done():  # this differs between the ranks, so the wait must not be counted
            self.waiter.wait_uncounted(_done_event(future).wait)

    def watch_future(self, future: torch.futures.Future[Any], device: torch.device) -> Callable[[], Any]:
        """Watch a future that depends on other ranks, like a collective. Return the call that waits for its value."""
        group = self.group_for(device)
        make_stream_wait = group.watch(future.wait, device) if isinstance(group, Communicator) else lambda: None

        def value() -> Any:
            self.waiter.wait(_done_event(future).wait)
            make_stream_wait()
            return future.wait()

        return value

    def count_user_collectives(self) -> int | None:
        """Return how many collectives were launched on the user's own group, or None if that is unknown."""
        return count_collectives(group) if (group := self._user_group()) is not None else None

    def wait_for_results(self) -> None:
        """Wait until the accelerator has the results of its collectives, or they are aborted."""
        if self._communicator is not None:
            self._communicator.wait_for_results()

    def mark_weight_update(self) -> None:
        """Record that the weights now depend on every collective so far."""
        if self._communicator is not None:
            self._communicator.mark_weight_update()

    @contextlib.contextmanager
    def bringing_no_model_state(self) -> Iterator[None]:
        """Surround collectives that bring gradients or a loss. Until a step, their abort leaves the weights good."""
        if (communicator := self._communicator) is not None:
            communicator.may_bring_model_state = False
        try:
            yield
        finally:
            if communicator is not None:
                communicator.may_bring_model_state = True

    def on_corrupted_weights(self, callback: Callable[[InstepError], None]) -> None:
        """Have `callback` called, on any thread, when weights depend on a collective that was aborted."""
        self._on_corrupted_weights = callback

    def close(self) -> None:
        """Free threads, sockets and memory. This does not wait for other ranks."""
        monitor, communicator = self.waiter.monitor, self._communicator
        error = getattr(sys, "last_value", None) or sys.exc_info()[1]
        cause = first_line(error) if isinstance(error, Exception | KeyboardInterrupt) else ""
        if communicator is not None and not communicator.finish(hurry=bool(cause)):
            monitor.announce_own_exit(cause)
        # After an error, any of the script's own collectives may be missing.
        monitor.finished["user_collectives"] = -1 if cause else self.count_user_collectives() or 0
        monitor.send_exit_notice(cause)
        if communicator is not None:
            # A backend's `shutdown` may wait for all ranks, so abort it, once the others have received its last bytes.
            deadline = time.monotonic() + 1
            while not (monitor.failure or monitor.all_neighbours_exited()) and time.monotonic() < deadline:
                time.sleep(0.005)
            communicator.abort()
            communicator.free_backend()
        monitor.close()
        self.gloo.close()

    def close_in_forked_child(self) -> None:
        """Give up the connections in a forked child, and leave them working for the parent."""
        self.waiter.monitor.server.close_in_forked_child()
        # Leak this object, since a destructor would wait for threads that the child does not have.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

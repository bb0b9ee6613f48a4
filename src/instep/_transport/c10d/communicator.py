"""Launches an accelerator's collectives, and runs the watchdog thread that aborts them when a rank is lost.

The host never waits for these collectives, so no `Waiter` would notice a peer that dies in the middle of one. The
device would spin, and the user's next `loss.item()` with it, until the communicator is aborted.
"""

from __future__ import annotations

import ctypes
import functools
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from instep._torch.device_events import DeviceEvent
from instep._torch.distributed import UserBackend
from instep._transport.peers.monitor import GroupFailure, timeout_failure
from instep._transport.peers.waiting import POLL_S, PROBE_EVERY_S, Waiter
from instep._utils.background import in_background
from instep._utils.errors import InstepError

# An abort can let a peer's kernel end on garbage. So once the group has failed, a result is trusted only if it
# comes within _TRUSTED_S, and no rank aborts before _ABORT_AFTER_S.
_TRUSTED_S, _ABORT_AFTER_S = 0.4, 1.0
_EVENT_POLL_S = 5e-5
_STUCK_AFTER_S = 3.0  # once a rank has gone, a stream that takes this long counts as waiting for it


class UserGroup(NamedTuple):
    """The group on which the script has collectives of its own, such as the sum of its loss."""

    backend: UserBackend
    count_collectives: Callable[[], int | None]


@dataclass
class _Collective:
    """A collective that has been launched."""

    number: int
    launched_at: float
    end: DeviceEvent | None = None  # set once a stream waits for the result, and so may use it

    def has_ended(self) -> bool:
        return self.end is not None and self.end.event.query()

    def ends_within(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not self.has_ended():
            if time.monotonic() >= deadline:
                return False
            time.sleep(_EVENT_POLL_S)
        return True


class Communicator:
    """Wraps a private backend, such as NCCL, and tracks its pending collectives."""

    def __init__(
        self,
        backend: Any,
        device: torch.device,
        waiter: Waiter,
        user_group: UserGroup,
        on_corrupted_weights: Callable[[InstepError], None],
        host_waits: bool,
    ) -> None:
        self._backend, self._device, self._host_waits = backend, device, host_waits
        self._waiter, self._monitor = waiter, waiter.monitor
        self._on_corrupted_weights = on_corrupted_weights
        self._user_group = user_group
        self._user_collectives_ended = -1  # how many of the script's collectives are known to have ended
        self._pending: deque[_Collective] = deque()  # not known to have ended
        self._last_launch = time.monotonic()
        self._pending_lock, self._abort_lock = threading.Lock(), threading.RLock()
        self._aborted = threading.Event()
        # The number of the last collective that the weights depend on. Until an optimizer has stepped, they may
        # depend on any, since the script may update them by hand.
        self._last_in_weights: float = math.inf
        self.may_bring_model_state = True  # whether a result other than an all-reduce's may go into weights or buffers
        self._has_run_all_to_all = False
        self._thread_to_interrupt: int | None = threading.get_ident()  # the user's, until it knows of the failure
        waiter.call_before_raising(self.abort)
        threading.Thread(target=self._run_watchdog, name="instep-device", daemon=True).start()

    def launch(self, method: str, options: Any, *tensors: Any) -> Callable[[], None]:
        """Start a collective, on the backend's stream and after the work of the current stream.

        Return a call that makes the stream which is then current wait for the result.
        """
        if method == "alltoall_base" and not self._has_run_all_to_all:
            self._make_room_for_connections()
        collective = self._add_pending()
        if method != "allreduce" and self.may_bring_model_state:
            self._last_in_weights = max(self._last_in_weights, collective.number)
        work = self._waiter.call_backend("collectives", getattr(self._backend, method), *tensors, options)
        device = (tensors[0][0] if isinstance(tensors[0], list) else tensors[0]).device
        return functools.partial(self._make_stream_wait, collective, work.wait, device)

    def watch(self, wait: Callable[[], object], device: torch.device) -> Callable[[], None]:
        """Like `launch`, for a collective that somebody else has launched."""
        collective = self._add_pending()
        return functools.partial(self._make_stream_wait, collective, wait, device)

    def mark_weight_update(self) -> None:
        """Record that the weights now depend on every collective so far."""
        self._last_in_weights = self._monitor.started["collectives"]

    def _make_room_for_connections(self) -> None:
        """Give the memory that torch has cached back to the device, before the first all-to-all.

        NCCL connects each pair of ranks only then, with buffers from outside torch's allocator. That is after a
        backward pass, whose activations may have left all free memory in torch's cache.
        """
        self._has_run_all_to_all = True
        if empty_cache := getattr(torch.get_device_module(self._device), "empty_cache", None):
            empty_cache()

    def _add_pending(self) -> _Collective:
        """Record a collective that is about to be launched, and forget those that have ended."""
        self._waiter.raise_if_failed()
        self._oldest_pending()
        self._last_launch = time.monotonic()
        self._pending.append(_Collective(self._monitor.start("collectives"), self._last_launch))
        return self._pending[-1]

    def _make_stream_wait(self, collective: _Collective, wait: Callable[[], object], device: torch.device) -> None:
        self._waiter.call_backend("collectives", wait)
        collective.end = DeviceEvent(device)
        if self._host_waits:
            self._waiter.wait_uncounted(collective.ends_within)
        self._waiter.raise_if_failed()  # afterwards, or an abort just now would go unnoticed

    def _oldest_pending(self) -> _Collective | None:
        """Forget the collectives that have ended, and return the oldest of the rest.

        This queries the device. The watchdog calls it only on suspicion, since that would break a graph's capture.
        """
        with self._pending_lock:
            while self._pending and self._pending[0].has_ended():
                self._monitor.finished["collectives"] = self._pending.popleft().number
            return self._pending[0] if self._pending else None

    # The watchdog

    def _run_watchdog(self) -> None:
        torch.accelerator.set_device_index(self._device.index)  # or a query might open a context on device 0
        next_check = 0.0
        while not self._aborted.wait(POLL_S):
            if self._monitor.failure is None and time.monotonic() >= next_check:
                next_check = time.monotonic() + PROBE_EVERY_S
                if failure := self._check_own_collectives() or self._check_user_collectives():
                    self._monitor.announce(failure)
            if self._monitor.failure is not None:
                self._abort()

    def _check_own_collectives(self) -> GroupFailure | None:
        """Return a failure if one of instep's collectives waits for a dead rank, or has timed out."""
        monitor, timeout, pending = self._monitor, self._waiter.timeout, list(self._pending)
        age = time.monotonic() - pending[0].launched_at if pending else 0
        if age < PROBE_EVERY_S:
            return None
        is_suspect = age >= timeout or monitor.find_dead(monitor.awaited("collectives"))
        if not is_suspect or (stuck := self._oldest_pending()) is None:
            return None
        if dead := monitor.find_dead(monitor.awaited("collectives")):
            return dead if self._oldest_pending() is stuck else None
        if time.monotonic() - stuck.launched_at < timeout:
            return None
        awaited = monitor.awaited("collectives", None if stuck.end is None else stuck.number)
        # A collective that no stream waits for yet may well have ended, so it fails only if a rank is absent.
        failure = monitor.search(awaited, timeout) or (timeout_failure(timeout, awaited, None) if stuck.end else None)
        return failure if self._oldest_pending() is stuck else None

    def _check_user_collectives(self) -> GroupFailure | None:
        """Return a failure if one of the script's own collectives blocks the device, because a rank has gone."""
        count = self._user_group.count_collectives()
        is_training = time.monotonic() - self._last_launch < PROBE_EVERY_S
        if is_training or (count is not None and count <= self._user_collectives_ended):
            return None
        if not (dead := self._monitor.find_dead(self._monitor.awaited("user_collectives", count or 0))):
            return None
        now, deadline = DeviceEvent(self._device), time.monotonic() + _STUCK_AFTER_S
        while not now.event.query():
            if time.monotonic() >= deadline or self._monitor.failure:
                return dead
            time.sleep(0.01)
        self._user_collectives_ended = count or 0
        return None

    # Finishing and aborting

    def wait_for_results(self) -> None:
        """Wait until the collectives that a stream waits for have ended, or have been aborted.

        This is for a host that is about to wait for the device with the GIL held, which would stop the watchdog.
        """
        awaited = [collective for collective in list(self._pending) if collective.end]
        while awaited and not self._aborted.is_set() and not awaited[-1].has_ended():
            time.sleep(0.001)
        with self._abort_lock:  # an abort that has begun must first report what it corrupts
            pass

    def finish(self, hurry: bool) -> bool:
        """Wait for the pending collectives when the group closes, and return whether all have ended."""
        self._thread_to_interrupt = None
        deadline = time.monotonic() + (_ABORT_AFTER_S if hurry else math.inf)  # the watchdog ends a long wait
        while (oldest := self._oldest_pending()) and oldest.end and not self._monitor.failure:
            if time.monotonic() >= deadline:
                break
            time.sleep(0.005)
        return oldest is None

    def abort(self) -> None:
        """Abort all collectives. This is for the thread that is about to raise the failure, or to close the group."""
        self._thread_to_interrupt = None
        self._abort()

    def free_backend(self) -> None:
        """Destroy the backend, after `abort`. Left to the garbage collector, that would happen in some later step."""
        self._backend = None

    def _abort(self) -> None:
        with self._abort_lock:
            if self._aborted.is_set():
                return
            self._aborted.set()
            failure = self._monitor.failure
            try:
                if failure is not None:
                    self._report_corrupted_results(failure)
            finally:
                user_backends = self._user_group.backend.backends_waiting_for(failure.ranks) if failure else []
                backends = [self._backend, *user_backends]
                # An abort waits for its kernels, which may be queued behind another backend's. So all run at once.
                aborts = [in_background(functools.partial(self._abort_one, backend)) for backend in backends]
                for abort in aborts:
                    abort.result()

    def _abort_one(self, backend: Any) -> None:
        torch.accelerator.set_device_index(self._device.index)
        backend.abort()

    def _report_corrupted_results(self, failure: GroupFailure) -> None:
        """Keep the script from trusting results after the coming abort.

        The abort sets the device running again, on sums that were never made. So this reports weights that depend on
        such a sum, and interrupts the user's thread if the device is stuck.
        """
        now = DeviceEvent(self._device)  # behind the script's own collectives too
        time.sleep(_TRUSTED_S)
        corrupted = [each.number for each in list(self._pending) if each.end and not each.has_ended()]
        is_stuck = bool(corrupted) or not now.event.query()
        time.sleep(_ABORT_AFTER_S - _TRUSTED_S)
        if self._host_waits:
            # The host raises the failure before it uses a result, unless the collective is the script's own.
            corrupted, is_stuck = [], is_stuck and self._user_group.count_collectives() != 0
        if corrupted and corrupted[0] <= self._last_in_weights:
            self._on_corrupted_weights(failure.error())
        if is_stuck and (thread := self._thread_to_interrupt) is not None:
            _raise_in(thread, failure.error())


def _raise_in(thread: int, error: InstepError) -> None:
    """Raise the error in another thread, as Ctrl-C does.

    The thread is usually in `item()` or `torch.save`, about to get a corrupted value.
    """

    class AsyncError(InstepError):
        """Python can send a thread only an exception class. Instantiating this one returns the error."""

        def __new__(cls) -> Any:
            return error

    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(AsyncError))

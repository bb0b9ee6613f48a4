"""An accelerator's collectives, and the thread that watches them.

The host never waits for these, so no waiter would notice a peer that dies in the middle of one. The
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

from instep._torch.distributed import Library
from instep._transport.peers import patience
from instep._transport.peers.neighbours import Verdict, gave_up
from instep._transport.peers.waiting import Waiter
from instep._utils.background import in_background
from instep._utils.device_events import DeviceEvent
from instep._utils.errors import InstepError

# An abort can let a peer's kernel end on garbage. So after a verdict, a result counts only if it
# comes within the first time, and no rank aborts before the second.
_TRUSTED_S, _ABORT_AFTER_S = 0.4, 1.0
_POLL_S = 5e-5
_STUCK_AFTER_S = 3.0  # once a rank has gone, a stream that takes this long counts as waiting for it


class UsersGroup(NamedTuple):
    """The group on which the script has collectives of its own, such as the sum of its loss."""

    library: Library
    count_collectives: Callable[[], int | None]


@dataclass
class _Collective:
    number: int
    launched_at: float
    end: DeviceEvent | None = None  # there once a stream waits for the result, and so may use it

    def has_ended(self) -> bool:
        return self.end is not None and self.end.event.query()

    def ends_within(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not self.has_ended():
            if time.monotonic() >= deadline:
                return False
            time.sleep(_POLL_S)
        return True


class Communicator:
    def __init__(
        self,
        backend: Any,
        device: torch.device,
        waiter: Waiter,
        users: UsersGroup,
        on_spoiled_weights: Callable[[InstepError], None],
        host_waits: bool,
    ) -> None:
        self._backend, self._device, self._host_waits = backend, device, host_waits
        self._waiter, self._neighbours = waiter, waiter.neighbours
        self._on_spoiled_weights = on_spoiled_weights
        self._users = users
        self._users_ended = -1  # how many of the script's collectives are known to have ended
        self._open: deque[_Collective] = deque()  # not known to have ended
        self._last_launch = time.monotonic()
        self._pruning, self._aborting = threading.Lock(), threading.RLock()
        self._aborted = threading.Event()
        # The last collective that the weights depend on. Until an optimizer steps, any may be: they can be set by hand.
        self._in_weights: float = math.inf
        self._uninformed: int | None = threading.get_ident()  # the user's thread, until it has been given the verdict
        waiter.call_before_raising(self.abort)
        threading.Thread(target=self._keep_watch, name="instep-device", daemon=True).start()

    def launch(self, method: str, options: Any, *tensors: Any) -> Callable[[], None]:
        """Start a collective.

        The library's stream waits for the current one. The returned call makes the then current one wait for it.
        """
        collective = self._begin()
        if method != "allreduce":  # these bring weights, buffers and batch statistics
            self._in_weights = max(self._in_weights, collective.number)
        work = self._waiter.call_library("collectives", getattr(self._backend, method), *tensors, options)
        device = (tensors[0][0] if isinstance(tensors[0], list) else tensors[0]).device
        return functools.partial(self._use, collective, work.wait, device)

    def watch(self, wait: Callable[[], object], device: torch.device) -> Callable[[], None]:
        """Do as `launch`, for a collective that somebody else has launched."""
        collective = self._begin()
        return functools.partial(self._use, collective, wait, device)

    def note_step(self) -> None:
        self._in_weights = self._neighbours.begun["collectives"]

    def _begin(self) -> _Collective:
        self._waiter.check()
        self._first_open()
        self._last_launch = time.monotonic()
        self._open.append(_Collective(self._neighbours.begin("collectives"), self._last_launch))
        return self._open[-1]

    def _use(self, collective: _Collective, wait: Callable[[], object], device: torch.device) -> None:
        self._waiter.call_library("collectives", wait)
        collective.end = DeviceEvent(device)
        if self._host_waits:
            self._waiter.wait_uncounted(collective.ends_within)
        self._waiter.check()  # afterwards, or an abort just now would go unnoticed

    def _first_open(self) -> _Collective | None:
        """This asks the device, which another thread must not do lightly: it would spoil the capture of a graph."""
        with self._pruning:
            while self._open and self._open[0].has_ended():
                self._neighbours.ended["collectives"] = self._open.popleft().number
            return self._open[0] if self._open else None

    def _keep_watch(self) -> None:
        torch.accelerator.set_device_index(self._device.index)  # or a query might open a context on device 0
        next_look = 0.0
        while not self._aborted.wait(patience.SLICE_S):
            if self._neighbours.verdict is None and time.monotonic() >= next_look:
                next_look = time.monotonic() + patience.PROBE_EVERY_S
                if verdict := self._look_at_own() or self._look_at_users():
                    self._neighbours.announce(verdict)
            if self._neighbours.verdict is not None:
                self._abort()

    def _look_at_own(self) -> Verdict | None:
        neighbours, timeout, known = self._neighbours, self._waiter.timeout, list(self._open)
        age = time.monotonic() - known[0].launched_at if known else 0
        if age < patience.PROBE_EVERY_S:
            return None
        is_suspect = age >= timeout or neighbours.find_dead(neighbours.need("collectives"))
        if not is_suspect or (stuck := self._first_open()) is None:
            return None
        if dead := neighbours.find_dead(neighbours.need("collectives")):
            return dead if self._first_open() is stuck else None
        if time.monotonic() - stuck.launched_at < timeout:
            return None
        need = neighbours.need("collectives", None if stuck.end is None else stuck.number)
        # One that no stream waits for yet may well have ended, so only an absent rank counts against it.
        verdict = neighbours.search(need, timeout) or (gave_up(timeout, need, None) if stuck.end else None)
        return verdict if self._first_open() is stuck else None

    def _look_at_users(self) -> Verdict | None:
        """Find a rank that has gone, and for which a collective of the script's own holds up the device."""
        count = self._users.count_collectives()
        is_training = time.monotonic() - self._last_launch < patience.PROBE_EVERY_S
        if is_training or (count is not None and count <= self._users_ended):
            return None
        if not (dead := self._neighbours.find_dead(self._neighbours.need("users", count or 0))):
            return None
        now, deadline = DeviceEvent(self._device), time.monotonic() + _STUCK_AFTER_S
        while not now.event.query():
            if time.monotonic() >= deadline or self._neighbours.verdict:
                return dead
            time.sleep(0.01)
        self._users_ended = count or 0
        return None

    def wait_for_results(self) -> None:
        """Wait for the open collectives.

        This is for a host that is about to wait for the device with the GIL held, which would stop the watch.
        """
        awaited = [each for each in list(self._open) if each.end]
        while awaited and not self._aborted.is_set() and not awaited[-1].has_ended():
            time.sleep(0.001)
        with self._aborting:  # an abort that has begun must first say what it spoils
            pass

    def finish(self, hurry: bool) -> bool:
        """Wait for the open collectives when the group closes, and say whether all have ended."""
        self._uninformed = None
        deadline = time.monotonic() + (_ABORT_AFTER_S if hurry else math.inf)  # the watch bounds it
        while (first := self._first_open()) and first.end and not self._neighbours.verdict:
            if time.monotonic() >= deadline:
                break
            time.sleep(0.005)
        return first is None

    def abort(self) -> None:
        """Abort all collectives. This is for the thread that is about to raise the verdict, or to close the group."""
        self._uninformed = None
        self._abort()

    def free_backend(self) -> None:
        """Call this after `abort`. Left to the garbage collector, the destructor would run in some later step."""
        self._backend = None

    def _abort(self) -> None:
        with self._aborting:
            if self._aborted.is_set():
                return
            self._aborted.set()
            verdict = self._neighbours.verdict
            try:
                if verdict is not None:
                    self._warn_of_spoiled_results(verdict)
            finally:
                users = self._users.library.backends_waiting_for(verdict.ranks) if verdict else []
                # An abort waits for its kernels, which may be queued behind another backend's. So all run at once.
                aborts = [in_background(functools.partial(self._abort_one, each)) for each in [self._backend, *users]]
                for abort in aborts:
                    abort.result()

    def _abort_one(self, backend: Any) -> None:
        torch.accelerator.set_device_index(self._device.index)
        backend.abort()

    def _warn_of_spoiled_results(self, verdict: Verdict) -> None:
        """The abort sets the device running again, on sums that were never made."""
        now = DeviceEvent(self._device)  # behind the script's own collectives too
        time.sleep(_TRUSTED_S)
        spoiled = [each.number for each in list(self._open) if each.end and not each.has_ended()]
        is_stuck = bool(spoiled) or not now.event.query()
        time.sleep(_ABORT_AFTER_S - _TRUSTED_S)
        if self._host_waits:  # it gets the verdict before it uses a result, unless the collective is the script's own
            spoiled, is_stuck = [], is_stuck and self._users.count_collectives() != 0
        if spoiled and spoiled[0] <= self._in_weights:
            self._on_spoiled_weights(verdict.error())
        if is_stuck and (thread := self._uninformed) is not None:
            _raise_in(thread, verdict.error())


def _raise_in(thread: int, error: InstepError) -> None:
    """Raise the error in another thread, as Ctrl-C does.

    The thread is usually in `item()` or `torch.save`, about to get a spoiled value.
    """

    class Carrier(InstepError):
        """Python can send a thread only a class, which it then calls."""

        def __new__(cls) -> Any:
            return error

    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(Carrier))

"""A file in /dev/shm that all ranks map, and a barrier that lives in it."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import os
import time
from collections.abc import Callable

_SEMAPHORE_BYTES = 128  # more than any libc's sem_t, and a cache line of its own
_MARK_BYTES = 64
_SPIN_S = 0.002
_PATH = "/dev/shm/instep-{}"


def unlink(session: str) -> None:
    """Remove the file's name. The processes that have mapped the file keep its memory."""
    with contextlib.suppress(OSError):
        os.unlink(_PATH.format(session))


class _Timespec(ctypes.Structure):
    """C's `struct timespec`."""

    _fields_ = (("seconds", ctypes.c_long), ("nanoseconds", ctypes.c_long))


class Segment:
    """The mapped file. It holds a semaphore and a mark for each rank, and then the `payload`.

    Each rank creates or opens the file, and writes its mark. A file with all marks proves that the ranks share a host.
    The barrier is made of POSIX semaphores, which order memory accesses on every processor. With `spins`, a rank
    busy-waits for a moment before it sleeps.
    """

    def __init__(self, session: str, rank: int, world_size: int, payload_bytes: int, spins: bool) -> None:
        self._world_size = world_size
        self._mark = session.encode().ljust(_MARK_BYTES)
        self._marks_at = world_size * _SEMAPHORE_BYTES
        header = -(-world_size * (_SEMAPHORE_BYTES + _MARK_BYTES) // mmap.PAGESIZE) * mmap.PAGESIZE
        descriptor = os.open(_PATH.format(session), os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            # Without this, a full /dev/shm would show as SIGBUS in the middle of training.
            os.posix_fallocate(descriptor, 0, header + payload_bytes)
            self._memory = mmap.mmap(descriptor, header + payload_bytes)
        finally:
            os.close(descriptor)
        self.payload = memoryview(self._memory)[header:]

        base = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        semaphores = [ctypes.c_void_p(base + index * _SEMAPHORE_BYTES) for index in range(world_size)]
        self._own = semaphores.pop(rank)
        self._others = semaphores
        holding_gil, releasing_gil = ctypes.PyDLL(None), ctypes.CDLL(None)
        self._post = holding_gil.sem_post
        self._timed_wait = releasing_gil.sem_timedwait
        self._try_wait: Callable[[], int] = functools.partial(holding_gil.sem_trywait, self._own)
        self._missing_posts = 0
        self._spins = spins
        if holding_gil.sem_init(self._own, 1, 0):
            raise OSError("this system has no semaphores that processes can share")
        start = self._marks_at + rank * _MARK_BYTES
        self._memory[start : start + _MARK_BYTES] = self._mark

    def has_all_ranks(self) -> bool:
        marks = self._memory[self._marks_at : self._marks_at + self._world_size * _MARK_BYTES]
        return marks == self._mark * self._world_size

    def arrive(self) -> None:
        """Enter the barrier, by posting every other rank's semaphore.

        A fast rank's post for the next barrier may count for this one. That is sound, since that
        rank could only pass this barrier once all had arrived.
        """
        for semaphore in self._others:
            self._post(semaphore)
        self._missing_posts += self._world_size - 1

    def all_arrived(self, seconds: float) -> bool:
        """Wait for the other ranks' posts, and return False if none comes for `seconds`."""
        spin_until = time.perf_counter() + _SPIN_S if self._spins else 0
        while self._missing_posts:
            if self._try_wait() == 0:
                self._missing_posts -= 1
            elif time.perf_counter() < spin_until:
                os.sched_yield()  # to a DataLoader's worker, for which the late rank may be waiting
            else:
                whole, fraction = divmod(time.time() + seconds, 1)
                if self._timed_wait(self._own, ctypes.byref(_Timespec(int(whole), int(fraction * 1e9)))):
                    return False
                self._missing_posts -= 1
        return True

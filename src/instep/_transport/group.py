"""The transport on `torch.distributed`: Gloo, and NCCL for CUDA tensors if the user chose it.

The groups are private. On the user's own group, a bucket could pair with a collective that the
user calls inside backward, and both would be wrong with no error.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from instep._errors import InstepError
from instep._torch import distributed as torch_distributed
from instep._transport import buckets, packing
from instep._transport.base import Averager, Bucket, Transport
from instep._transport.rendezvous import Rendezvous
from instep._transport.waiting import Attempt, LinkError, Waiter

# The waiter bounds each wait. Gloo's own timeout would close the connections and name nobody.
_NEVER = timedelta(days=20)
_PACK_BYTES = {"cpu": 4 << 20, "cuda": 32 << 20}
_PACKS_IN_FLIGHT = 8
_TEAM_SIZE = 8


def teams_of(rank: int, size: int) -> list[range]:
    """This rank's teams in a tree, lowest first. The first member of each also joins the team above.

    Gloo passes even one word round a ring of all ranks, twice. Up and down a tree is far shorter.
    """
    teams, stride = [], 1
    while stride < size and rank % stride == 0:
        span = stride * _TEAM_SIZE
        teams.append(range(rank - rank % span, min(rank - rank % span + span, size), stride))
        stride = span
    return [team for team in teams if len(team) > 1]


def header_route(rank: int, size: int) -> list[range]:
    """The teams in which this rank combines a header, in turn: up to the top, and down again."""
    teams = teams_of(rank, size)
    return teams + [team for team in reversed(teams) if team.start or team.step * _TEAM_SIZE < size]


@contextlib.contextmanager
def _new_threads_wait_their_turn() -> Iterator[None]:
    """Threads started in here take an idle core when they wake, but push no running thread off its own.

    Gloo's threads wake each other while they hold a socket's lock. One that took the holder's core
    would spin on that lock for a whole time slice. A new thread inherits its maker's policy.
    """
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def _start_on_gloo(backend: Any, method: str, options: Any, *tensors: Any) -> Attempt:
    options.timeout = _NEVER
    work = getattr(backend, method)(*tensors, options)

    def attempt(seconds: float) -> bool:
        try:
            work.wait(timedelta(seconds=max(seconds, 0.001)))
        except RuntimeError:
            if not work.is_completed():
                return False
            try:
                work.wait()  # it may have succeeded just after the slice ended
            except RuntimeError as error:
                raise LinkError(str(error).splitlines()[0]) from error
        return True

    return attempt


class GroupTransport(Transport):
    def __init__(self, group: dist.ProcessGroup, names: list[int], meeting: Rendezvous, waiter: Waiter) -> None:
        super().__init__(group.rank(), names)
        self.waiter = waiter
        self._meeting = meeting
        self._cuda_library = torch_distributed.backend_name(group, "cuda")
        self._backends: dict[str, Any] = {}
        # Groups of their own keep the header from queueing behind buckets.
        self._route = [(f"control-{team.start}-{team.step}", team) for team in header_route(self.rank, self.size)]

    def connect(self) -> None:
        self._backend("gloo")
        for name, team in self._route:
            self._backend(name, team)

    def _backend(self, name: str, team: range | None = None) -> Any:
        """Made on first use, which all ranks reach together and outside backward."""
        self.waiter.check()
        if name not in self._backends:
            store, timeout = self._meeting.store_for(name), timedelta(seconds=self.waiter.timeout)
            if name == "nccl":
                # NCCL's watchdog ends the process, so instep's diagnosis must come first.
                late, label = 2 * timeout + timedelta(minutes=10), f"instep-{self._meeting.session}"
                self._backends[name] = torch_distributed.private_nccl(store, self.rank, self.names, label, late)
            else:
                try:
                    patient = max(timeout, timedelta(seconds=30))
                    # Headers go one at a time, and on busy cores a second thread only delays them.
                    team, threads = (team, 1) if team else (range(self.size), 2)
                    with _new_threads_wait_their_turn():
                        made = torch_distributed.private_gloo(store, team.index(self.rank), len(team), patient, threads)
                    self._backends[name] = made
                except RuntimeError as error:
                    raise InstepError(
                        f"the ranks could not connect over Gloo, which instep needs even beside NCCL: {error}\n"
                        "Set GLOO_SOCKET_IFNAME to a network interface on which all hosts reach each other."
                    ) from error
        return self._backends[name]

    def _library(self, device: torch.device) -> str:
        library = {"cpu": "gloo", "cuda": self._cuda_library}.get(device.type)
        if library not in ("gloo", "nccl"):
            raise InstepError(
                f"instep cannot move tensors on {device} with this process group.\n"
                "It supports CPU tensors with any backend, and CUDA tensors with 'nccl' or 'gloo'."
            )
        return library

    def _launch(self, library: str, method: str, options: Any, *tensors: Any) -> Callable[[], None]:
        """Start a collective, and return the call that waits for it."""
        backend = self._backend(library)
        if library == "nccl":
            # NCCL's stream waits for the current one now, and `wait` makes the then current stream
            # wait for NCCL's. Neither blocks the host.
            return getattr(backend, method)(*tensors, options).wait  # type: ignore[no-any-return]
        attempt = _start_on_gloo(backend, method, options, *tensors)
        return lambda: self.waiter.wait(attempt)

    def start_sum(self, flat: Tensor) -> Callable[[], None]:
        return self._launch(self._library(flat.device), "allreduce", dist.AllreduceOptions(), [flat])

    def _combine(self, bits: int, size: int) -> int:
        data = bytearray(bits.to_bytes(size, "little"))
        words, options = torch.frombuffer(data, dtype=torch.int64), dist.AllreduceOptions()
        options.reduceOp = dist.ReduceOp.BOR  # type: ignore[assignment]
        stages = (_start_on_gloo(self._backend(*stage), "allreduce", options, [words]) for stage in self._route)
        stage = next(stages, None)

        def attempt(seconds: float) -> bool:
            nonlocal stage
            while stage is not None and stage(seconds):
                stage = next(stages, None)
            return stage is None

        self.waiter.wait(attempt)  # as one wait, since ranks differ in their number of stages
        return int.from_bytes(data, "little")

    def averager(self, shapes: Sequence[torch.Size], dtype: torch.dtype, device: torch.device) -> Averager:
        self._library(device)
        limit = _PACK_BYTES[device.type]
        sizes = [shape.numel() * dtype.itemsize for shape in shapes]
        large = [index for index, size in enumerate(sizes) if size >= limit // 4]
        packs = list(packing.runs(((i, size) for i, size in enumerate(sizes) if size < limit // 4), limit))

        def start_large(tensor: Tensor) -> Callable[[], None]:
            dense = packing.plain(tensor)
            wait = self.start_sum(packing.as_real(dense.view(-1)).mul_(1 / self.size))

            def finish() -> None:
                wait()
                if dense is not tensor:
                    tensor.copy_(dense)

            return finish

        def start_pack(tensors: list[Tensor]) -> Callable[[], None]:
            bucket = self.bucket([tensor.shape for tensor in tensors], dtype, device)
            bucket.start(tensors)
            return lambda: bucket.finish(tensors)

        def average(tensors: Sequence[Tensor]) -> None:
            in_flight: deque[Callable[[], None]] = deque()
            for run in [*([index] for index in large), *packs]:
                if len(in_flight) == _PACKS_IN_FLIGHT:
                    in_flight.popleft()()
                members = [tensors[index] for index in run]
                in_flight.append(start_large(members[0]) if len(run) == 1 else start_pack(members))
            for finish in in_flight:
                finish()

        return average

    def overlaps(self, device: torch.device) -> bool:
        return True

    def bucket(self, shapes: Sequence[torch.Size], dtype: torch.dtype, device: torch.device) -> Bucket:
        kind = buckets.Single if len(shapes) == 1 and device.type == "cpu" else buckets.Packed
        return kind(self.start_sum, 1 / self.size, shapes, dtype, device)

    def broadcast(self, tensors: Sequence[Tensor], source: int) -> None:
        for pack in packing.broadcast_packs(tensors, _PACK_BYTES["cuda"]):
            data = packing.pack_bytes(pack, filled=self.rank == source)
            options = dist.BroadcastOptions()
            options.rootRank = source
            self._launch(self._library(data.device), "broadcast", options, [data])()
            if self.rank != source:
                packing.unpack_bytes(pack, data)

    def all_gather(self, tensor: Tensor) -> Tensor:
        gathered = tensor.new_empty((self.size, *tensor.shape))
        if tensor.numel():
            rows = list(packing.as_bytes(gathered).view(self.size, -1))
            options = torch_distributed.allgather_options()
            self._launch(self._library(tensor.device), "allgather", options, [rows], [packing.as_bytes(tensor)])()
        return gathered

    def wait_for(self, future: torch.futures.Future[Any]) -> Any:
        done = threading.Event()
        future.add_done_callback(lambda _: done.set())
        self.waiter.wait(done.wait)
        return future.wait()

    def set_timeout(self, seconds: float) -> None:
        self.waiter.timeout = seconds

    def abandon(self, cause: BaseException) -> None:
        self.waiter.abandon(cause)

    def close(self) -> None:
        self.waiter.close()
        for name, backend in self._backends.items():
            with contextlib.suppress(RuntimeError):
                if name == "nccl":
                    backend.abort() if self.waiter.broken else backend.shutdown()
                elif self.waiter.broken:
                    # Gloo's destructor waits for collectives that will never end, and Gloo has no
                    # abort. A receive that times out fails them all.
                    for peer in set(range(backend.size())) - {backend.rank()}:
                        with contextlib.suppress(RuntimeError):
                            backend.recv([torch.empty(1, device="cpu")], peer, 0).wait(timedelta(milliseconds=1))
        # Their threads must end now: one that frees a tensor during interpreter exit aborts the process.
        self._backends.clear()

    def disown(self) -> None:
        self.waiter.responder.disown()
        # A destructor would wait for threads that the child does not have.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

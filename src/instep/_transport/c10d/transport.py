"""The transport on `torch.distributed`: Gloo, and for an accelerator the library that the user chose for it.

The groups are private. On the user's own group, a bucket could pair with a collective that the
user calls inside backward, and both would be wrong with no error.
"""

from __future__ import annotations

import ctypes
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from instep._base.errors import InstepError, first_line
from instep._tensors import packing
from instep._torch.distributed import allgather_options, libraries_of
from instep._transport.base import Averager, Bucket, Transport
from instep._transport.c10d import buckets
from instep._transport.c10d.communicator import Communicator
from instep._transport.c10d.gloo import Gloo
from instep._transport.peers.rendezvous import Rendezvous
from instep._transport.peers.waiting import Waiter

_PACK_BYTES = 32 << 20
_CPU_PACK_BYTES = 4 << 20
_PACKS_IN_FLIGHT = 8
_TREE_ROW_BYTES = 1 << 10  # rows up to this size travel as control traffic


class GroupTransport(Transport):
    def __init__(
        self, group: dist.ProcessGroup, names: list[int], host: str, meeting: Rendezvous, waiter: Waiter
    ) -> None:
        super().__init__(group.rank(), names)
        self.waiter = waiter
        self.gloo = Gloo(self.rank, self.size, host, meeting, waiter)
        self._meeting = meeting
        self._libraries = libraries_of(group)
        self._communicator: Communicator | None = None
        self._on_spoiled_weights: Callable[[InstepError], None] = lambda error: None

    def _carrier(self, device: torch.device) -> Gloo | Communicator:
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
            backend = library.make_private(store, self.rank, self.names, label, self.waiter.timeout)
            self._communicator = Communicator(backend, device, self.waiter, self._on_spoiled_weights)
        return self._communicator

    def _start_sum(self, flat: Tensor) -> Callable[[], None]:
        return self._carrier(flat.device).launch("allreduce", dist.AllreduceOptions(), [flat])

    def _combine(self, bits: int, size: int, meanwhile: Callable[[], None] | None) -> int:
        return self.gloo.combine(bits, size, meanwhile)

    def averager(self, shapes: Sequence[torch.Size], dtype: torch.dtype, device: torch.device) -> Averager:
        limit = _CPU_PACK_BYTES if device.type == "cpu" else _PACK_BYTES
        sizes = [shape.numel() * dtype.itemsize for shape in shapes]
        large = [index for index, size in enumerate(sizes) if size >= limit // 4]
        packs = list(packing.runs(((i, size) for i, size in enumerate(sizes) if size < limit // 4), limit))

        def start_large(tensor: Tensor) -> Callable[[], None]:
            dense = packing.plain(tensor)
            wait = self._start_sum(packing.as_real(dense.view(-1)).mul_(1 / self.size))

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
        return kind(self._start_sum, 1 / self.size, shapes, dtype, device)

    def count_bucket(self) -> None:
        self.waiter.neighbours.begun["buckets"] += 1

    def buckets_owed(self) -> int:
        neighbours = self.waiter.neighbours
        return max(0, neighbours.most_buckets() - neighbours.begun["buckets"])

    def broadcast(self, tensors: Sequence[Tensor], source: int) -> None:
        for pack in packing.broadcast_packs(tensors, _PACK_BYTES):
            data = packing.pack_bytes(pack, filled=self.rank == source)
            options = dist.BroadcastOptions()
            options.rootRank = source
            self._carrier(data.device).launch("broadcast", options, [data])()
            if self.rank != source:
                packing.unpack_bytes(pack, data)

    def all_gather(self, tensor: Tensor) -> Tensor:
        if tensor.is_cpu and 0 < tensor.nbytes <= _TREE_ROW_BYTES:
            return packing.stacked(self.gather_bytes(packing.to_bytes(tensor)), like=tensor)
        gathered = tensor.new_empty((self.size, *tensor.shape))
        if tensor.numel():
            flats = packing.as_bytes(gathered), packing.as_bytes(tensor)
            self._carrier(tensor.device).launch("_allgather_base", allgather_options(), *flats)()
        return gathered

    def wait_for(self, future: torch.futures.Future[Any], device: torch.device) -> Any:
        done = threading.Event()
        future.add_done_callback(lambda _: done.set())
        self.waiter.wait(done.wait)
        if isinstance(carrier := self._carrier(device), Communicator):
            carrier.watch(future.wait, device)()
        return future.wait()

    def use_users_group(self, device: torch.device) -> None:
        if isinstance(carrier := self._carrier(device), Communicator):
            carrier.also_abort(self._libraries[device.type].abort)

    @property
    def broken(self) -> bool:
        return self.waiter.neighbours.verdict is not None

    def check(self) -> None:
        self.waiter.check()

    def wait_for_results(self) -> None:
        if self._communicator is not None:
            self._communicator.wait_for_results()

    def note_step(self) -> None:
        if self._communicator is not None:
            self._communicator.note_step()

    def on_spoiled_weights(self, callback: Callable[[InstepError], None]) -> None:
        self._on_spoiled_weights = callback

    def set_timeout(self, seconds: float) -> None:
        self.waiter.timeout = seconds

    def abandon(self, cause: BaseException) -> None:
        self.waiter.abandon(cause)

    def close(self) -> None:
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
        self.waiter.neighbours.responder.disown()
        # A destructor would wait for threads that the child does not have.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

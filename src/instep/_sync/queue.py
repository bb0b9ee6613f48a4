"""Launches the planned buckets while backward still runs.

A bucket leaves only when all its gradients have come, and in the plan's order. The header then tells
how many any rank has launched, and the others follow. Autograd may yet add to a gradient, so a bucket
takes copies, or on an accelerator a loan. Hooks exist only during a backward, and never wait for a peer.

A rank that synchronises its accelerator waits there for its buckets, and so for its peers to launch
theirs. So a rank launches the whole plan before the header that closes a backward, and at any other
header it asks, if it has to wait, what it owes.

A communication hook must see each of its buckets once in a backward that reaches its model, and not
otherwise. So those never leave on a guess. The hook may block, so a waiting rank asks after them too.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from instep._base.timings import Clock, named_range
from instep._model.ledger import Reading, Stamps
from instep._model.replica import Replica
from instep._protocol.agreed import Agreed, Bucket, Plan
from instep._protocol.header import Vote
from instep._protocol.masks import NOTHING, ModelMask
from instep._protocol.plan import reducer_bucket
from instep._sync.copied import CopiedBuckets
from instep._sync.hooks import Hooks
from instep._sync.loans import Loans
from instep._sync.member import Member
from instep._tensors.kinds import is_lazy
from instep._torch.autograd import add_gradient_hook, remove_gradient_hook
from instep._transport.connect import Transport
from instep._transport.data import Finish


class _Launch(NamedTuple):
    bucket: Bucket
    finish: Finish  # takes the gradients in the order of the bucket's mask
    took: Stamps | None  # if backward had not ended
    is_early: bool


@contextlib.contextmanager
def _in_step_with(streams: set[torch.Stream], device: torch.device) -> Iterator[None]:
    """Each gradient was written on the stream of its own forward pass, which may reuse its memory once it has moved."""
    current = None if device.type == "cpu" else torch.accelerator.current_stream(device)
    others = [(current, stream) for stream in streams if current is not None and stream != current]
    for own, stream in others:
        own.wait_stream(stream)
    yield
    for own, stream in others:
        stream.wait_stream(own)


class Queue:
    """A rank that runs alone has no link, and no plan."""

    def __init__(self, transport: Transport, clock: Clock, before_early_launch: Callable[[], None]) -> None:
        self.launched_early = False  # by a hook of the present backward
        self.survey: list[int] = []  # the order in which its gradients came, if the plan asked for that
        self._link, self._clock = transport.link, clock
        self._copied, self._hooks, self._loans = CopiedBuckets(transport.link), Hooks(transport.link), Loans(transport)
        self._lenders: Collection[Replica] = ()  # while a backward runs
        self._before_early_launch = before_early_launch
        self._agreed, self._plan = Agreed(), Plan()
        self._members: Sequence[Member] = ()
        self._lock = threading.RLock()  # backward has a thread for each device
        self._launched: list[_Launch] = []
        self._listeners: list[tuple[Tensor, Callable[[Tensor], None]]] = []
        self._streams: set[torch.Stream] = set()  # those that have written a gradient in this backward
        self._late: dict[int, ModelMask] = {}  # by model: gradients that came after their bucket had left

    @property
    def launched(self) -> int:
        return len(self._launched)

    def follow(self, agreed: Agreed, members: Sequence[Member]) -> None:
        self._agreed, self._plan, self._members, self.survey = agreed, agreed.plan, members, []

    def free_memory(self) -> None:
        self._copied.free_memory()

    def open(self, syncing: Collection[Replica], local_ids: frozenset[int]) -> None:
        """Hook the models that have not changed and are not local in this backward."""
        self.survey, self.launched_early = [], False
        self._lenders = [replica for replica in syncing if not replica.holding(local_ids)]
        self._loans.begin_backward()
        if any(member.reducer for member in self._members):
            self._hooks.begin_backward()
        if self._plan.surveying:
            self._hook_survey(syncing)
        due: set[int] = set()  # the buckets whose last gradient has come
        for number, bucket in enumerate(self._plan.buckets):
            replica = self._members[bucket.model].replica
            parameters = replica.scan.parameters()
            if not bucket.on_cpu and not replica.changed:
                self._streams.add(torch.accelerator.current_stream(self._device(bucket)))
                for position in bucket.mask.positions():
                    self._hook(parameters[position], functools.partial(self._note_arrival, number, position))
            if bucket.early and replica in syncing:
                self._hook(parameters[bucket.last], functools.partial(self._launch_ready, due, number))

    def _hook_survey(self, syncing: Collection[Replica]) -> None:
        offset = 0
        for member in self._members:
            for index, parameter in enumerate(member.replica.scan.parameters() * (member.replica in syncing), offset):
                self._hook(parameter, lambda _, index=index: self.survey.append(index))  # type: ignore[misc]
            offset += len(member.reductions.specs)

    def _hook(self, parameter: Tensor | None, hook: Callable[[Tensor], None]) -> None:
        if parameter is not None and not is_lazy(parameter):
            add_gradient_hook(parameter, hook)
            self._listeners.append((parameter, hook))

    def unhook(self) -> None:
        while self._listeners:
            remove_gradient_hook(*self._listeners.pop())
        self._hooks.end_backward()
        self._loans.end_backward()
        self._lenders = ()
        self._streams.clear()  # autograd has made the caller's stream wait for them

    def _note_arrival(self, number: int, position: int, parameter: Tensor) -> None:
        with self._lock:
            self._streams.add(torch.accelerator.current_stream(parameter.device))
            self._loans.note_arrival(model := self._plan.buckets[number].model, position)
            if number < self.launched:
                self._late[model] = self._late.get(model, NOTHING) | ModelMask.at([position])

    def _launch_ready(self, due: set[int], number: int, _: Tensor) -> None:
        with self._lock, torch.no_grad():
            due.add(number)
            while self.launched in due and not self._must_wait(self._plan.buckets[self.launched]):
                bucket = self._plan.buckets[self.launched]
                before = self._members[bucket.model].replica.ledger.stamps.part(bucket.mask)
                now = Stamps.of(self._read(bucket))
                if None in now.versions or before.changed_in(now, bucket.mask) != bucket.mask:
                    break
                self._before_early_launch()
                self.launched_early = True
                self._launch_as_it_is(bucket, is_early=True)

    def _must_wait(self, bucket: Bucket) -> bool:
        """Until the ranks have met, or until its hook is done with the bucket before."""
        return bucket.for_reducer is not None and not self._hooks.may_start_early()

    def _read(self, bucket: Bucket) -> list[Tensor | None]:
        replica = self._members[bucket.model].replica
        if replica.changed:
            return [None] * bucket.mask.bit_count()
        return Reading(bucket.mask.select(replica.scan.parameters())).gradients

    def _launch(
        self, bucket: Bucket, start: Callable[[], Finish], took: Stamps | None = None, is_early: bool = False
    ) -> None:
        assert self._link is not None
        self._link.count_bucket()
        with named_range("instep.launch_bucket"):
            self._launched.append(_Launch(bucket, start(), took, is_early))

    def _lend(self, bucket: Bucket, offered: ModelMask, guards: bool) -> Finish:
        return self._loans.start(self._members[bucket.model], bucket, offered, guards).finish

    def _start(self, bucket: Bucket, chosen: list[Tensor | None]) -> Finish:
        member = self._members[bucket.model]
        if bucket.for_reducer is not None:
            return self._hooks.start(member, self._agreed.models[bucket.model], bucket.for_reducer, chosen)
        return self._copied.start(self._agreed, bucket, member.reductions, chosen)

    def _device(self, bucket: Bucket) -> torch.device:
        reductions = self._members[bucket.model].reductions
        return reductions.devices[reductions.specs[bucket.last].place]

    def _launch_as_it_is(self, bucket: Bucket, is_early: bool) -> None:
        """Backward may still add to these gradients, so this records what the bucket took."""
        member = self._members[bucket.model]
        with _in_step_with(self._streams, self._device(bucket)):
            if bucket.in_place:
                offered = self._loans.arrived(bucket) if member.replica in self._lenders else NOTHING
                self._launch(bucket, functools.partial(self._lend, bucket, offered, guards=True), None, is_early)
            else:
                chosen = self._read(bucket)
                regular = member.reductions.regular_only(chosen, bucket.mask)
                self._launch(bucket, functools.partial(self._start, bucket, regular), Stamps.of(chosen), is_early)

    def launch_rest(self, readings: Sequence[Reading], ready: Mapping[int, ModelMask]) -> None:
        """When backward has ended: the next buckets, while their gradients are `ready`, and all on a device."""
        rest = self._plan.buckets[self.launched :]
        for place, bucket in enumerate(rest):
            offered = ready.get(bucket.model, NOTHING)
            if bucket.in_place:
                self._launch(bucket, functools.partial(self._lend, bucket, offered, guards=False))
            elif not bucket.mask - offered and not self._must_wait(bucket):
                chosen = bucket.mask.select(readings[bucket.model].gradients)
                self._launch(bucket, functools.partial(self._start, bucket, chosen))
            elif bucket.for_reducer is None and not all(later.on_cpu for later in rest[place:]):
                self._launch_as_it_is(bucket, is_early=False)
            else:
                break

    def launch_owed(self) -> None:
        """While this rank waits at a header, of any group."""
        rest = self._plan.buckets[self.launched :]
        if self._link is not None and any(not bucket.on_cpu or bucket.for_reducer is not None for bucket in rest):
            with self._lock:
                self.catch_up(self.launched + self._link.buckets_owed())

    def launch_for_reducer(self, model: int, now: Sequence[Tensor | None], wanted: ModelMask) -> None:
        """After the header: those of its buckets that have not left."""
        gone = sum(launch.bucket.model == model for launch in self._launched)
        for index in range(gone, len(self._agreed.models[model].reducer_buckets)):
            bucket = reducer_bucket(self._agreed.models, model, index)
            chosen = [now[position] if position in wanted else None for position in bucket.mask.positions()]
            self._launched.append(_Launch(bucket, self._start(bucket, chosen), took=None, is_early=False))

    def catch_up(self, count: int) -> None:
        with self._lock, torch.no_grad():
            for bucket in self._plan.buckets[self.launched : count]:
                self._launch_as_it_is(bucket, is_early=False)

    def rewritten(self, model: int, now: Reading) -> ModelMask:
        """The gradients that are no longer what their buckets took."""
        mask = self._late.get(model, NOTHING)
        for bucket, _, took, _ in self._launched:
            if bucket.model == model and took is not None:
                mask |= took.changed_in(Stamps.of(bucket.mask.select(now.gradients)), bucket.mask)
        return mask

    def add_loans_to(self, vote: Vote, model: int, now: Reading) -> Vote:
        planned = sum(bucket.mask for bucket in self._plan.buckets if bucket.in_place and bucket.model == model)
        return self._loans.add_to(vote, model, now, ModelMask(planned)) if planned else vote

    def settle_loans(self, final: Mapping[int, ModelMask]) -> None:
        self._loans.settle(final)

    def launched_of(self, model: int) -> ModelMask:
        return ModelMask(sum(launch.bucket.mask for launch in self._launched if launch.bucket.model == model))

    def collect(self, model: int, now: Sequence[Tensor | None], wanted: ModelMask) -> None:
        """Write the launched means of the `wanted` gradients."""
        if self.launched_of(model) - wanted:
            now = [gradient if position in wanted else None for position, gradient in enumerate(now)]
        own = [launch for launch in self._launched if launch.bucket.model == model]
        self._launched = [launch for launch in self._launched if launch.bucket.model != model]
        for launch in own:
            self._finish(launch, launch.bucket.mask.select(now))

    def discard(self) -> None:
        """Collective, after a header."""
        self._loans.settle({})
        launched, self._launched, self._late = self._launched, [], {}
        for launch in launched:
            self._finish(launch, [None] * launch.bucket.mask.bit_count())

    def _finish(self, launch: _Launch, targets: Sequence[Tensor | None]) -> None:
        launch.finish(targets)
        sent_bytes = self._members[launch.bucket.model].reductions.sent_bytes(launch.bucket.mask)
        self._clock.count_bytes(sent_bytes, overlapped=launch.is_early)

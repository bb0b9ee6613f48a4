"""Launches the planned buckets while backward still runs.

A bucket takes copies, since autograd may yet add to a gradient. It leaves only when all its
gradients have come, and in the plan's order. The header then tells how many any rank has launched,
and the others follow. Hooks exist only during a backward, and never wait for another rank.

A rank that synchronises its accelerator waits there for its buckets, and so for its peers to launch
theirs. So a rank launches the whole plan before the header that closes a backward, and at any other
header it asks, if it has to wait, what it owes.
"""

from __future__ import annotations

import functools
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from instep._engine import gradients, masks, plan
from instep._engine.gradients import Before, Reading
from instep._engine.model import Model
from instep._torch.autograd import add_gradient_hook, remove_gradient_hook
from instep._torch.tensors import untracked
from instep._transport.base import Bucket, Transport

_CPU_CAP_MB, _CAP_MB, _FIRST_CAP_MB = 4, 25, 1
_RETRY_AFTER_ROUNDS = 100
_MOST_BUCKETS = 256
_ALONE_FROM_BYTES = 1 << 20  # on the CPU, a collective costs about as much as copying this


@dataclass(frozen=True)
class _Planned:
    model: Model
    mask: int
    nbytes: int
    last: int = field(compare=False)  # the position of the gradient that comes last
    early: bool = field(compare=False)  # whether a hook launches it, or the close
    device: torch.device = field(compare=False)


def _slot(model: Model, device: torch.device, place: str, dtype: torch.dtype, nbytes: int) -> plan.Slot:
    on_cpu = device.type == "cpu"
    cap = int((model.options.bucket_cap_mb or (_CPU_CAP_MB if on_cpu else _CAP_MB)) * 2**20)
    first_cap = cap if on_cpu else min(cap, _FIRST_CAP_MB << 20)
    alone = on_cpu and nbytes >= max(cap // 4, _ALONE_FROM_BYTES)
    return plan.Slot((model.number, place, dtype), nbytes, cap, first_cap, alone)


class Overlap:
    """Slots are all the models' parameters, numbered through."""

    def __init__(self, transport: Transport, before_early_launch: Callable[[], None]) -> None:
        self._transport = transport
        self._before_early_launch = before_early_launch
        self._lock = threading.RLock()  # backward has a thread for each device
        self._launched: list[tuple[_Planned, Before | None]] = []  # None: after backward
        self._hooks: list[tuple[Tensor, Callable[[Tensor], None]]] = []
        self._seen: list[int] = []
        self._streams: set[torch.Stream] = set()  # those that have written a gradient in this backward
        self._late: dict[Model, int] = {}  # gradients that came after their bucket had left
        self.launched_early = False  # by a hook of the present backward
        self.reset([])

    def reset(self, models: Sequence[Model]) -> None:
        """Forget all plans. Ranks do this together."""
        if not any(self._transport.overlaps(spec.device) for model in models for spec in model.agreed):
            models = ()
        self._places = [(model, position) for model in models for position in range(len(model.agreed))]
        self._offsets = {model: index for index, (model, position) in enumerate(self._places) if position == 0}
        slot_of = functools.cache(_slot)
        self._slots = [slot_of(model, s.device, s.place, s.dtype, s.nbytes) for model in models for s in model.agreed]
        self._plannable = masks.from_flags(
            self._transport.overlaps(model.agreed[position].device)
            and model.options.overlap
            and not model.options.reducer_name
            for model, position in self._places
        )
        self._total_bytes = sum(slot.nbytes for slot in self._slots)
        self._predictor = plan.Predictor()
        self._order: list[int] = []
        self._ordered = 0
        self._unsteady = 0
        self._rounds = 0
        self._surveying = bool(self._plannable)
        self._plans: gradients.Recent[list[_Planned]] = gradients.Recent(8)
        self._allocated: OrderedDict[_Planned, Bucket] = OrderedDict()
        self.plan: list[_Planned] = []

    @property
    def launched(self) -> int:
        return len(self._launched)

    def open(self, before: dict[Model, Before]) -> None:
        """Hook the models in `before`, which have not changed and are not local in this backward."""
        self._seen, self.launched_early = [], False
        if self._surveying:
            for model in before.keys() & self._offsets.keys():
                for index, parameter in enumerate(model.tree.parameters(), self._offsets[model]):
                    self._hook(parameter, lambda _, index=index: self._seen.append(index))  # type: ignore[misc]
            return
        due: set[int] = set()  # the buckets whose last gradient has come

        def note_arrival(number: int, position: int, parameter: Tensor) -> None:
            with self._lock:
                self._streams.add(torch.accelerator.current_stream(parameter.device))
                if number < self.launched:
                    model = self.plan[number].model
                    self._late[model] = self._late.get(model, 0) | 1 << position

        def launch_ready(number: int, _: Tensor) -> None:
            with self._lock, torch.no_grad():
                due.add(number)
                while self.launched in due:
                    planned = self.plan[self.launched]
                    now = self._read(planned)
                    if not before[planned.model].all_written(now, planned.mask):
                        break
                    self._before_early_launch()
                    self.launched_early = True
                    self._launch_as_it_is(planned, now)

        for number, planned in enumerate(self.plan):
            parameters = planned.model.tree.parameters()
            if planned.device.type != "cpu" and not planned.model.changed:
                self._allocate(planned)  # here, on the stream that will free it
                for position in masks.positions(planned.mask):
                    self._hook(parameters[position], functools.partial(note_arrival, number, position))
            if planned.early and planned.model in before:
                self._hook(parameters[planned.last], functools.partial(launch_ready, number))

    def _hook(self, parameter: Tensor | None, hook: Callable[[Tensor], None]) -> None:
        if parameter is not None and not isinstance(parameter, torch.nn.UninitializedParameter):
            add_gradient_hook(parameter, hook)
            self._hooks.append((parameter, hook))

    def unhook(self) -> None:
        while self._hooks:
            remove_gradient_hook(*self._hooks.pop())
        self._streams.clear()  # autograd has made the caller's stream wait for them

    @staticmethod
    def _read(planned: _Planned) -> Reading:
        if planned.model.changed:
            return Reading([None] * planned.mask.bit_count())
        return Reading(masks.select(planned.model.tree.parameters(), planned.mask))

    def _allocate(self, planned: _Planned) -> Bucket:
        """Buckets outlive a round, but together never take more than the gradients do."""
        if planned not in self._allocated:
            excess = planned.nbytes + sum(other.nbytes for other in self._allocated) - self._total_bytes
            for old in [old for old in self._allocated if old not in self.plan]:
                if excess > 0 or len(self._allocated) > _MOST_BUCKETS:
                    excess -= old.nbytes
                    del self._allocated[old]
            specs = masks.select(planned.model.agreed, planned.mask)
            shapes = [spec.memory_shape for spec in specs]
            self._allocated[planned] = self._transport.bucket(shapes, specs[0].dtype, specs[0].device)
        self._allocated.move_to_end(planned)
        return self._allocated[planned]

    def _launch(self, planned: _Planned, chosen: list[Tensor | None], then: Before | None = None) -> None:
        self._transport.count_bucket()
        with untracked():
            self._allocate(planned).start(planned.model.reductions.oriented(chosen, planned.mask))
        self._launched.append((planned, then))

    def _launch_as_it_is(self, planned: _Planned, now: Reading) -> None:
        """Backward may still add to these gradients, so this records what the bucket took."""
        then = Before(now)
        if planned.device.type != "cpu":
            # Each gradient was written on the stream of its own forward pass.
            current = torch.accelerator.current_stream(planned.device)
            for stream in self._streams - {current}:
                current.wait_stream(stream)
        self._launch(planned, planned.model.reductions.regular_only(now, planned.mask), then)

    @property
    def _owes_a_device(self) -> bool:
        return any(planned.device.type != "cpu" for planned in self.plan[self.launched :])

    def launch_for_devices(self) -> None:
        """When backward has ended, or in its place."""
        if self._owes_a_device:
            self.catch_up(len(self.plan))

    def launch_owed(self) -> None:
        """While this rank waits at a header, of any group."""
        if self._owes_a_device:
            with self._lock:
                self.catch_up(self.launched + self._transport.buckets_owed())

    def launch_rest(self, readings: dict[Model, Reading], ready: dict[Model, int]) -> None:
        """When backward has ended: launch the next buckets, while all their gradients are `ready`."""
        for planned in self.plan[self.launched :]:
            if planned.mask & ~ready.get(planned.model, 0):
                break
            self._launch(planned, masks.select(readings[planned.model].gradients, planned.mask))

    def catch_up(self, count: int) -> None:
        with self._lock, torch.no_grad():
            for planned in self.plan[self.launched : count]:
                self._launch_as_it_is(planned, self._read(planned))

    def rewritten(self, model: Model, now: Sequence[Tensor | None]) -> int:
        """The gradients that are no longer what their buckets took."""
        mask = self._late.pop(model, 0)
        for planned, then in self._launched:
            if planned.model is model and then is not None:
                chosen = masks.select(now, planned.mask)
                if differing := then.differing(chosen):
                    mask |= masks.spread((bool(differing >> i & 1) for i in range(len(chosen))), planned.mask)
        return mask

    def launched_of(self, model: Model) -> int:
        return sum(planned.mask for planned, _ in self._launched if planned.model is model)

    def collect(self, model: Model, now: Sequence[Tensor | None], wanted: int) -> None:
        """Write the launched means of the `wanted` gradients."""
        if self.launched_of(model) & ~wanted:
            now = [gradient if wanted >> position & 1 else None for position, gradient in enumerate(now)]
        for planned, _ in self._launched:
            if planned.model is model:
                chosen = masks.select(now, planned.mask)
                self._allocate(planned).finish(model.reductions.oriented(chosen, planned.mask))
        self._launched = [entry for entry in self._launched if entry[0].model is not model]

    def discard(self) -> None:
        launched, self._launched, self._late = self._launched, [], {}
        for planned, _ in launched:
            self._allocate(planned).finish([None] * planned.mask.bit_count())

    def learn(self, fired: dict[Model, int], unsteady: dict[Model, int], was_hooked: bool) -> None:
        """Plan the next round. `unsteady` gradients came twice or were not dense, and stay out for a while."""
        if not self._plannable:
            return
        self._rounds += 1
        self._unsteady = self._numbered(unsteady) | (self._unsteady if self._rounds % _RETRY_AFTER_ROUNDS else 0)
        reached = self._numbered(fired)
        if self._surveying and was_hooked:
            # Any rank may have skipped, or taken a path of its own. The longest view has the last word.
            for seen in sorted(dict.fromkeys(map(tuple, self._transport.gather(self._seen))), key=len):
                self._order = plan.merge_order(self._order, seen)
            self._order += masks.positions(reached & ~masks.from_positions(self._order))  # written by hand
            self._ordered, self._plans = masks.from_positions(self._order), gradients.Recent(8)
        self._seen = []
        self._predictor.learn(reached)
        predicted = self._predictor.predict() & self._plannable & ~self._unsteady
        self._surveying = bool(predicted & ~self._ordered)
        self.plan = [] if self._surveying else self._plans.get(predicted, lambda: self._make_plan(predicted))

    def _numbered(self, per_model: dict[Model, int]) -> int:
        return sum(mask << self._offsets[model] for model, mask in per_model.items() if mask)

    def _make_plan(self, predicted: int) -> list[_Planned]:
        made = []
        for indices in plan.cut_buckets(self._order, predicted, self._slots):
            model, last = self._places[indices[-1]]
            mask = masks.from_positions(indices) >> self._offsets[model]
            nbytes = sum(self._slots[index].nbytes for index in indices)
            # A launch from a hook needs checks of its own, which on the CPU take time from the step itself.
            at_close = model.agreed[last].device.type == "cpu" and indices[-1] in plan.last_layer(self._order)
            made.append(_Planned(model, mask, nbytes, last, not at_close, model.agreed[last].device))
        return made

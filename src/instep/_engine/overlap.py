"""Launches the planned buckets while backward still runs.

A bucket takes copies, since autograd may yet add to a gradient. It leaves only when all its
gradients have come, and in the plan's order. The header then tells how many any rank has launched,
and the others follow. Hooks exist only during a backward, and never wait for another rank.
"""

from __future__ import annotations

import functools
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from instep._engine import gradients, masks, plan
from instep._engine.gradients import Before, Reading
from instep._engine.model import Model
from instep._torch.autograd import add_gradient_hook, remove_gradient_hook
from instep._torch.tensors import untracked
from instep._transport.base import Bucket, Transport

_DEFAULT_CAP_MB = {"cpu": 4, "cuda": 25}
_MOST_BUCKETS = 256
_ALONE_FROM_BYTES = 1 << 20  # on the CPU, a collective costs about as much as copying this


@dataclass(frozen=True)
class _Planned:
    model: Model
    mask: int
    nbytes: int
    last: int = field(compare=False)  # the position of the gradient that comes last
    early: bool = field(compare=False)  # whether a hook launches it, or the close


def _slot(model: Model, device: torch.device, place: str, dtype: torch.dtype, nbytes: int) -> plan.Slot:
    cap_mb = model.options.bucket_cap_mb
    cap = int((_DEFAULT_CAP_MB.get(device.type, 25) if cap_mb is None else cap_mb) * 2**20)
    alone = device.type == "cpu" and nbytes >= max(cap // 4, _ALONE_FROM_BYTES)
    return plan.Slot((model.number, place, dtype), nbytes, cap, alone)


def _wait_for(streams: set[Any], device: torch.device) -> None:
    """Each gradient was written on the stream of its own forward pass."""
    if streams and device.type != "cpu":
        current = torch.accelerator.current_stream(device)
        for stream in streams - {current}:
            current.wait_stream(stream)


class Overlap:
    """Slots are all the models' parameters, numbered through."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._lock = threading.Lock()  # backward has a thread for each device
        self._launched: list[tuple[_Planned, Before | None]] = []  # None: after backward
        self._hooks: list[tuple[Tensor, Callable[[Tensor], None]]] = []
        self._seen: list[int] = []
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
            self._transport.overlaps(model.agreed[position].device) and not model.options.reducer_name
            for model, position in self._places
        )
        self._total_bytes = sum(slot.nbytes for slot in self._slots)
        self._predictor = plan.Predictor()
        self._order: list[int] = []
        self._ordered = 0
        self._surveying = bool(self._plannable)
        self._plans: gradients.Recent[list[_Planned]] = gradients.Recent(8)
        self._allocated: OrderedDict[_Planned, Bucket] = OrderedDict()
        self.plan: list[_Planned] = []

    @property
    def launched(self) -> int:
        return len(self._launched)

    def open(self, before: dict[Model, Before]) -> None:
        """Hook the models in `before`, which have not changed and are not local in this backward."""
        self._seen = []
        if self._surveying:
            for model in before.keys() & self._offsets.keys():
                for index, parameter in enumerate(model.tree.parameters(), self._offsets[model]):
                    self._hook(parameter, lambda _, index=index: self._seen.append(index))  # type: ignore[misc]
            return
        streams: set[Any] = set()
        due: set[int] = set()  # the buckets whose last gradient has come

        def note_stream(parameter: Tensor) -> None:
            with self._lock:
                streams.add(torch.accelerator.current_stream(parameter.device))

        def launch_ready(number: int, _: Tensor) -> None:
            with self._lock, torch.no_grad():
                due.add(number)
                while self.launched in due:
                    planned = self.plan[self.launched]
                    now = self._read(planned)
                    if not before[planned.model].all_written(now, planned.mask):
                        break
                    _wait_for(streams, planned.model.agreed[planned.last].device)
                    self._launch(planned, planned.model.reductions.regular_only(now, planned.mask), Before(now))

        for number, planned in enumerate(self.plan):
            if planned.model not in before or not planned.early:
                break
            parameters = planned.model.tree.parameters()
            self._allocate(planned)  # here, on the stream that will free it
            if planned.model.agreed[planned.last].device.type != "cpu":
                for parameter in masks.select(parameters, planned.mask):
                    self._hook(parameter, note_stream)
            self._hook(parameters[planned.last], functools.partial(launch_ready, number))

    def _hook(self, parameter: Tensor | None, hook: Callable[[Tensor], None]) -> None:
        if parameter is not None and not isinstance(parameter, torch.nn.UninitializedParameter):
            add_gradient_hook(parameter, hook)
            self._hooks.append((parameter, hook))

    def unhook(self) -> None:
        while self._hooks:
            remove_gradient_hook(*self._hooks.pop())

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
        with untracked():
            self._allocate(planned).start(planned.model.reductions.oriented(chosen, planned.mask))
        self._launched.append((planned, then))

    def launch_rest(self, readings: dict[Model, Reading], ready: dict[Model, int]) -> None:
        """When backward has ended: launch the next buckets, while all their gradients are `ready`."""
        for planned in self.plan[self.launched :]:
            if planned.mask & ~ready.get(planned.model, 0):
                break
            self._launch(planned, masks.select(readings[planned.model].gradients, planned.mask))

    def catch_up(self, count: int) -> None:
        for planned in self.plan[self.launched : count]:
            self._launch(planned, planned.model.reductions.regular_only(self._read(planned), planned.mask))

    def rewritten(self, model: Model, now: Sequence[Tensor | None]) -> int:
        """The gradients that are no longer what their buckets took."""
        mask = 0
        for planned, then in self._launched:
            if planned.model is model and then is not None:
                chosen = masks.select(now, planned.mask)
                present = masks.present(chosen)
                kept = present & ~then.written(chosen, present)
                if kept != masks.full(len(chosen)):
                    mask |= masks.spread((not kept >> i & 1 for i in range(len(chosen))), planned.mask)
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
        launched, self._launched = self._launched, []
        for planned, _ in launched:
            self._allocate(planned).finish([None] * planned.mask.bit_count())

    def learn(self, reached: dict[Model, int], unsteady: dict[Model, int]) -> None:
        """Plan the next round. `unsteady` gradients came twice or were not dense, and stay out for good."""
        if not self._plannable:
            return
        self._plannable &= ~self._numbered(unsteady)
        expected = self._predictor.predict() | (0 if self._order else self._numbered(reached))
        if self._surveying:
            self._order = plan.merge_order(self._order, self._transport.announce(self._seen, 0), expected)
            self._ordered, self._plans = masks.from_positions(self._order), gradients.Recent(8)
        self._seen = []
        self._predictor.learn(self._numbered(reached))
        predicted = self._predictor.predict() & self._plannable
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
            made.append(_Planned(model, mask, nbytes, last, early=not at_close))
        return made

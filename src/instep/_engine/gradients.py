"""Reads, marks and averages the gradients of one model.

A gradient that is equal on all ranks carries AVERAGED as its version. Any write in place raises
the version, and a new tensor starts from zero, so whatever lacks the mark may be local.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Sequence
from itertools import repeat
from operator import add, attrgetter, gt, is_not, ne, or_
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from instep._engine import masks
from instep._engine.spec import Snapshot, Spec, is_ordinary
from instep._torch.tensors import set_versions, version
from instep._transport.base import Averager, Transport

AVERAGED = 1 << 30
Value = TypeVar("Value")
_grad = attrgetter("grad")
_nbytes = attrgetter("nbytes")


def read(parameters: Sequence[Tensor | None]) -> list[Tensor | None]:
    try:
        return list(map(_grad, parameters))
    except AttributeError:
        return [None if parameter is None else parameter.grad for parameter in parameters]


def mark_averaged(gradients: Sequence[Tensor]) -> None:
    set_versions(gradients, AVERAGED)


def unmarked(gradients: Sequence[Tensor | None], mask: int) -> int:
    """Which of these gradients lack the mark. None of those in `mask` may be None."""
    return masks.spread(map(ne, map(version, masks.select_present(gradients, mask)), repeat(AVERAGED)), mask)


class Before:
    """Gradients as they were at one moment."""

    def __init__(self, gradients: list[Tensor | None]) -> None:
        self._gradients = gradients
        self._present = masks.present(gradients)
        self._versions = list(map(version, masks.select_present(gradients, self._present)))

    def written(self, now: Sequence[Tensor | None]) -> int:
        """Which gradients are new, or have been written to, since then."""
        written = masks.present(now)
        if self._present:
            old = masks.select_present(self._gradients, self._present)
            swapped = map(is_not, old, masks.select(now, self._present))
            changed = masks.spread(map(or_, swapped, map(ne, map(version, old), self._versions)), self._present)
            written &= changed | ~self._present
        return written

    def all_written(self, now: Sequence[Tensor | None], mask: int) -> bool:
        """As `written`, for a list that has only the gradients in `mask`."""
        if masks.present(now) != masks.full(len(now)):
            return False
        if not mask & self._present:
            return True
        return all(
            old is not new or version(old) != self._versions[(self._present & masks.full(position)).bit_count()]
            for position, new in zip(masks.positions(mask), now, strict=True)
            if (old := self._gradients[position]) is not None
        )


class Recent(Generic[Value]):
    """Keeps the few values that were asked for last."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._values: OrderedDict[Any, Value] = OrderedDict()

    def get(self, key: Any, make: Callable[[], Value]) -> Value:
        if key in self._values:
            self._values.move_to_end(key)
        else:
            self._values[key] = make()
            if len(self._values) > self._most:
                self._values.popitem(last=False)
        return self._values[key]


def is_regular(gradient: Tensor, spec: Spec) -> bool:
    """Whether other ranks can know this gradient's size from the spec, and a bulk copy can write it."""
    if gradient.is_conj() or gradient.is_neg():
        return False
    return is_ordinary(gradient) and gradient.shape == spec.shape and gradient.dtype == spec.dtype


def make_writable(
    parameters: Sequence[Tensor | None], gradients: list[Tensor | None], specs: Sequence[Spec], mask: int
) -> None:
    """Give each of these parameters a gradient, in memory that is its own."""
    missing = mask & ~masks.present(gradients)
    for position, parameter in zip(masks.positions(missing), masks.select_present(parameters, missing), strict=True):
        parameter.grad = gradients[position] = torch.zeros_like(parameter, dtype=specs[position].dtype)
    for index in _sharing_memory(masks.select_present(gradients, mask)):
        position = masks.positions(mask)[index]
        owner, shared = parameters[position], gradients[position]
        assert owner is not None and shared is not None
        with torch.enable_grad():  # under create_graph it has a history to keep
            owner.grad = gradients[position] = shared.clone()


def _sharing_memory(gradients: Sequence[Tensor]) -> list[int]:
    """The gradients that overlap themselves or each other, and so cannot take a mean in place.

    Autograd hands the same memory to both sides of a sum of views, and expands the gradient of `sum()`.
    """
    starts = list(map(Tensor.data_ptr, gradients))
    ends = list(map(add, starts, map(_nbytes, gradients)))
    shared = []
    if not all(map(Tensor.is_contiguous, gradients)):
        for index, gradient in enumerate(gradients):
            if gradient.numel() and not gradient.is_contiguous():
                steps = [
                    (stride, size) for stride, size in zip(gradient.stride(), gradient.shape, strict=True) if size > 1
                ]
                reach = 1
                for stride, size in sorted(steps):
                    if stride < reach:
                        shared.append(index)
                    reach += stride * (size - 1)
                ends[index] = starts[index] + reach * gradient.itemsize
    if any(map(gt, sorted(ends), sorted(starts)[1:])):
        covered = 0
        for start, end, index in sorted(zip(starts, ends, range(len(starts)), strict=True)):
            if start < covered:
                shared.append(index)
            covered = max(covered, end)
    return sorted(set(shared))


class Reductions:
    """What can be kept from step to step while a model's specs stay the same.

    Where a list is called `chosen`, it has just the gradients in the mask.
    """

    def __init__(self, specs: list[Spec]) -> None:
        self._specs = specs
        self._reordered = masks.from_flags(spec.order is not None for spec in specs)
        self._known_regular: Recent[list[Snapshot | None]] = Recent(256)
        self._averagers: Recent[list[tuple[int, Averager]]] = Recent(8)

    def irregular(self, chosen: Sequence[Tensor], mask: int) -> int:
        """Which of these gradients are sparse, or otherwise not what their specs say."""
        seen = self._known_regular.get(mask, list)
        if seen and seen[-1] is not None and seen[-1].matches(chosen):
            return 0
        regular = masks.spread(map(is_regular, chosen, masks.select(self._specs, mask)), mask)
        # A snapshot pays only for a set that comes again, which a random path does not.
        seen[:] = [Snapshot(chosen) if seen and regular == mask else None]
        return mask & ~regular

    def regular_only(self, chosen: list[Any], mask: int) -> list[Tensor | None]:
        """With None in the place of each irregular gradient."""
        if masks.present(chosen) == masks.full(len(chosen)) and not self.irregular(chosen, mask):
            return chosen
        pairs = zip(chosen, masks.select(self._specs, mask), strict=True)
        return [gradient if gradient is not None and is_regular(gradient, spec) else None for gradient, spec in pairs]

    def oriented(self, chosen: list[Tensor | None], mask: int) -> list[Any]:
        if not mask & self._reordered:
            return chosen
        pairs = zip(masks.select(self._specs, mask), chosen, strict=True)
        return [None if gradient is None else spec.oriented(gradient) for spec, gradient in pairs]

    def average(self, transport: Transport, gradients: Sequence[Tensor | None], mask: int) -> None:
        for part, averager in self._averagers.get(mask, lambda: self._prepare(transport, mask)):
            averager(self.oriented(masks.select(gradients, part), part))

    def _prepare(self, transport: Transport, mask: int) -> list[tuple[int, Averager]]:
        kinds: dict[tuple[str, torch.dtype], list[int]] = {}
        for position in masks.positions(mask):
            kinds.setdefault((self._specs[position].place, self._specs[position].dtype), []).append(position)
        prepared = []
        for positions in kinds.values():
            specs = [self._specs[position] for position in positions]
            averager = transport.averager([spec.memory_shape for spec in specs], specs[0].dtype, specs[0].device)
            prepared.append((masks.from_positions(positions), averager))
        return prepared

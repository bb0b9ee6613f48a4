"""Reads, marks and averages the gradients of one model.

A gradient that is equal on all ranks carries AVERAGED as its version. Any write in place raises
the version, and a new tensor starts from zero, so whatever lacks the mark may be local.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter, is_not, ne, or_
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from instep._engine import masks
from instep._engine.spec import Spec
from instep._tensors import aliasing
from instep._tensors.kinds import Snapshot, is_ordinary
from instep._torch.tensors import set_versions, version
from instep._transport.base import Averager, Transport

AVERAGED = 1 << 30
Value = TypeVar("Value")
_grad = attrgetter("grad")


def read(parameters: Sequence[Tensor | None]) -> list[Tensor | None]:
    try:
        return list(map(_grad, parameters))
    except AttributeError:
        return [None if parameter is None else parameter.grad for parameter in parameters]


def mark_averaged(gradients: Sequence[Tensor]) -> None:
    set_versions(gradients, AVERAGED)


class Reading:
    """The gradients of some parameters at one moment. It keeps the collector from taking any of them."""

    def __init__(self, parameters: Sequence[Tensor | None]) -> None:
        self.parameters = parameters
        self.gradients = read(parameters)
        self.present = masks.present(self.gradients)

    def chosen(self, mask: int) -> list[Tensor]:
        """All of those in `mask` must be present."""
        return masks.select_present(self.gradients, mask)

    def unmarked(self, mask: int) -> int:
        """Which of these gradients are present, and lack the mark."""
        mask &= self.present
        versions = list(map(version, self.chosen(mask)))
        return 0 if versions.count(AVERAGED) == len(versions) else masks.spread(map(AVERAGED.__ne__, versions), mask)

    def replace(self, position: int, gradient: Tensor) -> None:
        owner = self.parameters[position]
        assert owner is not None
        owner.grad = self.gradients[position] = gradient
        self.present |= 1 << position


class Before:
    """A reading with its versions, which tells later what has been written since."""

    def __init__(self, reading: Reading) -> None:
        self._gradients, self._present = reading.gradients, reading.present
        self._versions = list(map(version, reading.chosen(reading.present)))

    def written(self, now: Sequence[Tensor | None], present: int) -> int:
        """Which gradients are new, or have been written to, since then."""
        if not self._present:
            return present
        old = masks.select_present(self._gradients, self._present)
        swapped = map(is_not, old, masks.select(now, self._present))
        changed = masks.spread(map(or_, swapped, map(ne, map(version, old), self._versions)), self._present)
        return present & (changed | ~self._present)

    def differing(self, now: Sequence[Tensor | None]) -> int:
        """As `written`, and also those that are gone."""
        present = masks.present(now)
        return self.written(now, present) | self._present & ~present

    def all_written(self, now: Reading, mask: int) -> bool:
        """As `written`, for a reading of only the parameters in `mask`."""
        if now.present != masks.full(len(now.gradients)):
            return False
        if not mask & self._present:
            return True
        return all(
            old is not new or version(old) != self._versions[(self._present & masks.full(position)).bit_count()]
            for position, new in zip(masks.positions(mask), now.gradients, strict=True)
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


class Forms(NamedTuple):
    """What follows from the types, shapes and strides of some gradients."""

    irregular: int  # sparse, or otherwise not what their specs say
    dense: int
    folded: int  # those that may overlap themselves
    extents: aliasing.Numbers  # of the dense ones


def _forms(chosen: Sequence[Tensor], specs: Sequence[Spec], mask: int) -> Forms:
    dense = list(filter(is_ordinary, chosen))
    dense_mask = masks.spread(map(is_ordinary, chosen), mask)
    return Forms(
        irregular=mask & ~masks.spread(map(is_regular, chosen, masks.select(specs, mask)), mask),
        dense=dense_mask,
        folded=masks.spread(map(aliasing.may_overlap_itself, dense), dense_mask),
        extents=np.fromiter(map(aliasing.extent, dense), np.int64, len(dense)),
    )


def sharing_memory(readings: Iterable[tuple[Reading, Forms]]) -> set[int]:
    """The ids of the gradients that overlap themselves, or another of any of these readings."""
    dense, folded, extents = [], [], []
    for reading, forms in readings:
        dense += reading.chosen(forms.dense)
        folded += reading.chosen(forms.folded) if forms.folded else []
        extents.append(forms.extents)
    return set(map(id, folded + aliasing.overlapping(dense, np.concatenate(extents)))) if dense else set()


def make_writable(reading: Reading, specs: Sequence[Spec], mask: int, shared: set[int]) -> None:
    """Give each of these parameters a gradient, in memory that is its own."""
    for position in masks.positions(mask if shared else mask & ~reading.present):
        parameter, gradient = reading.parameters[position], reading.gradients[position]
        assert parameter is not None
        if gradient is None:
            reading.replace(position, torch.zeros_like(parameter, dtype=specs[position].dtype))
        elif id(gradient) in shared:
            with torch.enable_grad():  # under create_graph it has a history to keep
                reading.replace(position, gradient.clone())


class Reductions:
    """What can be kept from step to step while a model's specs stay the same.

    Where a list is called `chosen`, it has just the gradients in the mask.
    """

    def __init__(self, specs: list[Spec]) -> None:
        self._specs = specs
        self._reordered = masks.from_flags(spec.order is not None for spec in specs)
        self._known: Recent[list[tuple[Snapshot, Forms] | None]] = Recent(256)
        self._averagers: Recent[list[tuple[int, Averager]]] = Recent(8)

    def forms(self, chosen: Sequence[Tensor], mask: int) -> Forms:
        seen = self._known.get(mask, list)
        if seen and (known := seen[-1]) is not None and known[0].matches(chosen):
            return known[1]
        forms = _forms(chosen, self._specs, mask)
        # A snapshot pays only for a set that comes again, which a random path does not.
        seen[:] = [(Snapshot(chosen), forms) if seen and not forms.irregular else None]
        return forms

    def regular_only(self, reading: Reading, mask: int) -> list[Tensor | None]:
        """The gradients of a reading of the parameters in `mask`, with None in the place of each irregular one."""
        every = masks.full(len(reading.gradients))
        if reading.present == every and not self.forms(reading.chosen(every), mask).irregular:
            return reading.gradients
        pairs = zip(reading.gradients, masks.select(self._specs, mask), strict=True)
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

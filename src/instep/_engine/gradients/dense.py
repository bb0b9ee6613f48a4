"""Averages the dense gradients of one model in place, with what can be prepared for that kept from step to step."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from instep._engine.model.gradient_state import GradientSnapshot
from instep._protocol.agreed import ParameterSpec
from instep._protocol.masks import ModelMask
from instep._tensors import aliasing
from instep._tensors.kinds import LayoutSnapshot, dtype_named, is_ordinary
from instep._transport.data import Averager, Data


class GradientLayouts(NamedTuple):
    """What follows from the types, shapes and strides of some gradients."""

    irregular: ModelMask  # sparse, or otherwise not what their specs say
    dense: ModelMask
    folded: ModelMask  # those that may overlap themselves
    extents: aliasing.Numbers  # of the dense ones


def _is_regular(gradient: Tensor, spec: ParameterSpec) -> bool:
    """Say whether other ranks can know this gradient's size from the spec, and a bulk copy can write it."""
    if gradient.is_conj() or gradient.is_neg():
        return False
    return is_ordinary(gradient) and gradient.shape == spec.shape and gradient.dtype == dtype_named(spec.dtype)


def sharing_memory(snapshots: Sequence[GradientSnapshot], forms_by_index: Mapping[int, GradientLayouts]) -> set[int]:
    """Give the ids of the gradients that overlap themselves, or another of any of these readings."""
    dense, folded, extents = [], [], []
    for index, forms in forms_by_index.items():
        snapshot = snapshots[index]
        dense += snapshot.chosen(forms.dense)
        folded += snapshot.chosen(forms.folded) if forms.folded else []
        extents.append(forms.extents)
    return set(map(id, folded + aliasing.overlapping(dense, np.concatenate(extents)))) if dense else set()


class DenseReducer:
    """For the specs that the ranks have agreed on. A list called `chosen` has just the gradients in the mask."""

    def __init__(
        self, data: Data, specs: Sequence[ParameterSpec], devices: Mapping[str, torch.device], reduce_dtype: str
    ) -> None:
        self.specs, self.devices = specs, devices
        self._data, self._reduce_dtype = data, dtype_named(reduce_dtype) if reduce_dtype else None
        self.sent_bytes = functools.lru_cache(1024)(self._count_bytes)
        self.reordered = ModelMask.of(spec.order is not None for spec in specs)  # such as channels_last
        self._seen: Callable[[ModelMask], list[Any]] = functools.lru_cache(256)(lambda mask: [])
        self._averagers, self.by_kind = functools.lru_cache(8)(self._prepare), functools.lru_cache(8)(self._by_kind)

    def forms(self, chosen: Sequence[Tensor], mask: ModelMask) -> GradientLayouts:
        seen: list[tuple[LayoutSnapshot, GradientLayouts] | None] = self._seen(mask)
        if seen and (known := seen[-1]) is not None and known[0].matches(chosen):
            return known[1]
        dense, dense_mask = list(filter(is_ordinary, chosen)), mask.where(map(is_ordinary, chosen))
        forms = GradientLayouts(
            irregular=mask - mask.where(map(_is_regular, chosen, mask.select(self.specs))),
            dense=dense_mask,
            folded=dense_mask.where(map(aliasing.may_overlap_itself, dense)),
            extents=np.fromiter(map(aliasing.extent, dense), np.int64, len(dense)),
        )
        # A snapshot pays only for a set that comes again, which a random path does not.
        seen[:] = [(LayoutSnapshot(chosen), forms) if seen and not forms.irregular else None]
        return forms

    def regular_only(self, chosen: Sequence[Any], mask: ModelMask) -> Sequence[Tensor | None]:
        """Give the gradients, with None in the place of each irregular one."""
        if ModelMask.present(chosen).bit_count() == len(chosen) and not self.forms(chosen, mask).irregular:
            return chosen
        pairs = zip(chosen, mask.select(self.specs), strict=True)
        return [gradient if gradient is not None and _is_regular(gradient, spec) else None for gradient, spec in pairs]

    def make_writable(self, snapshot: GradientSnapshot, mask: ModelMask, shared: set[int]) -> None:
        """Give each of these parameters a gradient, in memory that is its own."""
        for position in (mask if shared else mask - snapshot.present).positions():
            parameter, gradient = snapshot.parameters[position], snapshot.gradients[position]
            assert parameter is not None
            if gradient is None:
                snapshot.replace(position, torch.zeros_like(parameter, dtype=dtype_named(self.specs[position].dtype)))
            elif id(gradient) in shared:
                with torch.enable_grad():  # under create_graph it has a history to keep
                    snapshot.replace(position, gradient.clone())

    def oriented(self, chosen: Sequence[Tensor | None], mask: ModelMask) -> Sequence[Any]:
        """Views that are contiguous where a gradient is laid out like rank 0's parameter."""
        if not mask & self.reordered:
            return chosen
        pairs = zip(chosen, mask.select(self.specs), strict=True)
        return [one if one is None or spec.order is None else one.permute(spec.order) for one, spec in pairs]

    def layout(self, mask: ModelMask) -> tuple[list[torch.Size], torch.dtype, torch.device]:
        """The oriented shapes of some gradients that have one dtype and one device, and how they travel."""
        specs = mask.select(self.specs)
        shapes = [(spec.shape or (), spec.order) for spec in specs]
        sizes = [torch.Size(shape if order is None else [shape[dim] for dim in order]) for shape, order in shapes]
        return sizes, self._travels_as(specs[0]), self.devices[specs[0].place]

    def _travels_as(self, spec: ParameterSpec) -> torch.dtype:
        own, asked = dtype_named(spec.dtype), self._reduce_dtype
        return asked if asked is not None and own.is_floating_point and asked.itemsize < own.itemsize else own

    def _count_bytes(self, mask: ModelMask) -> int:
        return sum(spec.nbytes // spec.itemsize * self._travels_as(spec).itemsize for spec in mask.select(self.specs))

    def average(self, gradients: Sequence[Tensor | None], mask: ModelMask, divisor: int) -> None:
        for part, averager in self._averagers(mask):
            averager(self.oriented(part.select(gradients), part), divisor)

    def _prepare(self, mask: ModelMask) -> list[tuple[ModelMask, Averager]]:
        return [(part, self._data.averager(*self.layout(part))) for part in self.by_kind(mask)]

    def _by_kind(self, mask: ModelMask) -> list[ModelMask]:
        """Split a mask into those of one device and dtype."""
        kinds: dict[tuple[str, str], list[int]] = {}
        for position in mask.positions():
            kinds.setdefault((self.specs[position].place, self.specs[position].dtype), []).append(position)
        return list(map(ModelMask.at, kinds.values()))

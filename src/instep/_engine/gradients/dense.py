"""Averages a model's dense gradients in place, and caches from step to step what can be prepared for that.

A gradient is *regular* if it is a plain dense tensor with the shape and dtype in its parameter's spec. All ranks then
know its size without asking. `sparse` averages the others.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from instep._engine.model.gradient_state import GradientSnapshot
from instep._protocol.agreed import ParameterSpec
from instep._protocol.masks import ModelMask
from instep._tensors import aliasing
from instep._tensors.kinds import LayoutSnapshot, dtype_from_name, is_plain_dense
from instep._transport.data import AllReduceFn, DataPlane


class GradientLayouts(NamedTuple):
    """What follows from the types, shapes and strides of some gradients."""

    irregular: ModelMask
    dense: ModelMask
    self_overlapping: ModelMask  # several elements may share one address, as in the result of `expand`
    extents: aliasing.Int64Array  # how much memory each dense one spans


def _is_regular(gradient: Tensor, spec: ParameterSpec) -> bool:
    if gradient.is_conj() or gradient.is_neg():  # a bulk copy could not write such a view
        return False
    return is_plain_dense(gradient) and gradient.shape == spec.shape and gradient.dtype == dtype_from_name(spec.dtype)


def sharing_memory(snapshots: Sequence[GradientSnapshot], layouts_by_model: Mapping[int, GradientLayouts]) -> set[int]:
    """Return the ids of the gradients that overlap themselves or each other, and so cannot be averaged in place."""
    dense, self_overlapping, extents = [], [], []
    for index, layouts in layouts_by_model.items():
        dense += snapshots[index].select(layouts.dense)
        if layouts.self_overlapping:
            self_overlapping += snapshots[index].select(layouts.self_overlapping)
        extents.append(layouts.extents)
    if not dense:
        return set()
    return set(map(id, self_overlapping + aliasing.find_overlapping(dense, np.concatenate(extents))))


@dataclass(slots=True)
class _LayoutCacheEntry:
    """The last layouts of the gradients in one mask."""

    was_used: bool = False
    last: tuple[LayoutSnapshot, GradientLayouts] | None = None


class DenseReducer:
    """Averages the regular gradients of one model, for the specs that the ranks have agreed on.

    An argument called `selected` has just the gradients in the mask.
    """

    def __init__(
        self, data: DataPlane, specs: Sequence[ParameterSpec], devices: Mapping[str, torch.device], reduce_dtype: str
    ) -> None:
        self.specs, self.devices = specs, devices
        self.permuted = ModelMask.of(spec.order is not None for spec in specs)  # in memory, as by channels_last
        self._data, self._reduce_dtype = data, dtype_from_name(reduce_dtype) if reduce_dtype else None
        # Each of these caches its results by mask.
        self.sent_bytes = functools.lru_cache(1024)(self._count_bytes)
        self.by_device_and_dtype = functools.lru_cache(8)(self._split_by_device_and_dtype)
        self._averagers = functools.lru_cache(8)(self._make_averagers)
        self._layout_cache = functools.lru_cache(256)(lambda mask: _LayoutCacheEntry())

    def layouts_of(self, selected: Sequence[Tensor], mask: ModelMask) -> GradientLayouts:
        """Classify the gradients in `mask`. That is quick if they are laid out as they were last time."""
        entry = self._layout_cache(mask)
        if (last := entry.last) is not None and last[0].matches(selected):
            return last[1]
        dense, dense_mask = list(filter(is_plain_dense, selected)), mask.where(map(is_plain_dense, selected))
        layouts = GradientLayouts(
            irregular=mask - mask.where(map(_is_regular, selected, mask.select(self.specs))),
            dense=dense_mask,
            self_overlapping=dense_mask.where(map(aliasing.may_overlap_itself, dense)),
            extents=np.fromiter(map(aliasing.span_bytes, dense), np.int64, len(dense)),
        )
        # A `LayoutSnapshot` is worth its cost only for a mask that recurs. A model that takes random paths has few.
        entry.last = (LayoutSnapshot(selected), layouts) if entry.was_used and not layouts.irregular else None
        entry.was_used = True
        return layouts

    def regular_only(self, selected: Sequence[Any], mask: ModelMask) -> Sequence[Tensor | None]:
        """Return the gradients, with None in the place of each irregular one."""
        if ModelMask.present(selected).bit_count() == len(selected) and not self.layouts_of(selected, mask).irregular:
            return selected
        pairs = zip(selected, mask.select(self.specs), strict=True)
        return [gradient if gradient is not None and _is_regular(gradient, spec) else None for gradient, spec in pairs]

    def make_writable(self, snapshot: GradientSnapshot, mask: ModelMask, shared: set[int]) -> None:
        """Fill in zeros for the missing gradients in `mask`, and clone those whose ids are in `shared`."""
        for position in (mask if shared else mask - snapshot.present).positions():
            parameter, gradient = snapshot.parameters[position], snapshot.gradients[position]
            assert parameter is not None
            if gradient is None:
                snapshot.replace(
                    position, torch.zeros_like(parameter, dtype=dtype_from_name(self.specs[position].dtype))
                )
            elif id(gradient) in shared:
                with torch.enable_grad():  # under create_graph it has a history to keep
                    snapshot.replace(position, gradient.clone())

    def average(self, gradients: Sequence[Tensor | None], mask: ModelMask, divisor: int) -> None:
        """Replace the model's `gradients` that are in `mask` by their sum over the ranks, divided. Collective."""
        for alike, averager in self._averagers(mask):
            averager(self.in_memory_order(alike.select(gradients), alike), divisor)

    def in_memory_order(self, selected: Sequence[Tensor | None], mask: ModelMask) -> Sequence[Any]:
        """Return views with the dims in the memory order of rank 0's parameters, in which all ranks send them."""
        if not mask & self.permuted:
            return selected
        pairs = zip(selected, mask.select(self.specs), strict=True)
        return [each if each is None or spec.order is None else each.permute(spec.order) for each, spec in pairs]

    def wire_format(self, mask: ModelMask) -> tuple[list[torch.Size], torch.dtype, torch.device]:
        """Return the shapes, dtype and device with which these gradients are sent. They share a dtype and a device."""
        specs, shapes = mask.select(self.specs), []
        for spec in specs:
            shape = spec.shape or ()
            shapes.append(torch.Size(shape if spec.order is None else [shape[dim] for dim in spec.order]))
        return shapes, self._wire_dtype(specs[0]), self.devices[specs[0].place]

    def _wire_dtype(self, spec: ParameterSpec) -> torch.dtype:
        own, asked = dtype_from_name(spec.dtype), self._reduce_dtype
        return asked if asked is not None and own.is_floating_point and asked.itemsize < own.itemsize else own

    def _count_bytes(self, mask: ModelMask) -> int:
        return sum(spec.nbytes // spec.itemsize * self._wire_dtype(spec).itemsize for spec in mask.select(self.specs))

    def _make_averagers(self, mask: ModelMask) -> list[tuple[ModelMask, AllReduceFn]]:
        return [
            (alike, self._data.prepare_all_reduce(*self.wire_format(alike))) for alike in self.by_device_and_dtype(mask)
        ]

    def _split_by_device_and_dtype(self, mask: ModelMask) -> list[ModelMask]:
        positions: dict[tuple[str, str], list[int]] = {}
        for position in mask.positions():
            positions.setdefault((self.specs[position].place, self.specs[position].dtype), []).append(position)
        return list(map(ModelMask.at, positions.values()))

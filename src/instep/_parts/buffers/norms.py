"""Gives norm layers the running statistics that one process has after it has run the same parts in order.

A call of a layer with momentum m updates a statistic r to (1 - m) r + m s, and training never reads r. So the final r
is the batch's r plus each part's change to it, times the decay (1 - m) for each call in a later part. With
`momentum=None`, r is a cumulative average, and the parts' changes are added up as changes to the sum behind it.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable, Sequence
from itertools import chain, compress
from operator import attrgetter, ne
from typing import Any, NamedTuple

import torch
from torch import Tensor

from instep._engine.buffers.comparison_schedule import is_worth_comparing
from instep._engine.model.gradient_state import TensorVersions
from instep._parts.summation import Summation
from instep._tensors import packing
from instep._tensors.kinds import is_lazy
from instep._tensors.upload import upload
from instep._torch import cuda_graphs
from instep._torch.layers import InstanceNormBase, is_synced
from instep._torch.tensors import flatten_dense, module_dicts
from instep._transport.connect import Transport

_data = attrgetter("data")  # a write to `.data` leaves alone the version, which the layer's backward pass checks
_is_training = attrgetter("training")
# These outlast a loop, and know a group of layers by its first.
_run_without_versions: weakref.WeakSet[Any] = weakref.WeakSet()  # seen to have run, though no version changed
_parts_without_run: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # that seemed not to run them


class NormSettings(NamedTuple):
    """The settings of a group of norm layers, on their device, with one element for each layer."""

    decay: Tensor  # the factor by which a call multiplies the old statistics
    is_cumulative: Tensor  # all calls have the same weight
    is_synced: Tensor  # every rank makes the same update, which counts once
    counts_calls: Tensor  # in `num_batches_tracked`, as BatchNorm does and InstanceNorm does not
    layer_index: Tensor  # for each element of the flattened statistics

    def per_element(self, per_layer: Tensor) -> Tensor:
        return per_layer.index_select(0, self.layer_index)


class _PartUpdate(NamedTuple):
    """What one part has done to a group of norm layers."""

    change: Tensor  # to the flattened statistics
    calls: Tensor  # of each layer


class NormUpdates:
    """One loop's updates to norm layers of one device and dtype. Each kernel works on all of these layers at once."""

    calls_of_all_ranks: Tensor  # of each layer, after `apply`

    def __init__(self, layers: Sequence[Any]) -> None:
        self.layers, self._tables = layers, [module_dicts(layer)[1] for layer in layers]
        self._hooks = [each.register_forward_hook(_count_call) for each in layers if isinstance(each, InstanceNormBase)]
        self._counter_versions, self._graph_replays = TensorVersions.of(self._counters()), cuda_graphs.replay_count()
        self._start_counts = torch.stack(self._counters())
        self._start = None if self.are_lazy() else flatten_dense(self._statistics())
        self._updates: list[_PartUpdate | None] = []  # for each of this rank's parts

    @property
    def have_run(self) -> bool:
        return any(self._updates)

    def are_lazy(self) -> bool:
        return is_lazy(self._tables[0]["running_mean"])

    def buffers(self) -> list[Tensor]:
        return [*self._statistics(), *self._counters()]

    def has_run_synced_layers(self) -> bool:
        """Say whether the present part has run a layer that normalises over all ranks."""
        have_run = map(ne, TensorVersions.of(self._counters()).versions, self._counter_versions.versions)
        return any(map(is_synced, compress(self.layers, have_run)))

    def end_part(self) -> None:
        """Set aside the part's update, and restore the statistics that the batch found."""
        counters = self._counters()
        if self.are_lazy() or not self._may_have_run(counters):
            self._updates.append(None)
            return
        statistics = self._statistics()
        if self._start is None:  # the part has materialized a lazy layer
            self._start = flatten_dense([torch.zeros_like(statistics[0]), torch.ones_like(statistics[1])])
        settings, counts = self._settings(statistics), torch.stack(counters)
        dtype = settings.decay.dtype
        scale = settings.per_element(counts.to(dtype).where(settings.is_cumulative, 1))
        change = (flatten_dense(statistics).to(dtype) - self._start) * scale
        self._updates.append(_PartUpdate(change, calls=(counts - self._start_counts).to(dtype)))
        self._write(statistics, self._start, self._start_counts)

    def apply(self, transport: Transport, summation: Summation) -> None:
        """Apply the updates of all ranks' parts. Collective."""
        if self.are_lazy():
            return
        statistics = self._statistics()
        settings = self._settings(statistics)
        start = flatten_dense(statistics).to(settings.decay.dtype)
        own_calls = sum((update.calls for update in self._updates if update), torch.zeros_like(settings.decay))
        calls_by_rank = transport.data.all_gather(own_calls)
        self.calls_of_all_ranks = calls_by_rank.sum(0)

        later_calls = self._calls_of_later_ranks(transport.control.rank, calls_by_rank)
        decayed: list[Tensor | None] = []
        for update in reversed(self._updates):
            if update is None:
                decayed.append(None)
            else:
                decayed.append(update.change * settings.per_element(settings.decay.pow(later_calls)))
                later_calls = later_calls + update.calls
        total = summation.add_up(transport, decayed[::-1], torch.zeros_like(start))

        calls = calls_by_rank.amax(0).where(settings.is_synced, self.calls_of_all_ranks)
        counts = torch.stack(self._counters()) + calls.long() * settings.counts_calls
        scale = settings.per_element(counts.clamp(min=1).where(settings.is_cumulative, 1))
        self._write(statistics, start + total / scale, counts)

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _counters(self) -> list[Tensor]:
        return [table["num_batches_tracked"] for table in self._tables]

    def _statistics(self) -> list[Tensor]:
        return list(chain.from_iterable((table["running_mean"], table["running_var"]) for table in self._tables))

    def _settings(self, statistics: list[Tensor]) -> NormSettings:
        layers = [(layer.momentum, is_synced(layer), not isinstance(layer, InstanceNormBase)) for layer in self.layers]
        widths = tuple(map(len, statistics[::2]))
        return _settings_on_device(tuple(layers), widths, statistics[0].device, statistics[0].dtype)

    def _may_have_run(self, counters: list[Tensor]) -> bool:
        """Say whether the part that has just ended may have updated any of the layers."""
        replays_before, self._graph_replays = self._graph_replays, cuda_graphs.replay_count()
        if not self._counter_versions.matches(TensorVersions.of(counters)):
            return True
        if not any(map(_is_training, self.layers)):
            return False
        # The replay of a CUDA graph changes no version. The counters' values show it, but reading those waits for the
        # device, so that is done ever more seldom.
        first = self.layers[0]
        if first in _run_without_versions or self._graph_replays != replays_before:
            return True
        _parts_without_run[first] = parts = _parts_without_run.get(first, 0) + 1
        reads_values = self._start_counts.is_cpu or is_worth_comparing(parts)
        if reads_values and not torch.equal(torch.stack(counters), self._start_counts):
            _run_without_versions.add(first)
        return first in _run_without_versions

    def _calls_of_later_ranks(self, rank: int, calls_by_rank: Tensor) -> Tensor:
        """Count each layer's calls that come after all of this rank's. The ranks hold consecutive parts, in order."""
        return calls_by_rank[rank + 1 :].sum(0)

    def _write(self, statistics: list[Tensor], flat: Tensor, counts: Tensor) -> None:
        sizes, counters = list(map(len, statistics)), self._counters()
        packing.copy_present(list(map(_data, statistics)), flat.to(statistics[0].dtype).split(sizes))
        packing.copy_present(list(map(_data, counters)), counts.unbind())
        self._counter_versions = TensorVersions.of(counters)


def group_norm_layers(layers: Iterable[Any]) -> list[NormUpdates]:
    """Group the layers by device and dtype. A lazy layer stands alone, since only some ranks may materialize it."""
    groups: dict[object, list[Any]] = {}
    for index, layer in enumerate(layers):
        if (mean := module_dicts(layer)[1]["running_mean"]) is not None:
            groups.setdefault(index if is_lazy(mean) else (mean.device, mean.dtype), []).append(layer)
    return list(map(NormUpdates, groups.values()))


def _count_call(layer: Any, *_: object) -> None:
    """Count a call of an InstanceNorm, which does not do so itself."""
    if layer.training:
        layer.num_batches_tracked.add_(1)


@functools.lru_cache(16)
def _settings_on_device(
    layers: tuple[tuple[float | None, bool, bool], ...],
    widths: tuple[int, ...],
    device: torch.device,
    dtype: torch.dtype,
) -> NormSettings:
    """Build the settings from each layer's momentum, whether it is synced, and whether it counts its calls."""
    _, are_synced, count_calls = zip(*layers, strict=True)
    # A synced layer has seen all parts at once, so each rank's change is the whole change, and the last one stands.
    decays = [0.0 if synced else 1 - float(momentum or 0) for momentum, synced, _ in layers]
    are_cumulative = [momentum is None and counts and not synced for momentum, synced, counts in layers]
    with torch.device("cpu"):
        on_cpu = NormSettings(
            decay=torch.tensor(decays, dtype=torch.promote_types(dtype, torch.float32)),
            is_cumulative=torch.tensor(are_cumulative),
            is_synced=torch.tensor(are_synced),
            counts_calls=torch.tensor(count_calls),
            layer_index=torch.repeat_interleave(2 * torch.tensor(widths)),
        )
    return NormSettings(*(upload(each, device) for each in on_cpu))

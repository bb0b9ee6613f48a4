"""The running statistics of norm layers, as one process has them after it has run the same parts in turn.

A call does r <- (1 - m) r + m s, and training never reads r. So what a part has added to the batch's r is worth that
much in the end, times (1 - m) for each later call. All layers of a model go through each kernel together.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable, Sequence
from itertools import chain, compress
from operator import attrgetter, ne
from typing import Any

import torch
from torch import Tensor

from instep._engine.diagnostics.schedule import is_worth_comparing
from instep._engine.model.gradient_state import TensorVersions
from instep._parts.summation import Summation
from instep._tensors import packing
from instep._tensors.kinds import is_lazy
from instep._torch import graphs
from instep._torch.layers import InstanceNormBase, is_synced
from instep._torch.tensors import joined, module_tables
from instep._transport.connect import Transport

_data = attrgetter("data")  # a write to it leaves alone the version, which the layer's backward pass checks
_is_training = attrgetter("training")
# By the first layer of a kind: those that have been seen to run with no sign, and how often the others were looked at.
_replayed: weakref.WeakSet[Any] = weakref.WeakSet()
_idle_parts: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


class Statistics:
    """Those of layers that are alike in device and dtype, during one loop."""

    calls_of_all_ranks: Tensor  # of each layer, once the changes have been applied

    def __init__(self, layers: Sequence[Any]) -> None:
        self.layers, self._tables = layers, [module_tables(layer)[1] for layer in layers]
        self._hooks = [each.register_forward_hook(_count) for each in layers if isinstance(each, InstanceNormBase)]
        self._stamps = TensorVersions.of(self._counters())
        self._counts, self._replays = torch.stack(self._counters()), graphs.replays()
        self._found = None if self.are_lazy() else joined(self._values())
        self._notes: list[tuple[Tensor, Tensor] | None] = []  # for each part: its change, and its calls of each layer

    @property
    def have_run(self) -> bool:
        return any(self._notes)

    def _counters(self) -> list[Tensor]:
        return [table["num_batches_tracked"] for table in self._tables]

    def _values(self) -> list[Tensor]:
        return list(chain.from_iterable((table["running_mean"], table["running_var"]) for table in self._tables))

    def are_lazy(self) -> bool:
        return is_lazy(self._tables[0]["running_mean"])

    def _constants(self, values: list[Tensor]) -> tuple[Tensor, ...]:
        """By layer: what a call keeps, whether it averages evenly, whether it is synced and whether it counts.

        The last has, for each element of the statistics, the number of its layer.
        """
        settings: list[Any] = [
            (layer.momentum, is_synced(layer), not isinstance(layer, InstanceNormBase)) for layer in self.layers
        ]
        return _constants(tuple(settings), tuple(map(len, values[::2])), values[0].device, values[0].dtype)

    def buffers(self) -> list[Tensor]:
        return [*self._values(), *self._counters()]

    def has_run_synced_layers(self) -> bool:
        """Say whether the present part has run a layer that normalises over all ranks."""
        now = TensorVersions.of(self._counters())
        written = map(ne, now.versions, self._stamps.versions)
        return any(map(is_synced, compress(self.layers, written)))

    def _may_have_run(self, counters: list[Tensor]) -> bool:
        """The replay of a graph changes no version. The values show it, but a device's are seldom waited for."""
        replays_before, self._replays = self._replays, graphs.replays()
        if not self._stamps.matches(TensorVersions.of(counters)):
            return True
        if not any(map(_is_training, self.layers)):
            return False
        first = self.layers[0]
        if first in _replayed or self._replays != replays_before:
            return True
        _idle_parts[first] = idle = _idle_parts.get(first, 0) + 1
        if (self._counts.is_cpu or is_worth_comparing(idle)) and not torch.equal(torch.stack(counters), self._counts):
            _replayed.add(first)
        return first in _replayed

    def note_part(self) -> None:
        counters = self._counters()
        if self.are_lazy() or not self._may_have_run(counters):
            self._notes.append(None)
            return
        values = self._values()
        if self._found is None:  # the part has made them
            self._found = joined([torch.zeros_like(values[0]), torch.ones_like(values[1])])
        kept, is_even, _, _, layer_of = self._constants(values)
        counts = torch.stack(counters)
        calls = (counts - self._counts).to(kept.dtype)
        gain = counts.to(kept.dtype).where(is_even, 1).index_select(0, layer_of)
        self._notes.append(((joined(values).to(kept.dtype) - self._found) * gain, calls))
        self._write(values, self._found, self._counts)

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def apply(self, transport: Transport, summation: Summation) -> None:
        """The ranks hold runs of parts, in order."""
        if self.are_lazy():
            return
        values = self._values()
        kept, is_even, are_synced, is_counted, layer_of = self._constants(values)
        found = joined(values).to(kept.dtype)
        calls = transport.data.all_gather(sum((note[1] for note in self._notes if note), torch.zeros_like(kept)))
        self.calls_of_all_ranks = calls.sum(0)
        later, worths = self._calls_after(transport.control.rank, calls), list[Tensor | None]()
        for note in reversed(self._notes):
            worths.append(None if note is None else note[0] * kept.pow(later).index_select(0, layer_of))
            later = later if note is None else later + note[1]
        total = summation.add_up(transport, worths[::-1], torch.zeros_like(found))
        counts = torch.stack(self._counters()) + calls.amax(0).where(are_synced, calls.sum(0)).long() * is_counted
        self._write(values, found + total / counts.clamp(min=1).where(is_even, 1).index_select(0, layer_of), counts)

    def _calls_after(self, rank: int, calls: Tensor) -> Tensor:
        return calls[rank + 1 :].sum(0)

    def _write(self, values: list[Tensor], flat: Tensor, counts: Tensor) -> None:
        sizes, counters = list(map(len, values)), self._counters()
        packing.copy_present(list(map(_data, values)), flat.to(values[0].dtype).split(sizes))
        packing.copy_present(list(map(_data, counters)), counts.unbind())
        self._stamps = TensorVersions.of(counters)


def statistics_of(layers: Iterable[Any]) -> list[Statistics]:
    """A lazy layer stands alone, since some ranks may make it and others not."""
    alike: dict[object, list[Any]] = {}
    for number, layer in enumerate(layers):
        if (mean := module_tables(layer)[1]["running_mean"]) is not None:
            alike.setdefault(number if is_lazy(mean) else (mean.device, mean.dtype), []).append(layer)
    return list(map(Statistics, alike.values()))


def _count(layer: Any, *_: object) -> None:
    """An instance norm does not count its calls by itself."""
    if layer.training:
        layer.num_batches_tracked.add_(1)


@functools.lru_cache(16)
def _constants(
    settings: tuple[tuple[float | None, bool, bool], ...],
    widths: tuple[int, ...],
    device: torch.device,
    dtype: torch.dtype,
) -> tuple[Tensor, ...]:
    # A synced layer has seen all parts at once, so each rank's change is the whole change, and the last one stands.
    momenta, synced, counted = zip(*settings, strict=True)
    kept = [0.0 if syncs else 1 - float(momentum or 0) for momentum, syncs in zip(momenta, synced, strict=True)]
    even = [momentum is None and counts and not syncs for momentum, syncs, counts in settings]
    with torch.device("cpu"):
        by_layer = [torch.tensor(kept, dtype=torch.promote_types(dtype, torch.float32))]
        by_layer += map(torch.tensor, (even, synced, counted))
        layer_of = torch.repeat_interleave(2 * torch.tensor(widths))
    return tuple(each.to(device, non_blocking=device.type != "cpu") for each in (*by_layer, layer_of))

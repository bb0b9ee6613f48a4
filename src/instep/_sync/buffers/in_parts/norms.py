"""The running statistics of norm layers, as one process has them after it has run the same parts in turn.

A call does r <- (1 - m) r + m s, and training never reads r. So what a part has added to the batch's r is worth that
much in the end, times (1 - m) for each later call. All layers of a model go through each kernel together.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from instep._model.ledger import Stamps
from instep._sync.summing import Summing
from instep._tensors import packing
from instep._tensors.kinds import is_lazy
from instep._torch.layers import InstanceNormBase
from instep._torch.tensors import joined, module_tables
from instep._transport.connect import Transport

_data = attrgetter("data")  # a write to it leaves alone the version, which the layer's backward pass checks


class Statistics:
    """Those of layers that are alike in device and dtype, during one loop."""

    def __init__(self, layers: Sequence[Any]) -> None:
        self._layers, self._tables = layers, [module_tables(layer)[1] for layer in layers]
        self._hooks = [each.register_forward_hook(_count) for each in layers if isinstance(each, InstanceNormBase)]
        self._stamps = Stamps.of(self._counters())
        self._counts = torch.stack(self._counters())
        self._found = None if self._are_lazy() else joined(self._values())
        self._notes: list[tuple[Tensor, Tensor] | None] = []  # for each part: its change, and its calls of each layer

    @property
    def have_run(self) -> bool:
        return any(self._notes)

    def _counters(self) -> list[Tensor]:
        return [table["num_batches_tracked"] for table in self._tables]

    def _values(self) -> list[Tensor]:
        return list(chain.from_iterable((table["running_mean"], table["running_var"]) for table in self._tables))

    def _are_lazy(self) -> bool:
        return is_lazy(self._tables[0]["running_mean"])

    def _constants(self, values: list[Tensor]) -> tuple[Tensor, ...]:
        """By layer: what a call keeps, whether it averages evenly, whether it is synced and whether it counts.

        The last has, for each element of the statistics, the number of its layer.
        """
        settings: list[Any] = [(layer.momentum, type(layer)) for layer in self._layers]
        return _constants(tuple(settings), tuple(map(len, values[::2])), values[0].device, values[0].dtype)

    def note_part(self) -> None:
        counters = self._counters()
        if self._stamps.matches(Stamps.of(counters)) or self._are_lazy():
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

    def apply(self, transport: Transport, summing: Summing) -> None:
        """The ranks hold runs of parts, in order."""
        if self._are_lazy():
            return
        values = self._values()
        kept, is_even, is_synced, is_counted, layer_of = self._constants(values)
        found = joined(values).to(kept.dtype)
        calls = transport.data.all_gather(sum((note[1] for note in self._notes if note), torch.zeros_like(kept)))
        later, worths = calls[transport.control.rank + 1 :].sum(0), list[Tensor | None]()
        for note in reversed(self._notes):
            worths.append(None if note is None else note[0] * kept.pow(later).index_select(0, layer_of))
            later = later if note is None else later + note[1]
        total = summing.add_up(transport, worths[::-1], torch.zeros_like(found))
        counts = torch.stack(self._counters()) + calls.amax(0).where(is_synced, calls.sum(0)).long() * is_counted
        self._write(values, found + total / counts.clamp(min=1).where(is_even, 1).index_select(0, layer_of), counts)

    def _write(self, values: list[Tensor], flat: Tensor, counts: Tensor) -> None:
        sizes, counters = list(map(len, values)), self._counters()
        packing.copy_present(list(map(_data, values)), flat.to(values[0].dtype).split(sizes))
        packing.copy_present(list(map(_data, counters)), counts.unbind())
        self._stamps = Stamps.of(counters)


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
    settings: tuple[tuple[float | None, type[nn.Module]], ...],
    widths: tuple[int, ...],
    device: torch.device,
    dtype: torch.dtype,
) -> tuple[Tensor, ...]:
    # A synced layer has seen all parts at once, so each rank's change is the whole change, and the last one stands.
    synced = [any(base.__name__ == "SyncBatchNorm" for base in kind.__mro__) for _, kind in settings]
    counted = [not issubclass(kind, InstanceNormBase) for _, kind in settings]
    facts = list(zip((momentum for momentum, _ in settings), synced, counted, strict=True))
    kept = [0.0 if is_synced else 1 - float(momentum or 0) for momentum, is_synced, _ in facts]
    even = [momentum is None and is_counted and not is_synced for momentum, is_synced, is_counted in facts]
    with torch.device("cpu"):
        by_layer = [torch.tensor(kept, dtype=torch.promote_types(dtype, torch.float32))]
        by_layer += map(torch.tensor, (even, synced, counted))
        layer_of = torch.repeat_interleave(2 * torch.tensor(widths))
    return tuple(each.to(device, non_blocking=device.type != "cpu") for each in (*by_layer, layer_of))

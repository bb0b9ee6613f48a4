"""Combines the buffers that `replicate(..., buffers=...)` has given a rule."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from instep._protocol.agreed import BufferRule
from instep._tensors import checksum, packing
from instep._transport.connect import Transport

_GATHERED_BYTES = 32 << 20  # at a time, from all ranks together


class Combiner:
    def __init__(self, transport: Transport) -> None:
        self._control, self._data = transport.control, transport.data
        self._starts: dict[str, Tensor] = {}  # what each summed buffer held after the last exchange

    def start_from(self, buffers: Mapping[str, Tensor], rules: Mapping[str, BufferRule]) -> None:
        """These values are no rank's own change."""
        self._starts |= {name: buffers[name].detach().clone() for name, rule in rules.items() if rule == "sum"}

    def note_shared_change(self, name: str, change: Tensor) -> None:
        """Every rank has added this to a summed buffer, and it counts once."""
        start = self._starts.get(name)
        self._starts[name] = change if start is None else change_of(change, -widened(start))

    def combine(
        self,
        buffers: Mapping[str, Tensor],
        rules: Mapping[str, BufferRule],
        active: Sequence[int],
        counts_alike_once: bool,
    ) -> None:
        """Each rank reduces the same rows in the same order, so all get the same bits.

        With `counts_alike_once`, buffers that are equal on all ranks stay: one script has changed them, as by a reset.
        """
        are_equal = self._are_equal([buffers[name] for name in sorted(rules)]) if counts_alike_once else {}
        alike: dict[tuple[BufferRule, str, torch.dtype], list[str]] = {}
        for name, rule in sorted(rules.items()):
            alike.setdefault((rule, buffers[name].device.type, buffers[name].dtype), []).append(name)
        results: list[tuple[str, Tensor]] = []
        for (rule, *_), names in alike.items():
            # One rank brings its whole value, and the others their changes.
            as_change = rule == "sum" and self._control.rank != active[0]
            own = [change_of(buffers[n], self._starts.get(n)) if as_change else buffers[n] for n in names]
            flat = torch.cat([tensor.flatten().to(own[0].device) for tensor in own])
            pieces = flat.split(max(1, _GATHERED_BYTES // (flat.itemsize * self._control.size)))
            flat = torch.cat([_reduced(self._data.all_gather(piece), rule, active) for piece in pieces])
            results += zip(names, flat.split([tensor.numel() for tensor in own]), strict=True)
        for name, values in results:  # only now, since one tensor may have two names
            buffer, values = buffers[name].data, values.view(buffers[name].shape)
            buffer.copy_(buffer.where(are_equal[buffer.device.type], values) if are_equal else values)
        self.start_from(buffers, rules)

    def _are_equal(self, buffers: Sequence[Tensor]) -> dict[str, Tensor]:
        """Give a flag for each type of device, which the host does not wait for."""
        flags = {}
        for kind in sorted({buffer.device.type for buffer in buffers}):
            own = checksum.of_bytes([packing.as_bytes(buffer) for buffer in buffers if buffer.device.type == kind])
            sums = self._data.all_gather(own if isinstance(own, Tensor) else torch.tensor(own, device="cpu"))
            flags[kind] = (sums == sums[0]).all()
        return flags


def change_of(buffer: Tensor, start: Tensor | None) -> Tensor:
    """A buffer that is new started from zero, and so did the part by which one has grown."""
    change = buffer.clone()
    if start is not None and start.dim() == buffer.dim():
        common = tuple(slice(min(sizes)) for sizes in zip(start.shape, buffer.shape, strict=True))
        change[common] -= start[common].to(buffer).nan_to_num(0, 0, 0)  # inf - inf would be NaN
    return change


def widened(tensor: Tensor) -> Tensor:
    """Give it in a dtype in which a sum of many loses little."""
    is_exact = not (tensor.is_floating_point() or tensor.is_complex())
    return tensor.to(torch.int64 if is_exact else torch.promote_types(tensor.dtype, torch.float32))


def _reduced(rows: Tensor, rule: BufferRule, active: Iterable[int]) -> Tensor:
    """An idle rank's values are old, so only its change counts."""
    chosen = rows if rule == "sum" or len(ranks := list(active)) == len(rows) else torch.stack([rows[r] for r in ranks])
    if rule in ("min", "max"):
        return chosen.amin(0) if rule == "min" else chosen.amax(0)
    wide = widened(chosen)
    total = sum(wide[1:], wide[0])  # `Tensor.sum` may choose its order by the number of threads
    if rule == "mean":
        total = total / len(chosen) if total.is_floating_point() else total // len(chosen)
        total = wide[0].where((wide == wide[0]).all(0), total)  # the mean of three equal numbers may be another
    return total.to(rows.dtype)

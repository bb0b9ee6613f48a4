"""Combines the ranks' values of the buffers that have a rule, with one contribution from each rank."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from instep._engine.buffers import rules
from instep._protocol.agreed import BufferRule
from instep._tensors import checksum, packing
from instep._transport.connect import Transport

_GATHERED_BYTES = 32 << 20  # at a time, from all ranks together


class RankCombiner:
    """Combines one model's buffers. Each rank merges the same rows in the same order, so all get the same bits.

    The rule "rank0" never comes here, since a broadcast gives its result at less cost.
    """

    def __init__(self, transport: Transport) -> None:
        self._control, self._data, self._is_alone = transport.control, transport.data, transport.link is None
        self._starts: dict[str, Tensor] = {}  # of summed buffers. A rank's own change is measured from these

    def start_from(self, buffers: Mapping[str, Tensor], rule_of: Mapping[str, BufferRule]) -> None:
        """Measure this rank's next changes to the summed buffers from their present values."""
        self._starts |= {name: buffers[name].detach().clone() for name, rule in rule_of.items() if rule == "sum"}

    def add_to_start(self, name: str, change: Tensor) -> None:
        """Record a change that every rank has added to a summed buffer, so that it is not counted for each rank."""
        if not self._is_alone:
            start = self._starts.get(name)
            self._starts[name] = change if start is None else rules.change_since(change, -rules.widened(start))

    def combine(
        self,
        buffers: Mapping[str, Tensor],
        rule_of: Mapping[str, BufferRule],
        active: Sequence[int],
        keeps_if_equal: bool,
    ) -> None:
        """Overwrite each buffer in `rule_of` with the result of its rule. Collective.

        With `keeps_if_equal`, buffers that are equal on all ranks keep their values, so that a reset counts once.
        """
        are_equal = self._are_equal([buffers[name] for name in sorted(rule_of)]) if keeps_if_equal else {}
        groups: dict[tuple[BufferRule, str, torch.dtype], list[str]] = {}
        for name, rule in sorted(rule_of.items()):
            groups.setdefault((rule, buffers[name].device.type, buffers[name].dtype), []).append(name)

        results: list[tuple[str, Tensor]] = []
        for (rule, *_), names in groups.items():
            # For a sum, the first active rank sends its whole value, and the others only their changes.
            sends_change = rule == "sum" and self._control.rank != active[0]
            own = [rules.change_since(buffers[n], self._starts.get(n)) if sends_change else buffers[n] for n in names]
            flat = torch.cat([tensor.flatten().to(own[0].device) for tensor in own])
            chunks = flat.split(max(1, _GATHERED_BYTES // (flat.itemsize * self._control.world_size)))
            flat = torch.cat([_combine_rows(rule, self._data.all_gather(chunk), active) for chunk in chunks])
            results += zip(names, flat.split([tensor.numel() for tensor in own]), strict=True)

        for name, values in results:  # only now, since one tensor may have two names
            buffer, values = buffers[name].data, values.view(buffers[name].shape)
            buffer.copy_(buffer.where(are_equal[buffer.device.type], values) if are_equal else values)
        self.start_from(buffers, rule_of)

    def _are_equal(self, buffers: Sequence[Tensor]) -> dict[str, Tensor]:
        """Return, for each device type, whether its buffers are equal on all ranks. The flag stays on the device."""
        flags = {}
        for device_type in sorted({buffer.device.type for buffer in buffers}):
            own = checksum.of_bytes([packing.as_bytes(each) for each in buffers if each.device.type == device_type])
            checksums = self._data.all_gather(own if isinstance(own, Tensor) else torch.tensor(own, device="cpu"))
            flags[device_type] = (checksums == checksums[0]).all()
        return flags


def _combine_rows(rule: BufferRule, rows: Tensor, active: Sequence[int]) -> Tensor:
    """Apply a rule to one row from each rank."""
    if rule != "sum" and len(active) < len(rows):  # an idle rank's values are stale, so only its changes count
        rows = torch.stack([rows[rank] for rank in active])
    [(total, weight)] = rules.merge(rule, [rules.contribution(rule, row) for row in rows])
    result = rules.result(rule, total, weight, rows.dtype)
    if rule == "mean":  # after rounding, the mean of three equal numbers may be another number
        result = rows[0].where((rows == rows[0]).all(0), result)
    return result

"""Sets aside, and later applies, the updates that one loop's parts make to the buffers of one model."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from instep._engine.buffers import rules
from instep._engine.buffers.buffer_sync import BufferSync
from instep._engine.buffers.combining import RankCombiner
from instep._engine.buffers.kinds import BufferLocation
from instep._engine.collectives.gather_trees import gather_pytrees
from instep._parts.buffers.norms import NormUpdates, group_norm_layers
from instep._parts.buffers.saved_buffer import SavedBuffer
from instep._parts.buffers.torch_layers import LayerUpdates
from instep._protocol.agreed import BufferRule
from instep._tensors.kinds import is_lazy
from instep._transport.connect import Transport
from instep._utils.errors import InstepError


class RuleUpdates:
    """The contributions of this rank's parts to one buffer that has a rule."""

    def __init__(self, name: str, rule: BufferRule, saved: SavedBuffer, combiner: RankCombiner, bitwise: bool) -> None:
        self._name, self._rule, self._saved, self._combiner = name, rule, saved, combiner
        # A rank that merges its own parts holds and sends one copy, but the rounding of sums then depends on the ranks.
        self._merges_early = not (bitwise and rule in ("sum", "mean"))
        self.updates: list[rules.Contribution] = []

    def end_part(self, weight: float) -> None:
        value = self._saved.take_and_restore()
        if self._rule == "mean" and not weight:  # a mean over no tokens may be NaN
            return
        self.updates.append(rules.contribution(self._rule, value, self._saved.start, weight))
        if self._merges_early:
            self.updates = rules.merge(self._rule, self.updates)

    def apply(self, contributions: Sequence[rules.Contribution]) -> None:
        """Set the buffer from all ranks' contributions, which come in the parts' order."""
        (total, weight), *unmerged = rules.merge(self._rule, contributions)
        if unmerged:
            raise InstepError(
                f"the {self._rule} of the buffer {self._name} cannot be taken, since one part left it with shape "
                f"{list(total.shape)}, and another with {list(unmerged[0][0].shape)}.\nResize it outside the parts."
            )
        start = self._saved.current().detach()
        total = total.to(start.device)
        self._saved.set(rules.result(self._rule, total, weight, start.dtype, start))
        if self._rule == "sum":
            self._combiner.add_to_start(self._name, total)


class ModelUpdates:
    """The updates to one model's buffers: to its norm layers, its buffers with a rule, and torch's other layers."""

    def __init__(self, sync: BufferSync, claimed: set[nn.Module], bitwise: bool) -> None:
        """`claimed` has the layers that earlier models track, since models may share one. This model's are added."""
        self.kinds = kinds = sync.kinds()
        norm_layers = [layer for each in kinds.norm_layers if (layer := each()) is not None and layer not in claimed]
        self.norms: list[NormUpdates] = group_norm_layers(norm_layers)
        self._others: dict[str, RuleUpdates | LayerUpdates] = {}
        self._saved: list[SavedBuffer] = []  # all buffers of `_others`

        names_by_tensor: dict[int, list[str]] = {}
        for name, (location, _) in kinds.with_rule.items():
            if _has_value(location):
                names_by_tensor.setdefault(id(location.get()), []).append(name)
        for names in names_by_tensor.values():
            self._saved.append(buffer := SavedBuffer([kinds.with_rule[name][0] for name in names]))
            self._others[names[0]] = RuleUpdates(names[0], kinds.with_rule[names[0]][1], buffer, sync.combiner, bitwise)

        for name, (reference, keys, kind) in kinds.other_layers.items():
            locations = list(filter(_has_value, (BufferLocation(reference, key) for key in keys)))
            if locations and (layer := reference()) is not None and layer not in claimed:
                saved = {location.key: SavedBuffer([location]) for location in locations}
                self._saved += saved.values()
                self._others[name] = LayerUpdates(layer, kind, saved)
                claimed.add(layer)
        claimed.update(norm_layers)

    @property
    def has_run_norms(self) -> bool:
        return any(each.have_run for each in self.norms)

    @property
    def has_other_updates(self) -> bool:
        return any(each.updates for each in self._others.values())

    @property
    def has_written_others(self) -> bool:
        return any(buffer.was_written for buffer in self._saved)

    def other_buffers(self) -> list[Tensor]:
        return [tensor for buffer in self._saved for tensor in buffer.tensors()]

    def end_part(self, weight: float) -> None:
        for norms in self.norms:
            norms.end_part()
        for each in self._others.values():
            each.end_part(weight)

    def apply_others(self, transport: Transport, device_of: Callable[[str], torch.device]) -> None:
        """Apply all ranks' updates to the buffers that are not norm layers'. Collective."""
        own = {name: each.updates for name, each in self._others.items()}
        by_rank: list[dict[str, list[Any]]] = gather_pytrees(transport, own, "a buffer with a rule", device_of)
        for name, each in self._others.items():
            if updates := [update for theirs in by_rank for update in theirs.get(name, ())]:
                each.apply(updates)


def _has_value(location: BufferLocation) -> bool:
    return (buffer := location.get()) is not None and not is_lazy(buffer)

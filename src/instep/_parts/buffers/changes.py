"""What one loop's parts do to the buffers of one model."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from instep._engine.buffers.combining import Combiner
from instep._engine.buffers.roles import Reference, Roles, buffer_at, table_of
from instep._engine.collectives.gather_trees import gather_nests
from instep._parts.buffers.norms import Statistics, statistics_of
from instep._parts.buffers.rules import RuledBuffer
from instep._parts.buffers.slot import Place, Slot
from instep._parts.buffers.torch_layers import TorchLayer
from instep._parts.summation import Summation
from instep._tensors.kinds import is_lazy
from instep._transport.connect import Transport


class Changes:
    """`taken` has the modules that an earlier model looks after, and gains this one's."""

    def __init__(self, roles: Roles, combiner: Combiner, taken: set[nn.Module], is_exact: bool) -> None:
        self._roles = roles
        norms = [layer for reference in roles.norms if (layer := reference()) is not None and layer not in taken]
        self._statistics = statistics_of(norms)
        self._units: dict[str, RuledBuffer | TorchLayer] = {}
        tied: dict[int, tuple[str, list[Place]]] = {}
        for name, (reference, key, _) in roles.ruled.items():
            if (buffer := _made(reference, key)) is not None:
                tied.setdefault(id(buffer), (name, []))[1].append((table_of(reference), key))
        for name, places in tied.values():
            self._units[name] = RuledBuffer(name, Slot(places), roles.ruled[name][2], combiner, is_exact)
        for name, (reference, keys, combine) in roles.layers.items():
            slots = {key: Slot([(table_of(reference), key)]) for key in keys if _made(reference, key) is not None}
            if slots and (layer := reference()) is not None and layer not in taken:
                self._units[name] = TorchLayer(layer, slots, combine)
                taken.add(layer)
        taken.update(norms)

    def without_a_rule(self, persistent: bool) -> dict[str, Tensor | None]:
        places = self._roles.unruled if persistent else self._roles.caches
        return {name: buffer_at(*place) for name, place in places.items()}

    def combined(self) -> list[Tensor]:
        """List the buffers whose changes are combined, as they are now."""
        return [buffer for each in (*self._statistics, *self._units.values()) for buffer in each.buffers()]

    def has_run_synced_norms(self) -> bool:
        return any(each.has_run_synced_layers() for each in self._statistics)

    def note_part(self, weight: float) -> None:
        for each in self._statistics:
            each.note_part()
        for unit in self._units.values():
            unit.note_part(weight)

    def close(self) -> None:
        for each in self._statistics:
            each.close()

    @property
    def has_run_norms(self) -> bool:
        return any(each.have_run for each in self._statistics)

    @property
    def has_notes(self) -> bool:
        return any(unit.notes for unit in self._units.values())

    @property
    def was_written(self) -> bool:
        return any(unit.was_written for unit in self._units.values())

    def apply_statistics(self, transport: Transport, summation: Summation) -> list[Statistics]:
        for each in self._statistics:
            each.apply(transport, summation)
        return [each for each in self._statistics if not each.are_lazy()]

    def apply_notes(self, transport: Transport, device_of: Callable[[str], torch.device]) -> None:
        own = {name: unit.notes for name, unit in self._units.items()}
        everyones: Sequence[dict[str, list[Any]]] = gather_nests(transport, own, "a buffer with a rule", device_of)
        for name, unit in self._units.items():
            if notes := [note for theirs in everyones for note in theirs.get(name, ())]:
                unit.apply(notes, is_shared=transport.link is not None)


def _made(reference: Reference, key: str) -> Tensor | None:
    buffer = buffer_at(reference, key)
    return None if buffer is None or is_lazy(buffer) else buffer

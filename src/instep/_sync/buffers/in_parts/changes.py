"""What one loop's parts do to the buffers of one model."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from instep._model.replica import Replica
from instep._protocol.agreed import Rule
from instep._sync.buffers.combining import Combiner
from instep._sync.buffers.in_parts import torch_layers
from instep._sync.buffers.in_parts.norms import Statistics, statistics_of
from instep._sync.buffers.in_parts.rules import RuledBuffer
from instep._sync.buffers.in_parts.slot import Place, Slot
from instep._sync.buffers.in_parts.torch_layers import Combine, TorchLayer
from instep._sync.summing import Summing
from instep._sync.transfer.nests import gather_nests
from instep._tensors.kinds import is_lazy
from instep._torch.layers import NORM_BUFFERS, NormBase, is_scripted_norm
from instep._torch.tensors import module_tables
from instep._transport.connect import Transport

Reference = weakref.ref[nn.Module]


class Roles(NamedTuple):
    """How each buffer of a model is combined. An ignored buffer is in none of these."""

    ruled: dict[str, tuple[Reference, str, Rule]]
    norms: list[Reference]
    layers: dict[str, tuple[Reference, list[str], Combine]]
    unruled: dict[str, tuple[Reference, str]]  # the persistent ones without a rule
    caches: dict[str, tuple[Reference, str]]  # the others without one
    statistics: dict[str, Reference]  # of all norm layers, by the buffer's name
    implied: dict[str, Rule]  # of torch's layers


def roles_of(replica: Replica) -> Roles:
    roles, free = Roles({}, [], {}, {}, {}, {}, {}), dict[nn.Module, dict[str, str]]()
    places = {name: (module, key) for name, (owner, key) in replica.scan.buffer_places().items() if (module := owner())}
    for name, (module, key) in places.items():
        if rule := replica.given_rule_for(name):
            roles.ruled[name] = weakref.ref(module), key, rule
    ruled = {id(_buffer(reference, key)) for reference, key, _ in roles.ruled.values()} - {id(None)}
    for name, (module, key) in places.items():
        if name not in roles.ruled and id(_buffer(weakref.ref(module), key)) not in ruled:
            free.setdefault(module, {}).setdefault(key, name)
    for module, names in free.items():
        keys, combine = torch_layers.way_of(module)
        if is_norm := isinstance(module, NormBase) or is_scripted_norm(module):
            keys, combine = list(NORM_BUFFERS), torch_layers.latest
        if own := [key for key in keys if key in names]:
            if own == list(NORM_BUFFERS) and hasattr(module, "momentum"):
                roles.norms.append(weakref.ref(module))
            else:
                combine = combine if own == keys else torch_layers.latest
                roles.layers[names[own[0]]] = weakref.ref(module), own, combine
        for key, name in names.items():
            if key in NORM_BUFFERS[:2] and is_norm:
                roles.statistics[name] = weakref.ref(module)
            if key in own and (implied := torch_layers.rule_for(combine, key)):
                roles.implied[name] = implied
            if key not in own:
                (roles.caches if replica.scan.is_cache(name) else roles.unruled)[name] = weakref.ref(module), key
    return roles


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
                tied.setdefault(id(buffer), (name, []))[1].append((_table(reference), key))
        for name, places in tied.values():
            self._units[name] = RuledBuffer(name, Slot(places), roles.ruled[name][2], combiner, is_exact)
        for name, (reference, keys, combine) in roles.layers.items():
            slots = {key: Slot([(_table(reference), key)]) for key in keys if _made(reference, key) is not None}
            if slots and (layer := reference()) is not None and layer not in taken:
                self._units[name] = TorchLayer(layer, slots, combine)
                taken.add(layer)
        taken.update(norms)

    def without_a_rule(self, persistent: bool) -> dict[str, Tensor | None]:
        places = self._roles.unruled if persistent else self._roles.caches
        return {name: _buffer(*place) for name, place in places.items()}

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

    def apply_statistics(self, transport: Transport, summing: Summing) -> list[Statistics]:
        for each in self._statistics:
            each.apply(transport, summing)
        return [each for each in self._statistics if not each.are_lazy()]

    def apply_notes(self, transport: Transport, device_of: Callable[[str], torch.device]) -> None:
        own = {name: unit.notes for name, unit in self._units.items()}
        everyones: Sequence[dict[str, list[Any]]] = gather_nests(transport, own, "a buffer with a rule", device_of)
        for name, unit in self._units.items():
            if notes := [note for theirs in everyones for note in theirs.get(name, ())]:
                unit.apply(notes, is_shared=transport.link is not None)


def _table(reference: Reference) -> Any:
    return {} if (module := reference()) is None else module_tables(module)[1]


def _buffer(reference: Reference, key: str) -> Tensor | None:
    table = _table(reference)
    return table[key] if key in table else None  # noqa: SIM401 - a scripted module's table has no `get`


def _made(reference: Reference, key: str) -> Tensor | None:
    buffer = _buffer(reference, key)
    return None if buffer is None or is_lazy(buffer) else buffer

"""Sorts a model's buffers by how the ranks' or the parts' changes to them are combined."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn

from instep._engine.model.replica import Replica
from instep._protocol.agreed import BufferRule
from instep._torch.layers import NORM_BUFFERS, LayerKind, updated_buffers
from instep._torch.tensors import module_dicts

ModuleRef = weakref.ref[nn.Module]

MIN_MAX_RULES: Mapping[str, BufferRule] = {"min_val": "min", "max_val": "max"}  # of a `LayerKind.MIN_MAX`


class BufferLocation(NamedTuple):
    """A buffer's module and its key there. These outlast an assignment of another tensor."""

    module: ModuleRef
    key: str

    def table(self) -> Any:
        """Return the module's table of buffers, which is empty once the module has been collected."""
        return {} if (module := self.module()) is None else module_dicts(module)[1]

    def get(self) -> Tensor | None:
        table = self.table()
        return table[self.key] if self.key in table else None  # noqa: SIM401 - a scripted module's table has no `get`


@dataclass
class BufferKinds:
    """A model's buffers, by their names. An ignored buffer is in none of the fields."""

    with_rule: dict[str, tuple[BufferLocation, BufferRule]] = field(default_factory=dict)
    norm_layers: list[ModuleRef] = field(default_factory=list)
    # Torch's other layers that update their buffers, each with those buffers' keys, and under the first one's name.
    other_layers: dict[str, tuple[ModuleRef, list[str], LayerKind]] = field(default_factory=dict)
    without_rule: dict[str, BufferLocation] = field(default_factory=dict)  # the rest, if they are persistent
    caches: dict[str, BufferLocation] = field(default_factory=dict)  # the rest, if they are not

    # What a sync between the ranks needs of torch's layers. Their other buffers are estimates, and take rank 0's.
    norm_statistics: dict[str, ModuleRef] = field(default_factory=dict)  # running means and variances
    default_rules: dict[str, BufferRule] = field(default_factory=dict)


def classify_buffers(replica: Replica) -> BufferKinds:
    kinds = BufferKinds()
    locations = {name: BufferLocation(*place) for name, place in replica.scan.buffer_locations().items()}
    modules = {name: module for name, location in locations.items() if (module := location.module()) is not None}
    for name in modules:
        if rule := replica.given_rule_for(name):
            kinds.with_rule[name] = locations[name], rule

    ids_with_rule = {id(location.get()) for location, _ in kinds.with_rule.values()} - {id(None)}
    others: dict[nn.Module, dict[str, str]] = {}  # each module's keys, with a name for each
    for name, module in modules.items():
        if name not in kinds.with_rule and id(locations[name].get()) not in ids_with_rule:
            others.setdefault(module, {}).setdefault(locations[name].key, name)

    for module, names in others.items():
        claimed = _add_layer(kinds, module, names)
        for key, name in names.items():
            if key not in claimed:
                (kinds.caches if replica.scan.is_non_persistent(name) else kinds.without_rule)[name] = locations[name]
    return kinds


def _add_layer(kinds: BufferKinds, module: nn.Module, names: Mapping[str, str]) -> list[str]:
    """Add the module if it is one of torch's layers, and return those keys of `names` that its forward pass updates."""
    kind, all_keys = updated_buffers(module)
    keys, reference = [key for key in all_keys if key in names], weakref.ref(module)
    if kind is LayerKind.NORM:
        kinds.norm_statistics |= {names[key]: reference for key in keys if key in NORM_BUFFERS[:2]}
    # A layer's own arithmetic needs all of its buffers, and a norm layer's needs the momentum, which tracing drops.
    if keys != all_keys or (kind is LayerKind.NORM and not hasattr(module, "momentum")):
        kind = LayerKind.OTHER
    if kind is LayerKind.NORM:
        kinds.norm_layers.append(reference)
    elif keys:
        kinds.other_layers[names[keys[0]]] = reference, keys, kind
    if kind is LayerKind.MIN_MAX:
        kinds.default_rules |= {names[key]: MIN_MAX_RULES[key] for key in keys}
    return keys

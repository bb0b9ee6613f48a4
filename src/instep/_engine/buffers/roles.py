"""Sorts a model's buffers by how the ranks' or the parts' changes to them are combined."""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

from torch import Tensor, nn

from instep._engine.buffers import torch_layers
from instep._engine.buffers.torch_layers import Combine
from instep._engine.model.replica import Replica
from instep._protocol.agreed import BufferRule
from instep._torch.layers import NORM_BUFFERS, NormBase, is_scripted_norm
from instep._torch.tensors import module_tables

Reference = weakref.ref[nn.Module]


class Roles(NamedTuple):
    """How each buffer of a model is combined. An ignored buffer is in none of these."""

    ruled: dict[str, tuple[Reference, str, BufferRule]]
    norms: list[Reference]
    layers: dict[str, tuple[Reference, list[str], Combine]]
    unruled: dict[str, tuple[Reference, str]]  # the persistent ones without a rule
    caches: dict[str, tuple[Reference, str]]  # the others without one
    statistics: dict[str, Reference]  # of all norm layers, by the buffer's name
    implied: dict[str, BufferRule]  # of torch's layers


def roles_of(replica: Replica) -> Roles:
    roles, free = Roles({}, [], {}, {}, {}, {}, {}), dict[nn.Module, dict[str, str]]()
    places = {name: (module, key) for name, (owner, key) in replica.scan.buffer_places().items() if (module := owner())}
    for name, (module, key) in places.items():
        if rule := replica.given_rule_for(name):
            roles.ruled[name] = weakref.ref(module), key, rule
    ruled = {id(buffer_at(reference, key)) for reference, key, _ in roles.ruled.values()} - {id(None)}
    for name, (module, key) in places.items():
        if name not in roles.ruled and id(buffer_at(weakref.ref(module), key)) not in ruled:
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


def table_of(reference: Reference) -> Any:
    return {} if (module := reference()) is None else module_tables(module)[1]


def buffer_at(reference: Reference, key: str) -> Tensor | None:
    table = table_of(reference)
    return table[key] if key in table else None  # noqa: SIM401 - a scripted module's table has no `get`

"""The header fields of a sharded optimizer, and the choice of the rank that steps each parameter and keeps its state.

State never travels here. A parameter goes to a rank that has its state already, if any has.
"""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from typing import NamedTuple

from instep._protocol.agreed import AgreedState
from instep._protocol.masks import ModelMask
from instep._protocol.must_match import MustMatch


class ShardingFields(NamedTuple):
    optimizer: MustMatch = MustMatch()  # a digest of the sharded one that is about to step
    needs_owners: bool = False  # this rank's optimizer state may not be where the agreed owners say


NOT_SHARDED = ShardingFields(optimizer=MustMatch.of(0))
_SLACKS = (1.01, 1.04, 1.08)  # how far above an even share a rank may be filled, tried in turn


def balance_loads(sizes: Sequence[int], loads: Sequence[int]) -> list[int]:
    """Choose a rank for each size, so that the largest load grows little."""
    order = sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True)
    ranks, most = _to_the_emptiest(order, sizes, loads)
    least = max((sum(sizes) + sum(loads)) / len(loads), *sizes, *loads)
    for capacity in (slack * least for slack in _SLACKS):
        if capacity < most and (tighter := _to_the_first_with_room(order, sizes, loads, capacity)):
            return tighter
    return ranks


def _to_the_emptiest(order: Sequence[int], sizes: Sequence[int], loads: Sequence[int]) -> tuple[list[int], int]:
    """Put each on the emptiest rank, which evens out the counts too. Return the ranks and the largest load."""
    heap, ranks = sorted((load, rank) for rank, load in enumerate(loads)), [0] * len(sizes)
    for index in order:
        load, ranks[index] = heap[0]
        heapq.heapreplace(heap, (load + sizes[index], ranks[index]))
    return ranks, max(heap)[0]


def _to_the_first_with_room(
    order: Sequence[int], sizes: Sequence[int], loads: Sequence[int], capacity: float
) -> list[int] | None:
    """Put each on the first rank that has room, which does better when each rank gets only a few tensors."""
    rooms, ranks = [capacity - load for load in loads], [0] * len(sizes)
    for index in order:
        if (rank := next((rank for rank, room in enumerate(rooms) if room >= sizes[index]), None)) is None:
            return None
        ranks[index] = rank
        rooms[rank] -= sizes[index]
    return ranks


def assign(
    agreed: AgreedState, held: Sequence[ModelMask], moving: Sequence[ModelMask], kept: Sequence[Sequence[ModelMask]]
) -> AgreedState:
    """Give an owner to each of an optimizer's parameters that is `moving` or has state.

    The masks are by model. `kept` has, for each rank, the parameters whose state is there.
    """
    tables = [list(model.state_owners or [None] * len(model.specs)) for model in agreed.models]
    loads, free = [0] * len(kept), []
    for index, (model, table) in enumerate(zip(agreed.models, tables, strict=True)):
        keepers: dict[int, list[int]] = {position: [] for position in held[index].positions()}
        for rank, masks in enumerate(kept):
            for position in (masks[index] & held[index]).positions():
                keepers[position].append(rank)
        for position, ranks in keepers.items():
            if 0 < len(ranks) < len(kept) and table[position] not in ranks:
                table[position] = min(ranks, key=loads.__getitem__)
            if (owner := table[position]) is not None:
                loads[owner] += model.specs[position].nbytes
            elif ranks or position in moving[index]:
                free.append((index, position))
    sizes = [agreed.models[index].specs[position].nbytes for index, position in free]
    for (index, position), rank in zip(free, balance_loads(sizes, loads), strict=True):
        tables[index][position] = rank
    pairs = zip(agreed.models, tables, held, strict=True)
    return agreed._replace(models=tuple(m._replace(state_owners=tuple(t)) if mask else m for m, t, mask in pairs))

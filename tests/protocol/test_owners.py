"""Which rank owns each parameter's state in a sharded optimizer."""

import pytest
from hypothesis import given
from hypothesis import strategies as some

from instep._protocol import sharding
from instep._protocol.masks import ModelMask
from support.simulated_ranks import first_state

LAYER = [3 * 384 * 384, 3 * 384, 384 * 384, 384, 1536 * 384, 1536, 384 * 1536, *[384] * 5]


def loads(sizes, ranks, count):
    return [sum(size for size, owner in zip(sizes, ranks, strict=True) if owner == rank) for rank in range(count)]


@pytest.mark.parametrize("count", range(2, 10))
def test_the_benchmarks_transformer_is_spread_evenly(count):
    sizes = LAYER * 6
    assert max(loads(sizes, sharding.balance_loads(sizes, [0] * count), count)) <= 1.1 * sum(sizes) / count


@given(some.lists(some.integers(0, 1000)), some.integers(1, 40))
def test_no_rank_is_more_than_one_tensor_above_its_share(sizes, count):
    found = loads(sizes, sharding.balance_loads(sizes, [0] * count), count)
    assert sum(found) == sum(sizes) and max(found) <= sum(sizes) / count + max(sizes, default=0)


masks = some.integers(0, 2**12 - 1).map(ModelMask)


@given(some.lists(some.tuples(masks, masks, some.lists(masks, min_size=3, max_size=3)), min_size=1, max_size=4))
def test_an_owner_has_the_state_if_any_rank_has_and_stays_while_that_holds(steps):
    agreed = first_state([12])
    for held, moving, kept in steps:
        before = agreed.models[0].state_owners or [None] * 12
        agreed = sharding.assign(agreed, [held], [moving], [[mask] for mask in kept])
        for position, owner in enumerate(agreed.models[0].state_owners):
            keepers = [rank for rank, mask in enumerate(kept) if position in mask & held]
            assert owner in keepers or not keepers
            assert owner is not None or position not in moving & held
            assert owner == before[position] or before[position] not in (keepers or range(3))

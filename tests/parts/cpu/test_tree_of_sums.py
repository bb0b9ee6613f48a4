"""The order of a bitwise sum depends on the number of parts alone."""

import random

from instep._parts.bitwise.tree import Subtrees, subtrees_by_rank
from instep._parts.part import even_assignment


def expression(deal, absent):
    whole = Subtrees(deal[-1], 0, "({} + {})".format)
    for rank, spans in enumerate(subtrees_by_rank(deal)):
        own = Subtrees(deal[-1], deal[rank], "({} + {})".format)
        for number in sorted(set(range(*deal[rank : rank + 2])) - absent):
            own.take_part(number, str(number))
        own.skip_to(deal[rank + 1])
        for (_, end), value in zip(spans, own.values, strict=True):
            whole.take(end, value)
    return whole.values


def test_any_deal_gives_one_expression():
    assert expression((0, 1, 5), {3}) == ["(((0 + 1) + 2) + 4)"]
    for seed in range(300):
        draw = random.Random(seed)
        parts = draw.randint(1, 40)
        absent = {number for number in range(parts) if draw.random() < 0.2}
        deal = (0, *sorted(draw.choices(range(parts + 1), k=draw.randint(1, 8))), parts)
        assert expression(deal, absent) == expression((0, parts), absent)


def test_a_rank_has_one_subtree_if_the_ranks_are_a_power_of_two_that_divides_the_parts():
    for ranks in (1, 2, 4, 8, 16):
        for each in range(1, 12):
            assert set(map(len, subtrees_by_rank(even_assignment(ranks * each, ranks)))) == {1}

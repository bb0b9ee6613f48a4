"""The order of a bitwise sum depends on the number of parts alone."""

import random

from instep._parts.bitwise.tree import TreeSum, subtrees_by_rank
from instep._parts.part import even_assignment


def expression(assignment, absent):
    whole = TreeSum(assignment[-1], 0, "({} + {})".format)
    for rank, spans in enumerate(subtrees_by_rank(assignment)):
        own = TreeSum(assignment[-1], assignment[rank], "({} + {})".format)
        for number in sorted(set(range(*assignment[rank : rank + 2])) - absent):
            own.push_part(number, str(number))
        own.skip_to(assignment[rank + 1])
        for (_, end), value in zip(spans, own.values, strict=True):
            whole.push(end, value)
    return whole.values


def test_any_assignment_gives_one_expression():
    assert expression((0, 1, 5), {3}) == ["(((0 + 1) + 2) + 4)"]
    for seed in range(300):
        draw = random.Random(seed)
        parts = draw.randint(1, 40)
        absent = {number for number in range(parts) if draw.random() < 0.2}
        assignment = (0, *sorted(draw.choices(range(parts + 1), k=draw.randint(1, 8))), parts)
        assert expression(assignment, absent) == expression((0, parts), absent)


def test_a_rank_has_one_subtree_if_the_ranks_are_a_power_of_two_that_divides_the_parts():
    for ranks in (1, 2, 4, 8, 16):
        for each in range(1, 12):
            assert set(map(len, subtrees_by_rank(even_assignment(ranks * each, ranks)))) == {1}

"""The wording of mismatch errors."""

from instep._protocol import explain
from instep._utils.errors import format_ranks, rank_table


def test_a_lazy_parameter_fits_any_shape_but_nothing_else_does():
    lazy, small, large = ({"w": [shape, "float32"]} for shape in (None, [2], [3]))
    assert explain.differing([lazy, small]) == []
    assert explain.differing([lazy, small, large]) == explain.differing([lazy, {}]) == ["w"]


def test_messages_stay_short_at_512_ranks():
    assert format_ranks([5, 0, 1, 2]) == "ranks 0-2, 5"
    table = rank_table({rank: ["odd" if rank == 7 else "usual"] for rank in range(512)})
    assert table == "  ranks 0-6, 8-511   usual\n  rank 7             odd"
    assert len(rank_table({rank: [str(rank)] for rank in range(512)}).splitlines()) == 9

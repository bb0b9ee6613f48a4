"""The schedule of the rolling check."""

from hypothesis import given
from hypothesis import strategies as st

from instep._engine.drift import rolling
from instep._protocol.agreed import ParameterSpec


@given(st.lists(st.integers(0, 10**10), max_size=8))
def test_each_piece_of_each_parameter_has_one_turn(sizes):
    specs = [ParameterSpec(f"p{i}", (n,), "float32", 4, "float32", "cpu", None) for i, n in enumerate(sizes)]
    pieces = sorted(piece for turn in rolling.schedule(specs) for piece in turn)
    counts = {position: count for position, _, count in pieces}
    assert list(counts) == [position for position, size in enumerate(sizes) if size]
    assert pieces == [(position, piece, count) for position, count in counts.items() for piece in range(count)]

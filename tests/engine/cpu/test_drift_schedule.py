"""The schedule of the rolling checksums covers every weight."""

from hypothesis import given
from hypothesis import strategies as st

from instep._engine.drift import rolling
from instep._protocol.agreed import ParameterSpec


@given(st.lists(st.integers(0, 10**10), max_size=8))
def test_each_slice_of_each_parameter_is_in_one_check(sizes):
    specs = [ParameterSpec(f"p{i}", (n,), "float32", 4, "float32", "cpu", None) for i, n in enumerate(sizes)]
    slices = sorted(each for check in rolling.schedule(specs) for each in check)
    counts = {position: count for position, _, count in slices}
    assert list(counts) == [position for position, size in enumerate(sizes) if size]
    assert slices == [(position, index, count) for position, count in counts.items() for index in range(count)]

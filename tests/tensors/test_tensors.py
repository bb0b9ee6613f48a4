"""Checksums, packing and aliasing."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from instep._tensors import aliasing, checksum, packing


@given(st.integers(1, 600_000), st.randoms())
def test_checksum_sees_a_flipped_bit_a_swap_and_changes_that_cancel(size, random):
    data = torch.randint(1, 255, (size,), dtype=torch.uint8, generator=torch.Generator().manual_seed(size))
    first, second = random.randrange(size), random.randrange(size)
    flipped, swapped, both_signs = data.clone(), data.clone(), data.clone()
    flipped[first] ^= 1 << random.randrange(8)
    swapped[[first, second]] = data[[second, first]]
    both_signs[first | 3 :: 8] ^= 128
    assert checksum.of_groups([[data]]) == checksum.of_groups([[torch.stack([data, data], 1)[:, 0]]])

    def as_on_a_gpu(pieces):
        return int(checksum.weighted_sum(pieces, 256 << 10))

    for checksum_of in (checksum.of_bytes, as_on_a_gpu):
        for other in (flipped, swapped, both_signs, data.clone()):
            assert (checksum_of([other]) == checksum_of([data])) == torch.equal(other, data)


@given(st.lists(st.integers(0, 20)), st.integers(1, 20))
def test_chunks_keep_order_and_limit(sizes, limit):
    chunks = list(packing.chunk_by_size(enumerate(sizes), limit))
    assert [index for chunk in chunks for index in chunk] == list(range(len(sizes)))
    assert all(len(chunk) == 1 or sum(sizes[index] for index in chunk) <= limit for chunk in chunks)


VIEWS = st.tuples(st.integers(0, 40), st.lists(st.tuples(st.integers(0, 3), st.integers(0, 6)), max_size=3))


@given(st.lists(VIEWS, max_size=6))
def test_overlap_is_found_where_spans_of_memory_intersect(drawn):
    cells = torch.arange(80)
    views = [cells.as_strided([n for n, _ in dims], [step for _, step in dims], offset) for offset, dims in drawn]
    spans = [set(range(view.min(), view.max() + 1)) if view.numel() else set() for view in views]
    expected = [id(view) for view, span in zip(views, spans, strict=True) if sum(bool(span & s) for s in spans) > 1]
    found = aliasing.find_overlapping(views, np.array([aliasing.span_bytes(view) for view in views], dtype=np.int64))
    assert list(map(id, found)) == expected
    assert all(aliasing.may_overlap_itself(view) for view in views if view.unique().numel() < view.numel())

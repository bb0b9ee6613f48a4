"""Properties of the parts that need no processes."""

import functools
import operator

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from instep._base.errors import name_ranks, rank_table
from instep._engine import disputes, drift, header, masks, plan
from instep._engine.header import Header, Layout, Point, Vote
from instep._engine.spec import describe
from instep._tensors import aliasing, checksum, packing


@given(st.lists(st.booleans(), max_size=200))
def test_masks_select_what_was_flagged(flags):
    chosen = [index for index, flag in enumerate(flags) if flag]
    mask = masks.from_flags(flags)
    assert masks.positions(mask) == chosen and masks.from_positions(chosen) == mask
    assert masks.positions(masks.spread((index % 3 == 0 for index in chosen), mask)) == [
        i for i in chosen if i % 3 == 0
    ]


@st.composite
def headers_of_ranks(draw):
    layout = Layout(draw(st.lists(st.integers(0, 70), max_size=3)), draw(st.integers(0, 5)))
    points = st.none() | st.builds(
        Point, st.integers(1, 2), st.sampled_from([0, 2**28 - 1]), st.sampled_from([0, 2**31])
    )
    votes = [st.builds(Vote, *[st.booleans()] * 6, *[st.integers(0, 2**n - 1)] * 5) for n in layout.parameter_counts]
    sums = st.sampled_from([None, 0, 2**63])
    one = st.builds(
        Header, points, sums, st.booleans(), st.booleans(), st.integers(0, layout.buckets), st.tuples(*votes)
    )
    return layout, draw(st.lists(one, min_size=1, max_size=4))


@given(headers_of_ranks())
def test_the_or_of_headers_is_their_tally(drawn):
    layout, headers = drawn
    bits = functools.reduce(operator.or_, (header.encode(own, layout) for own in headers))
    tally, points = header.decode(bits, layout), {own.point for own in headers} - {None}
    assert bits.bit_length() <= layout.width
    assert tally.points_differ == (len(points) > 1) and tally.point == (points.pop() if len(points) == 1 else None)
    assert tally.checksums_differ == (len({own.checksum for own in headers} - {None}) > 1)
    assert (tally.failed, tally.idle) == (any(own.failed for own in headers), any(own.idle for own in headers))
    assert tally.launched == max(own.launched for own in headers)
    for index, vote in enumerate(tally.votes):
        fields = zip(*(own.votes[index] for own in headers), strict=True)
        assert vote == tuple(functools.reduce(operator.or_, field) for field in fields)


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 9), st.booleans()), max_size=30), st.randoms())
def test_buckets_hold_each_predicted_slot_once_and_leave_in_order(drawn, random):
    slots = [plan.Slot(kind, size, 10, 3, alone=size == 9) for kind, size, _ in drawn]
    predicted, order = masks.from_flags(wanted for *_, wanted in drawn), random.sample(range(len(drawn)), len(drawn))
    buckets = plan.cut_buckets(order, predicted, slots)
    at_close = [index for index in [index for index in order if predicted >> index & 1][-2:] if slots[index].alone]
    assert sorted(index for bucket in (*buckets, at_close) for index in bucket) == masks.positions(predicted)
    assert not any(slots[index].alone for bucket in buckets if bucket[1:] for index in bucket)
    assert all(len({slots[index].kind for index in bucket}) == 1 for bucket in buckets)
    assert min(len(buckets), 1) <= sum(sum(slots[index].nbytes for index in bucket[:-1]) < 3 for bucket in buckets)
    assert all(sum(slots[index].nbytes for index in bucket[:-1]) < 10 for bucket in buckets)
    ready = [max(map(order.index, bucket)) for bucket in buckets]
    assert ready == sorted(ready)


@given(st.lists(st.integers(0, 12), unique=True), st.lists(st.integers(0, 12)))
def test_a_merged_order_follows_the_last_sighting_and_loses_nothing(known, seen):
    merged = plan.merge_order(known, seen)
    assert sorted(merged) == sorted({*known, *seen})
    assert [index for index in merged if index in seen] == list(dict.fromkeys(seen[::-1]))[::-1]


def test_a_head_that_was_not_seen_stays_ahead_of_its_trunk():
    assert plan.merge_order([7, 1, 0], [8, 1, 0]) == [8, 7, 1, 0]


@given(st.lists(st.integers(1, 2**20), min_size=1, max_size=5, unique=True))
def test_any_cycle_of_rounds_is_predicted(cycle):
    predictor = plan.Predictor()
    for reached in cycle * 2:
        predictor.learn(reached)
    for reached in cycle:
        assert predictor.predict() == reached
        predictor.learn(reached)


@given(st.integers(1, 600_000), st.randoms())
def test_checksum_sees_a_flipped_bit_a_swap_and_changes_that_cancel(size, random):
    data = torch.randint(1, 255, (size,), dtype=torch.uint8, generator=torch.Generator().manual_seed(size))
    first, second = random.randrange(size), random.randrange(size)
    flipped, swapped, both_signs = data.clone(), data.clone(), data.clone()
    flipped[first] ^= 1 << random.randrange(8)
    swapped[[first, second]] = data[[second, first]]
    both_signs[first | 3 :: 8] ^= 128
    assert checksum.of_each([data]) == checksum.of_each([torch.stack([data, data], 1)[:, 0]])
    for of in (checksum.of_each, lambda pieces: int(checksum.weighted_sum(pieces, 256 << 10))):  # a GPU uses the second
        for other in (flipped, swapped, both_signs, data.clone()):
            assert (of([other]) == of([data])) == torch.equal(other, data)


@given(st.lists(st.integers(0, 10**10), max_size=8))
def test_each_piece_of_each_parameter_has_one_turn(sizes):
    specs = [describe([f"p{i}"], torch.nn.Parameter(torch.empty(n, device="meta")), "cpu") for i, n in enumerate(sizes)]
    pieces = sorted(piece for turn in drift.schedule(specs) for piece in turn)
    counts = {position: count for position, _, count in pieces}
    assert list(counts) == [position for position, size in enumerate(sizes) if size]
    assert pieces == [(position, piece, count) for position, count in counts.items() for piece in range(count)]
    assert drift.PERIOD + drift.LAG < 100


@given(st.lists(st.integers(0, 20)), st.integers(1, 20))
def test_runs_keep_order_and_limit(sizes, limit):
    runs = list(packing.runs(enumerate(sizes), limit))
    assert [index for run in runs for index in run] == list(range(len(sizes)))
    assert all(len(run) == 1 or sum(sizes[index] for index in run) <= limit for run in runs)


VIEWS = st.tuples(st.integers(0, 40), st.lists(st.tuples(st.integers(0, 3), st.integers(0, 6)), max_size=3))


@given(st.lists(VIEWS, max_size=6))
def test_overlap_is_found_where_spans_of_memory_meet(drawn):
    cells = torch.arange(80)
    views = [cells.as_strided([n for n, _ in dims], [step for _, step in dims], offset) for offset, dims in drawn]
    spans = [set(range(view.min(), view.max() + 1)) if view.numel() else set() for view in views]
    expected = [id(view) for view, span in zip(views, spans, strict=True) if sum(bool(span & s) for s in spans) > 1]
    found = aliasing.overlapping(views, np.array([aliasing.extent(view) for view in views], dtype=np.int64))
    assert list(map(id, found)) == expected
    assert all(aliasing.may_overlap_itself(view) for view in views if view.unique().numel() < view.numel())


def test_a_lazy_parameter_fits_any_shape_but_nothing_else_does():
    lazy, small, large = ({"w": [shape, "float32"]} for shape in (None, [2], [3]))
    assert disputes.differing([lazy, small]) == []
    assert disputes.differing([lazy, small, large]) == disputes.differing([lazy, {}]) == ["w"]


def test_messages_stay_short_at_512_ranks():
    assert name_ranks([5, 0, 1, 2]) == "ranks 0-2, 5"
    table = rank_table({rank: ["odd" if rank == 7 else "usual"] for rank in range(512)})
    assert table == "  ranks 0-6, 8-511   usual\n  rank 7             odd"
    assert len(rank_table({rank: [str(rank)] for rank in range(512)}).splitlines()) == 9

"""The prediction of a backward, and its cut into buckets."""

from hypothesis import given
from hypothesis import strategies as st

from instep._protocol import plan
from instep._protocol.agreed import AgreedModel, BucketPlan, ParameterSpec, ReplicaOptions
from instep._protocol.masks import GroupMask, ModelMask

MB = 1 << 20
SLOTS = st.tuples(st.sampled_from(["float32", "float16"]), st.integers(0, 9), st.booleans())


@given(st.lists(SLOTS, max_size=30), st.sampled_from(["cpu", "cuda"]), st.randoms(use_true_random=True))
def test_buckets_hold_each_predicted_gradient_once_and_are_launched_in_order(drawn, place, random):
    specs = [
        ParameterSpec(str(i), (size,), dtype, MB // 2, dtype, place, None) for i, (dtype, size, _) in enumerate(drawn)
    ]
    model = AgreedModel(
        0, tuple(specs), ReplicaOptions(bucket_cap_mb=16), ModelMask.full(len(specs)), ModelMask.full(len(specs))
    )
    predicted, order = GroupMask.of(wanted for *_, wanted in drawn), random.sample(range(len(drawn)), len(drawn))
    buckets = plan.cut_buckets(order, predicted, [model], GroupMask())
    alone = {index for index, spec in enumerate(specs) if place == "cpu" and spec.nbytes >= 4 * MB}
    at_close = alone.intersection([index for index in order if index in predicted][-2:])
    contents = [bucket.mask.positions() for bucket in buckets]
    assert sorted(index for each in (*contents, at_close) for index in each) == predicted.positions()
    assert not any(alone.intersection(each) for each in contents if each[1:])
    assert all(len({specs[index].dtype for index in each}) == 1 for each in contents)
    before_last = [bucket.nbytes - specs[bucket.last].nbytes for bucket in buckets]
    assert all(size < 16 * MB for size in before_last)
    assert place == "cpu" or not buckets or min(before_last) < MB
    ready = [max(map(order.index, each)) for each in contents]
    assert ready == sorted(ready) == [order.index(bucket.last) for bucket in buckets]


@given(st.lists(st.integers(0, 12), unique=True), st.lists(st.integers(0, 12)))
def test_a_merged_order_follows_the_order_last_seen_and_loses_nothing(known, seen):
    merged = plan.merge_order(known, seen)
    assert sorted(merged) == sorted({*known, *seen})
    assert [index for index in merged if index in seen] == list(dict.fromkeys(seen[::-1]))[::-1]


def test_a_head_that_was_not_seen_stays_ahead_of_its_trunk():
    assert plan.merge_order([7, 1, 0], [8, 1, 0]) == [8, 7, 1, 0]


@given(st.lists(st.builds(GroupMask, st.integers(1, 2**20)), min_size=1, max_size=5, unique=True))
def test_any_cycle_of_syncs_is_predicted(cycle):
    history = BucketPlan()
    for reached in cycle * 2:
        history = plan.remember(history, reached)
    for reached in cycle:
        assert plan.predict(history) == reached
        history = plan.remember(history, reached)

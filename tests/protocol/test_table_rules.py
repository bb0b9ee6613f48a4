"""Which gradients are tables, and how they are cut into blocks."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from instep._protocol import plan, tables
from instep._protocol.agreed import AgreedModel, ParameterSpec, ReplicaOptions
from instep._protocol.header import ModelHeader
from instep._protocol.masks import NOTHING, GroupMask, ModelMask

LIMITS = st.builds(tables.limits_for, st.sampled_from(["shared memory", "gloo", "nccl"]), st.booleans())


def spec(shape, itemsize=4, order=None):
    return ParameterSpec("weight", shape, "float32", itemsize, "float32", "cuda", order)


@given(st.lists(st.integers(1, 5000), max_size=4), st.sampled_from([2, 4, 8, 16]), LIMITS)
def test_a_block_is_a_power_of_two_that_holds_whole_elements_and_words(shape, itemsize, limits):
    size = tables.block_bytes(spec(tuple(shape), itemsize), limits)
    assert size.bit_count() == 1 and size % itemsize == size % 8 == 0


@pytest.mark.parametrize(
    ("shape", "order", "expected"),
    [((99, 2), None, 8), ((99, 16), None, 64), ((99, 25), None, 64), ((99, 768), None, 256), ((4, 999), (1, 0), 16)],
)
def test_a_block_fits_a_row_in_memory(shape, order, expected):
    assert tables.block_bytes(spec(shape, order=order), tables.GLOO) == expected


@given(st.integers(0, 256), LIMITS)
def test_what_looks_like_a_table_stays_one_if_twice_as_many_rows_are_read(nonzero, limits):
    assert tables.looks_like_a_table(nonzero, 256, 64, limits) <= tables.skips_zeros(2 * nonzero, 256, 64, limits)
    assert tables.looks_like_a_table(0, 256, 64, limits) and not tables.skips_zeros(256, 256, 64, limits)


def test_small_blocks_must_be_fewer_to_be_worth_picking_out():
    assert tables.skips_zeros(30, 100, 256, tables.GLOO) and not tables.skips_zeros(30, 100, 8, tables.GLOO)


def test_a_table_leaves_the_buckets_and_comes_back():
    everything, table = ModelMask.full(3), ModelMask.at([0])
    models = (AgreedModel(0, (spec((9, 9)),) * 3, ReplicaOptions(), everything, everything),)
    current = plan.learn(plan.first_plan(models), models, (ModelHeader(produced=everything),), [[2, 1, 0]])
    for named in (table, NOTHING):
        current = plan.learn(current, models, (ModelHeader(produced=everything, tables=named),), ())
        assert [bucket.mask for bucket in current.buckets] == [everything - named]


def test_the_bucket_ahead_of_a_table_hides_behind_it_on_the_cpu():
    everything = ModelMask.full(2)
    models = (AgreedModel(0, (spec((9, 9))._replace(place="cpu"),) * 2, ReplicaOptions(), everything, everything),)
    for all_tables, is_early in ((GroupMask(), False), (GroupMask.at([0]), True)):
        (bucket,) = plan.cut_buckets([1, 0], GroupMask.at([1]), models, all_tables)
        assert bucket.early == is_early


def test_a_model_with_a_communication_hook_has_no_tables():
    everything = ModelMask.full(1)
    model = AgreedModel(0, (spec((9, 9)),), ReplicaOptions(comm_hook_name="hook"), everything, everything)
    assert tables.of_model(model, ModelHeader(tables=everything)) == NOTHING

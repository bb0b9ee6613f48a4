"""Masks, must-match values, and the header as bits."""

import functools
import operator

import pytest
from hypothesis import given
from hypothesis import strategies as st

from instep._protocol import encoding
from instep._protocol.agreed import AgreedModel, AgreedState, BucketPlan, ReplicaOptions
from instep._protocol.header import Header, ModelHeader
from instep._protocol.masks import NOTHING, GroupMask, ModelMask
from instep._protocol.must_match import MustMatch, MustMatchDigest


@given(st.lists(st.booleans(), max_size=200), st.sets(st.integers(0, 200)))
def test_masks_behave_as_sets(flags, others):
    chosen = {index for index, flag in enumerate(flags) if flag}
    mask, other = ModelMask.of(flags), ModelMask.at(others)
    assert mask.positions() == sorted(chosen) == [index for index in range(201) if index in mask]
    for operation in (operator.and_, operator.or_, operator.sub):
        assert operation(mask, other).positions() == sorted(operation(chosen, others))
    assert mask.where(index in others for index in sorted(chosen)) == mask & other


@pytest.mark.parametrize("operation", [operator.and_, operator.or_, operator.sub])
@pytest.mark.parametrize("other", [GroupMask(1), 1])
def test_masks_of_different_types_do_not_combine(operation, other):
    with pytest.raises(TypeError, match="does not combine"):
        operation(ModelMask(1), other)


@given(st.lists(st.none() | st.sampled_from([0, 1, 2**63, 2**64 - 1]), min_size=1))
def test_a_must_match_value_differs_when_two_ranks_state_different_values(values):
    reduced = MustMatch(
        functools.reduce(operator.or_, (0 if value is None else MustMatch.of(value) for value in values))
    )
    stated = set(values) - {None}
    assert (bool(reduced), reduced.differs) == (bool(stated), len(stated) > 1)
    assert reduced.differs or reduced.value == sum(stated)


def drawn(default, count, random):
    if isinstance(default, tuple):
        return type(default)._make(drawn(field, count, random) for field in default) if default else ()
    if isinstance(default, MustMatch):
        return random.choice([MustMatch(), MustMatch.of(random.getrandbits(64))])
    return random.random() < 0.3 if isinstance(default, bool) else ModelMask(random.getrandbits(count))


def combined(values, default):
    """The OR of each field. A digest on which the ranks agree is left out."""
    if isinstance(default, tuple):
        return tuple(map(combined, zip(*values, strict=True), default))
    bits = functools.reduce(operator.or_, map(int, values))
    return 0 if type(default) is MustMatchDigest and not MustMatch(bits).differs else bits


@given(st.lists(st.integers(0, 70), max_size=3), st.integers(0, 5), st.randoms(use_true_random=True))
def test_the_or_of_headers_is_the_or_of_each_field(counts, buckets, random):
    models = tuple(AgreedModel(0, (None,) * count, ReplicaOptions(), NOTHING, NOTHING) for count in counts)
    agreed, headers = AgreedState(models, BucketPlan((None,) * buckets)), []
    for _ in range(random.randint(1, 4)):
        of_models = tuple(drawn(ModelHeader(), count, random) for count in counts)
        headers.append(
            drawn(Header(), 0, random)._replace(buckets_launched=random.randint(0, buckets), models=of_models)
        )
    encoded, widths = zip(*(encoding.encode(own, agreed) for own in headers), strict=True)
    bits = functools.reduce(operator.or_, encoded)
    assert len(set(widths)) == 1 and bits.bit_length() <= widths[0]

    expected = Header._make(combined(headers, Header(models=(ModelHeader(),) * len(counts))))
    most_launched = max(own.buckets_launched for own in headers)
    assert encoding.decode(bits, agreed) == expected._replace(buckets_launched=most_launched)

"""Masks, claims, and the header as bits."""

import functools
import operator

import pytest
from hypothesis import given
from hypothesis import strategies as st

from instep._protocol import header
from instep._protocol.agreed import Agreed, Model, Options, Plan
from instep._protocol.header import Claim, Fingerprint, Header, Vote
from instep._protocol.masks import NOTHING, GroupMask, ModelMask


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
def test_a_claim_is_disputed_when_two_ranks_state_different_values(values):
    tally = Claim(functools.reduce(operator.or_, (0 if value is None else Claim.of(value) for value in values)))
    stated = set(values) - {None}
    assert (bool(tally), tally.disputed) == (bool(stated), len(stated) > 1)
    assert tally.disputed or tally.value == sum(stated)


def drawn(default, count, random):
    if isinstance(default, Claim):
        return random.choice([Claim(), Claim.of(random.getrandbits(64))])
    return random.random() < 0.3 if isinstance(default, bool) else ModelMask(random.getrandbits(count))


@given(st.lists(st.integers(0, 70), max_size=3), st.integers(0, 5), st.randoms(use_true_random=True))
def test_the_or_of_headers_is_the_or_of_each_field(counts, buckets, random):
    models = tuple(Model(0, (None,) * count, Options(), NOTHING, NOTHING) for count in counts)
    agreed, headers = Agreed(models, Plan((None,) * buckets)), []
    for _ in range(random.randint(1, 4)):
        votes = tuple(Vote._make(drawn(field, count, random) for field in Vote()) for count in counts)
        headers.append(Header(*(drawn(field, 0, random) for field in Header()[:-2]), random.randint(0, buckets), votes))
    encoded, widths = zip(*(header.encode(own, agreed) for own in headers), strict=True)
    bits = functools.reduce(operator.or_, encoded)
    assert len(set(widths)) == 1 and bits.bit_length() <= widths[0]

    def combined(tuples, empty):
        """A fingerprint on which the ranks agree is left out."""
        fields = (functools.reduce(operator.or_, field) for field in zip(*tuples, strict=True))
        pairs = zip(fields, empty, strict=True)
        return tuple(0 if type(kind) is Fingerprint and not Claim(field).disputed else field for field, kind in pairs)

    tally = header.decode(bits, agreed)
    assert tally[:-2] == combined((own[:-2] for own in headers), Header()[:-2])
    assert tally.launched == max(own.launched for own in headers)
    assert list(tally.votes) == [combined(votes, Vote()) for votes in zip(*(own.votes for own in headers), strict=True)]

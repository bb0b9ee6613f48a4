"""`a.zip(b)` gives a function the parts of two batches that have the same number."""

import pytest
import torch

import instep
from support.in_parts import batches_of, first_batch_of, like_plain_pytorch
from support.ranks import assert_raised, error, launch, net, run, sgd


@like_plain_pytorch
def test_it_is_weighted_as_the_first_batch_also_where_a_rank_has_no_part(job):
    optimizer = sgd(model := job.replicate(net()))

    def mixed(x, other):
        return error(model(x) + other.mean())

    for first, second in zip(batches_of(job, 22, 11, parts=2), batches_of(job, 16, 8, parts=2), strict=True):
        optimizer.zero_grad()
        if job.is_reference:
            sum(len(x) / 11 * mixed(x, y) for x, y in zip(first.parts, second.parts, strict=True)).backward()
        else:
            first.zip(second).backward(mixed)
        optimizer.step()
    return model


@pytest.mark.devices("cpu")
def test_it_uses_all_its_batches_and_each_knows_its_part():
    def scenario(_):
        pairs = torch.utils.data.TensorDataset(torch.arange(8), -torch.arange(8))
        sources = [instep.Batches(source, size, parts=2) for source, size in ((pairs, 4), (range(6), 2), ("abcd", 2))]
        a, b, c = (next(iter(each)) for each in sources)
        seen = a.zip(b, c).map(lambda pair, number, letter: [(pair[1].tolist(), b.indices, a.rows.start, letter)])
        nested = (both := a.zip(b)).zip(c).map(lambda inner, _: [(len(inner), both.part, both.size)])
        return seen, nested, [each.step for each in sources]

    seen = [([0, -1], [0], 0, ["a"]), ([-2, -3], [1], 2, ["b"])]
    assert run(scenario, 3) == [(seen, [(2, 0, 4), (2, 1, 4)], [1, 1, 1])] * 3


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize(
    ("other", "phrase"),
    [
        (lambda: instep.Batches(range(8), 8, parts=2), "they have 4 and 2 parts"),
        (lambda: instep.Batches(range(3), 8, parts=4), "drop_last=True"),
        (lambda: instep.Batches(lambda index, _: iter(range(3 - index)), 8, parts=4), "a shard of a stream has ended"),
    ],
)
def test_parts_that_have_no_partner_are_refused(other, phrase, size):
    results = launch(lambda job: first_batch_of(job).zip(next(iter(other()))).map(lambda *_: 0), size)
    assert_raised(results, instep.InstepError, "batch.zip cannot pair", phrase)

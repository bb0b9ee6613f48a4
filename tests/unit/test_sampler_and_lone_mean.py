"""The sampler, and `global_mean` in a process that runs alone."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils import data as torch_data

import instep
from instep import DistributedSampler


def test_global_mean_alone_and_of_nothing():
    assert instep.global_mean(7, 2) == 3.5
    total = torch.tensor(0.0, requires_grad=True)
    (mean := instep.global_mean(total, 0)).backward()
    assert mean == 0 and total.grad == 0


@pytest.mark.parametrize(("total", "count"), [("1", 1), (1, -1), (1, float("nan")), (1, torch.ones(2))])
def test_global_mean_refuses_bad_input(total, count):
    with pytest.raises(instep.InstepError, match="Pass"):
        instep.global_mean(total, count)


jobs = st.tuples(st.integers(1, 30), st.integers(1, 4), st.booleans(), st.integers(0, 9), st.booleans())


@given(jobs)
def test_each_pass_is_torchs_next_epoch(job):
    length, size, *options = job
    for rank in range(size):
        ours, stock = (
            kind(range(length), size, rank, *options) for kind in (DistributedSampler, torch_data.DistributedSampler)
        )
        for epoch in (0, 1, 2, 7, 7, 8):
            stock.set_epoch(epoch)
            if epoch == 7:
                ours.set_epoch(epoch)
            assert list(ours) == list(stock) and len(ours) == len(stock)


@given(jobs)
def test_without_padding_each_sample_comes_once(job):
    length, size, shuffle, seed, _ = job
    samplers = [DistributedSampler(range(length), size, rank, shuffle, seed, pad=False) for rank in range(size)]
    assert sorted(itertools.chain(*samplers)) == list(range(length)) and sum(map(len, samplers)) == length


@given(jobs, st.integers(0, 40), st.booleans())
def test_a_resumed_sampler_goes_on_where_it_stopped(job, stop, pad):
    length, size, *options = job

    def make():
        return DistributedSampler(range(length), size, size - 1, *options, pad=pad)

    def take(sampler, count):
        return list(itertools.islice(itertools.chain.from_iterable(itertools.repeat(sampler, 90)), count))

    first, second = make(), make()
    before = take(first, stop)
    second.load_state_dict(first.state_dict())
    assert before + take(second, 40) == take(make(), stop + 40)


def test_a_loader_with_workers_counts_epochs_and_resumes_by_what_was_consumed():
    def loader():
        return torch_data.DataLoader(range(40), 2, sampler=DistributedSampler(range(40), 2, 1), num_workers=1)

    whole, first, second = loader(), loader(), loader()
    expected = [torch.cat(list(whole)) for _ in range(2)]
    assert whole.sampler.epoch == 1 and not torch.equal(*expected)
    seen = list(itertools.islice(first, 3))
    second.sampler.load_state_dict(first.sampler.state_dict(consumed=6))
    assert torch.equal(torch.cat([*seen, *second, *second]), torch.cat(expected))


def test_a_place_in_another_order_is_refused():
    sampler = DistributedSampler(range(9), 2, 0)
    next(iter(sampler))
    with pytest.raises(instep.InstepError, match="num_replicas=2"):
        DistributedSampler(range(9), 3, 0).load_state_dict(sampler.state_dict())

"""The sampler, and `global_mean` in a process that runs alone."""

import itertools
import pickle

import numpy as np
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


@pytest.mark.parametrize("kind", [np.float32, np.float64, np.int64, np.uint8, np.array])
def test_global_mean_takes_numpys_numbers(kind):
    assert instep.global_mean(kind(7), kind(2)) == 3.5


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


def test_a_position_in_another_order_is_refused():
    sampler = DistributedSampler(range(9), 2, 0)
    next(iter(sampler))
    with pytest.raises(instep.InstepError, match="num_replicas=2"):
        DistributedSampler(range(9), 3, 0).load_state_dict(sampler.state_dict())


def loader_of(length, batch_size=4, ranks=2, **options):
    return torch_data.DataLoader(
        range(length), batch_size, sampler=DistributedSampler(range(length), ranks, 0), **options
    )


def samples(batches):
    return [int(sample) for batch in batches for sample in batch]


@pytest.mark.parametrize(("length", "workers"), [(96, 0), (96, 2), (24, 2)])
def test_a_peek_changes_nothing_before_an_epoch_in_its_midst_or_after_a_resume(length, workers):
    plain, peeked_at, resumed = (loader_of(length, num_workers=workers) for _ in range(3))
    expected, seen = [samples(plain) for _ in range(2)], []

    def peek(loader):
        before = loader.sampler.state_dict()
        next(iter(loader))
        assert loader.sampler.state_dict() == before

    peek(peeked_at)
    for index, batch in enumerate(peeked_at):
        seen.append(batch)
        if index == 0:
            peek(peeked_at)
            resumed.sampler.load_state_dict(peeked_at.sampler.state_dict())
    peek(peeked_at)
    assert [samples(seen), samples(peeked_at)] == expected
    peek(resumed)
    assert [samples(resumed), samples(resumed)] == [expected[0][4:], expected[1]]


def test_workers_that_read_ahead_need_consumed_only_with_a_batch_sampler_of_the_users():
    class Pairs(torch_data.BatchSampler):
        pass

    sampler = DistributedSampler(range(40), 2, 0)
    for _ in torch_data.DataLoader(range(40), batch_sampler=Pairs(sampler, 2, False), num_workers=1):
        with pytest.raises(instep.InstepError, match="Pass consumed="):
            sampler.state_dict()
        assert sampler.state_dict(consumed=2)["position"] == 2
        break


@pytest.mark.parametrize("consumed", [-1, 97, 120])
def test_more_than_an_epoch_cannot_have_been_consumed(consumed):
    with pytest.raises(instep.InstepError, match="96 samples on this rank"):
        DistributedSampler(range(96), 1, 0).state_dict(consumed)


@pytest.mark.parametrize("counts_itself", [False, True])
@pytest.mark.parametrize(("length", "drop_last"), [(96, False), (100, False), (100, True)])
def test_a_save_after_the_last_batch_loads_at_any_number_of_ranks(length, drop_last, counts_itself):
    loader = loader_of(length, drop_last=drop_last)
    for step, _ in enumerate(loader, 1):
        state = loader.sampler.state_dict(4 * step if counts_itself else None)
    resumed, fresh = loader_of(length, ranks=3), loader_of(length, ranks=3)
    resumed.sampler.load_state_dict(state)
    fresh.sampler.set_epoch(1)
    assert (samples(resumed) or samples(resumed)) == samples(fresh)


def test_a_state_of_the_first_release_loads():
    sampler, stock = DistributedSampler(range(20), 2, 1), torch_data.DistributedSampler(range(20), 2, 1)
    order = {"num_replicas": 2, "seed": 0, "shuffle": True, "dataset_size": 20}
    sampler.load_state_dict(state := {"epoch": 3, "position": 4, "finished": False, **order})
    stock.set_epoch(3)
    assert sampler.state_dict() == state and list(sampler) == list(stock)[4:]
    assert list(pickle.loads(pickle.dumps(sampler))) == list(sampler)

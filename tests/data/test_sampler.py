"""The ranks' samplers stay in one epoch, whatever one of them peeks at."""

import itertools

import pytest
import torch
from torch.utils.data import DataLoader

import instep
from support.ranks import data, error, net, run

pytestmark = pytest.mark.devices("cpu")


def loader_of(length, batch_size=4, workers=0, **options):
    sampler = instep.DistributedSampler(range(length), **options)
    return DataLoader(range(length), batch_size, sampler=sampler, num_workers=workers)


def train_on(job, model, batches):
    seen = []
    for batch in batches:
        job.train(model, steps=1)
        seen += batch.tolist()
    return seen


def assert_whole_epochs(results, length):
    epochs = [sum(parts, []) for parts in zip(*results, strict=True)]  # noqa: RUF017
    assert all(sorted(epoch) == list(range(length)) for epoch in epochs)
    assert len(set(map(tuple, epochs))) == len(epochs)


@pytest.mark.parametrize("workers", [0, 2])
def test_rank_zero_peeks_at_both_loaders_at_any_time(workers):
    def scenario(job):
        model, loader, held_out = job.replicate(net()), loader_of(24, workers=workers), loader_of(24, seed=9)

        def with_peeks(batches):
            for batch in batches:
                if job.rank == 0:
                    next(iter(loader)), next(iter(held_out))
                yield batch

        epochs = []
        for _ in range(3):
            next(iter(loader)) if job.rank == 0 else None
            epochs += [train_on(job, model, with_peeks(loader)), torch.cat(list(held_out)).tolist()]
        return epochs

    assert_whole_epochs(run(scenario), 24)


@pytest.mark.parametrize("engine", ["instep", "stock"])
@pytest.mark.parametrize("batches", [1, 2])
def test_a_pass_that_is_broken_off_after_training_moves_on(batches, engine):
    def scenario(job):
        model = job.replicate(net()) if engine == "instep" else torch.nn.parallel.DistributedDataParallel(net())
        loader, epochs = loader_of(48), []
        for _ in range(3):
            train_on(job, model, [next(iter(loader))] if batches == 1 else itertools.islice(loader, batches))
            epochs.append(loader.sampler.epoch)
        return epochs

    assert run(scenario) == [[0, 1, 2]] * 2


@pytest.mark.parametrize("cause", ["a whole pass", "a loaded state"])
def test_ranks_in_different_epochs_get_an_error_and_set_epoch_cures_it(cause):
    def scenario(job):
        model, loader = job.replicate(net()), loader_of(24)
        if job.rank == 0 and cause == "a whole pass":
            list(loader)
        elif job.rank == 0:
            loader.sampler.load_state_dict(loader.sampler.state_dict() | {"epoch": 1})
        with pytest.raises(instep.MismatchError, match=r"different epochs(.|\n)*rank 0   epoch 1(.|\n)*set_epoch"):
            train_on(job, model, loader)
        loader.sampler.set_epoch(5)
        return [train_on(job, model, loader)]

    assert_whole_epochs(run(scenario), 24)


def test_shards_of_different_lengths_may_repeat_at_their_own_speeds():
    def scenario(job):
        model, loader = job.replicate(net()), loader_of(5, 1, pad=False)
        for _ in itertools.islice(itertools.chain.from_iterable(itertools.repeat(loader)), 20):
            error(model(data(job.rank, 0))).backward()
        return loader.sampler.epoch

    assert run(scenario) == [6, 9]

"""With `Batches`, a job ends with the same weights on any number of ranks, and across a restart."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import instep
from support.in_parts import fit, fit_loss
from support.job import Augmented, descend, dropping_net, train
from support.ranks import alone, assert_matches_one_process, data, error, like_one_process, net, run, sgd


def numbers(size=23, batch_size=10, **options):
    instep.init(seed=1)
    return instep.Batches(data(0, 0, size, 3), batch_size, **{"parts": 4} | options)


def assert_like_plain_batches(loss_of, step, size, make=net, **options):
    """Compare with a reference that does not use instep, and takes each batch whole."""

    def scenario(job):
        batches = numbers(**options)
        model = job.replicate(make())
        if job.is_reference:
            fit(model, data(0, 0, 23, 3).split(10), lambda x: loss_of(model, x).backward())
        else:
            fit(model, batches, lambda batch: step(model, batch))
        return dict(model.named_parameters())

    assert_matches_one_process(scenario, size)


@pytest.mark.parametrize(("transport", "size"), [("shm", 3), ("group", 4)], indirect=["transport"])
def test_dropout_augmentation_and_a_short_last_batch(transport, size):
    assert_matches_one_process(lambda job: train(), size)


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("persistent", [False, True])
def test_workers_change_nothing(persistent):
    def scenario(job):
        return train(epochs=2, **({} if job.is_reference else {"num_workers": 2, "persistent_workers": persistent}))

    assert_matches_one_process(scenario)


@pytest.mark.parametrize(("first", "second", "stop"), [(2, 4, (1, 0)), (3, 1, (0, 2)), (1, 2, (2, 2))])
def test_a_resume_on_another_number_of_ranks(first, second, stop, tmp_path):
    """Batch 2 is an epoch's last, so the scheduler's step is still to come."""
    run(lambda job: train(tmp_path / "run.pt", after_step=lambda *position: position == stop), first)
    assert_matches_one_process(lambda job: train(None if job.is_reference else tmp_path / "run.pt"), second)


@pytest.mark.parametrize(("size", "parts"), [(1, 4), (2, None), (3, 4), (3, 2), (4, 10)])
def test_the_weights_give_the_mean_over_samples(size, parts):
    def step(model, batch):
        batch.backward(lambda x: error(model(x)))

    assert_like_plain_batches(lambda model, x: error(model(x)), step, size, parts=parts)


def by_a_sum(model, batch):
    tokens = batch.map(lambda x: (x > 0).sum()).sum()
    batch.backward(lambda x: model(x)[x > 0].square().sum() / tokens, reduction="sum")


@pytest.mark.parametrize(("size", "parts"), [(3, 4), (4, 2)])
def test_a_mean_over_tokens(size, parts):
    assert_like_plain_batches(lambda model, x: model(x)[x > 0].square().mean(), by_a_sum, size, parts=parts)


@pytest.mark.parametrize(("size", "parts"), [(2, 4), (3, 4), (4, 2)])
def test_a_contrastive_loss_over_the_whole_batch(size, parts):
    def make():
        return nn.ModuleDict({"encoder": net(), "scale": nn.Linear(1, 1)})

    def contrast(model, features):
        return F.cross_entropy(features @ features.flip(1).T * model["scale"].bias, torch.arange(len(features)))

    def step(model, batch):
        contrast(model, batch.map(model["encoder"])).backward()

    assert_like_plain_batches(lambda model, x: contrast(model, model["encoder"](x)), step, size, make, parts=parts)


@pytest.mark.parametrize("size", [2, 4])
def test_sync_batch_norm_with_a_part_for_each_rank_sees_the_whole_batch(size):
    def step(model, batch):
        batch.backward(lambda x: error(model(x)))

    def make():
        return nn.Sequential(nn.Linear(3, 3, bias=False), instep.SyncBatchNorm(3))

    assert_like_plain_batches(lambda model, x: error(model(x)), step, size, make, parts=None)


@like_one_process
def test_a_gan_runs_a_batch_twice(job):
    batches = numbers(shuffle=True)
    generator, critic = instep.replicate(net()), instep.replicate(dropping_net())
    optimizers = sgd(generator), sgd(critic)
    for batch in batches:
        seen = []
        for optimizer, sign in zip(optimizers, (1, -1), strict=True):
            optimizer.zero_grad()

            def judged(real):
                seen.append((real, noise := torch.randn_like(real)))
                return sign * (error(critic(real)) - error(critic(generator(noise))))

            batch.backward(judged)
            optimizer.step()
        for (real, noise), (again, fresh) in zip(seen[: len(seen) // 2], seen[len(seen) // 2 :], strict=True):
            assert torch.equal(real, again) and not torch.equal(noise, fresh)
    return nn.ModuleList([generator, critic])


@like_one_process
def test_a_buffer_with_a_rule_counts_each_sample_once(job):
    model = net()
    model.register_buffer("seen", torch.tensor(0))
    instep.replicate(model, buffers={"seen": "sum"})

    def counting(x):
        model.seen += len(x)
        return error(model(x))

    fit_loss(model, numbers(size=21), counting)
    assert model.seen == 21
    return model


@like_one_process
def test_batches_that_are_made_anew_for_each_rollout(job):
    instep.init(seed=3)
    model, orders = instep.replicate(dropping_net()), []
    optimizer = sgd(model)
    for _ in range(2):
        rollout = TensorDataset(torch.randn(12, 3), torch.arange(12) % 3)
        for batch in instep.Batches(rollout, 12, parts=3, shuffle=True):
            descend(model, optimizer, batch)
            orders.append(batch.map(lambda _, y: y).tolist())
    assert orders[0] != orders[1]
    return model


@like_one_process
def test_two_datasets_side_by_side(job):
    instep.init(seed=0)
    first, second = (instep.Batches(Augmented(size), 8, parts=4, shuffle=True, seed=size) for size in (17, 25))
    model = instep.replicate(dropping_net())
    optimizer, device = sgd(model), torch.get_default_device()
    for one, other in zip(first, second, strict=False):
        optimizer.zero_grad()
        for batch in (one, other):
            batch.backward(lambda x, _: error(model(x.to(device))))
        optimizer.step()
    assert (first.epoch, second.epoch) == (1, 0)
    return model


@like_one_process
def test_the_parts_of_two_batches_zipped(job):
    first, second = numbers(shuffle=True, seed=1), numbers(shuffle=True, seed=2)
    model = instep.replicate(dropping_net())
    optimizer = sgd(model)
    for one, other in zip(first, second, strict=False):
        optimizer.zero_grad()
        one.zip(other).backward(lambda x, y: error(model(x) - model(y)))
        optimizer.step()
    assert (first.epoch, second.epoch) == (1, 1)
    return [*model.parameters(), torch.rand(1)]


@like_one_process
def test_parts_that_are_skipped(job):
    batches, model = numbers(size=21), instep.replicate(net())
    optimizer = sgd(model)
    for batch in batches:
        optimizer.zero_grad()
        batch.backward(lambda x: error(model(x)) if x[0, 0] > 0 else instep.skip())
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
    return model


@like_one_process(tolerance=1e-8)
def test_the_parts_inside_a_closure(job):
    batches, model = numbers(size=21), instep.replicate(net())
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")
    for batch in batches:

        def closure():
            optimizer.zero_grad()
            return batch.backward(lambda x: error(model(x)))

        optimizer.step(closure)
    return model


@like_one_process
def test_the_drop_in(job):
    instep.init(seed=0)
    model = dropping_net()
    wrapped, optimizer = model if job.is_reference else instep.DistributedDataParallel(model), sgd(model)
    for batch in instep.Batches(Augmented(41), 20, parts=8):
        descend(wrapped, optimizer, batch)
    return model


@like_one_process
def test_an_evaluation_and_a_peek_on_one_rank_change_nothing(job):
    def disturb(epoch, index):
        if not job.is_reference:
            for batch in instep.Batches(Augmented(7), 3, parts=2):
                batch.map(lambda *_: torch.rand(5))
        if job.rank == 0:
            next(iter(instep.Batches(Augmented(), 6)))

    return train(epochs=1, after_step=disturb)


@pytest.mark.parametrize("seed", [*range(3), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 40))])
def test_random_sizes_with_a_restart(seed, tmp_path):
    draw = random.Random(seed)
    batch_size = draw.randint(5, 43)
    options = {"batch_size": batch_size, "parts": draw.randint(1, min(9, batch_size)), "epochs": 2}
    options |= {"shuffle": draw.random() < 0.7, "drop_last": draw.random() < 0.3}
    stop, path = (draw.randrange(2), draw.randrange(43 // batch_size)), tmp_path / "run.pt"
    run(lambda job: train(path, after_step=lambda *position: position == stop, **options), draw.randint(1, 3))
    assert_matches_one_process(lambda job: train(None if job.is_reference else path, **options), draw.randint(2, 4))


@pytest.mark.devices("cpu")
def test_another_seed_gives_another_run():
    first, second = (alone(lambda job: train(epochs=1, seed=seed)) for seed in (1, 2))
    assert not torch.allclose(first["0.weight"], second["0.weight"])

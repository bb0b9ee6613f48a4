"""Each `Batches` has a seed of its own, and the ranks draw alike outside the parts or get an error."""

import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import instep
from support.ranks import assert_raised, assert_same_bits, error, launch, net, run, sgd

DRAWS = {"torch": lambda: float(torch.rand(())), "numpy": np.random.rand, "python": random.random}


def new_batches(**options):
    return instep.Batches(torch.arange(24.0).view(8, 3), 4, parts=2, **options)


def seed_of(batches):
    return batches.state_dict()["seed"]


def take_a_step(model, optimizer, batch):
    optimizer.zero_grad()
    batch.backward(lambda x: error(model(x / 24)))
    optimizer.step()


def test_each_batches_has_its_own_order_and_noise_on_any_number_of_ranks():
    def scenario(_):
        instep.init(seed=5)
        sources = [instep.Batches(torch.arange(40), 40, parts=2, shuffle=True) for _ in range(3)]
        assert seed_of(sources[0]) == 5 and seed_of(new_batches(seed=5)) == 5
        return [next(iter(each)).map(lambda x: (x, torch.rand(2))) for each in sources]

    *results, alone = run(scenario, 3, reference=True)
    assert_same_bits(results, [alone] * 3)
    for column in zip(*alone, strict=True):
        assert len({tuple(each.tolist()) for each in column}) == 3


@pytest.mark.devices("cpu")
def test_a_resume_goes_on_with_the_same_seeds(tmp_path):
    def script(job, path, last_step):
        instep.init(seed=0)
        optimizer = sgd(model := job.replicate(net()))
        state, validation = {"model": model, "optimizer": optimizer, "batches": new_batches()}, new_batches()
        instep.load(path, missing_ok=True, **state)
        seeds = [seed_of(validation)]
        while state["batches"].step < last_step:
            for batch in state["batches"]:
                seeds.append(seed_of(new_batches()))
                take_a_step(model, optimizer, batch)
            seeds.append(seed_of(new_batches()))
            instep.save(path, **state)
        return seeds

    whole = run(lambda job: script(job, tmp_path / "whole.pt", 4))[0]
    first = run(lambda job: script(job, tmp_path / "cut.pt", 2))[0]
    second = run(lambda job: script(job, tmp_path / "cut.pt", 4), 3)[2]
    assert first + second[1:] == whole and second[0] == whole[0] and len(set(whole)) == 7


@pytest.mark.devices("cpu")
def test_a_batches_that_one_rank_alone_made_is_named():
    def scenario(job):
        job.rank == 0 and new_batches()
        next(iter(new_batches())).map(len)

    assert_raised(launch(scenario), instep.MismatchError, "pass seed=")


def train(job, before_pass, after_pass, set_up=lambda: None):
    instep.init(seed=0)
    optimizer = sgd(model := job.replicate(net()))
    set_up()
    batches, drawn = new_batches(), []
    for _ in range(3):
        for batch in batches:
            drawn.append(before_pass(batch.step))
            take_a_step(model, optimizer, batch)
            after_pass(batch.step)
    return drawn


@pytest.mark.parametrize("name", DRAWS)
def test_all_ranks_draw_after_one_has_drawn_alone(name):
    def scenario(job):
        train(job, lambda _: DRAWS[name](), lambda step: step == 2 and job.rank == 0 and DRAWS[name]())

    assert_raised(launch(scenario, 3), instep.MismatchError, "different random numbers", name, "fork_rng")


@pytest.mark.devices("cpu")
def test_a_plain_loader_on_one_rank_before_training_is_such_a_draw():
    def scenario(job):
        train(job, lambda _: DRAWS["torch"](), lambda _: None, lambda: job.rank or list(DataLoader(range(3))))

    assert_raised(launch(scenario), instep.MismatchError, "different random numbers")


@pytest.mark.parametrize("name", DRAWS)
def test_ranks_that_drew_nothing_catch_up_at_the_next_pass(name, transport):
    def scenario(job):
        draw, is_first = DRAWS[name], 0 in job.ranks
        return train(job, lambda step: step % 2 == 0 and draw(), lambda step: step % 2 == 0 and is_first and draw())

    *results, alone = run(scenario, 3, reference=True)
    assert results == [results[0]] * 3 and results[0] == pytest.approx(alone)


@pytest.mark.devices("cpu")
def test_one_rank_may_draw_from_a_generator_that_the_others_leave_alone():
    def scenario(job):
        def log(step):
            if 0 in job.ranks:
                torch.manual_seed(42) if step == 3 else torch.rand(3)

        return train(job, lambda _: random.random(), log)

    *results, alone = run(scenario, reference=True)
    assert results == [alone] * 2


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("seed", [lambda _: instep.init().seed_each_rank(), lambda job: torch.manual_seed(job.rank)])
def test_ranks_that_were_seeded_apart_keep_their_own_numbers(seed):
    first, second = run(lambda job: train(job, lambda _: DRAWS["torch"](), lambda _: None, lambda: seed(job)))
    assert len({*first, *second}) == 12

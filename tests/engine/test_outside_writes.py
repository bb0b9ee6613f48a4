"""Weights that something but a step has written are found at once, the cause is named, and the advice cures it."""

import copy

import pytest
import torch
from torch import nn

import instep
from support.ranks import (
    assert_matches_one_process,
    assert_raised,
    data,
    error,
    launch,
    like_one_process,
    net,
    run,
    sgd,
)


def from_the_first_batch(job, model):
    with torch.no_grad():
        model[0].bias.copy_(data(job.rank, 0).mean(0))


def in_a_hook(job, model):
    def update(parameter):
        with torch.no_grad():
            parameter -= parameter.grad / 10

    model[0].bias.register_post_accumulate_grad_hook(update)


def on_one_rank(job, model):
    model[0].load_state_dict(nn.Linear(3, 3).state_dict()) if job.rank else None


@pytest.mark.parametrize("steps_before", [0, 1, 6, 7])
@pytest.mark.parametrize(
    ("write", "phrase"),
    [(from_the_first_batch, "first batch"), (in_a_hook, "during backward"), (on_one_rank, "loaded")],
)
def test_a_difference_is_found_within_five_steps(write, phrase, steps_before):
    def scenario(job):
        model = job.replicate(net())
        optimizer = sgd(model)
        job.train(model, steps=steps_before, optimizer=optimizer)
        write(job, model)
        for step in range(5):
            job.train(model, steps=1, optimizer=optimizer, first=step)
            model[0].bias.sum().item()  # so that the host is not ahead of its device

    assert_raised(launch(scenario), instep.DriftError, "outside optimizer.step wrote 0.bias", phrase)


def test_a_hook_that_updates_with_no_optimizer_at_all():
    def scenario(job):
        in_a_hook(job, model := job.replicate(net()))
        for step in range(5):
            model.zero_grad()
            error(model(data(job.rank, step))).backward()
            model[0].bias.sum().item()

    assert_raised(launch(scenario), instep.DriftError, "during backward", "hook")


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("follows_advice", [False, True])
def test_an_embedding_with_a_max_norm(follows_advice):
    def scenario(job):
        table = job.replicate(nn.Embedding(50, 4, max_norm=None if follows_advice else 0.5))
        for step in range(6):
            job.train(table, lambda r, i: error(table(torch.tensor([i + 20 * r]))), 1, first=step)
            if follows_advice:
                with torch.no_grad():
                    table.weight.renorm_(2, 0, 0.5)
        return table

    if follows_advice:
        assert_matches_one_process(scenario)
    else:
        assert_raised(launch(scenario), instep.DriftError, "wrote weight", "max_norm")


@like_one_process
def test_equal_writes_stay_silent_and_the_advice_for_hooks_works(job):
    model = job.replicate(net())
    for step in range(20):
        model.zero_grad()
        job.mean(lambda r: error(model(data(r, step)))).backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.sub_(parameter.grad / 10).clamp_(-0.3, 0.3)
    return model


def test_an_old_equal_write_is_not_blamed():
    def scenario(job):
        model = job.replicate(net())
        model.load_state_dict(net().state_dict())
        job.train(model, steps=12)[0].bias.data += job.rank
        job.train(model, steps=100)

    assert_raised(launch(scenario), instep.DriftError, "a weight's or a gradient's .data")


@pytest.mark.parametrize(("differs", "phrase"), [("parameters", "only some of them stepped 0.bias"), ("class", "Adam")])
def test_ranks_that_step_different_optimizers(differs, phrase):
    def scenario(job):
        model = job.replicate(net())
        optimizers = (
            [sgd(model[0]), sgd(model[2])]
            if differs == "parameters"
            else [sgd(model), torch.optim.Adam(model.parameters())]
        )
        job.train(model, steps=1, optimizer=optimizers[job.rank])
        job.train(model, steps=100, optimizer=sgd(model))

    assert_raised(launch(scenario), instep.DriftError, "stepped different optimizers", phrase)


def test_syncing_one_model_hides_no_drift_of_another():
    def scenario(job):
        model, target = job.replicate(net()), job.replicate(net())
        model[0].weight.data += job.rank
        for _ in range(100):
            job.train(model, steps=1)
            instep.sync(target)

    assert_raised(launch(scenario), instep.DriftError, "0.weight")


def training_state(model):
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    schedulers = [
        torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 6]),
        torch.optim.lr_scheduler.LambdaLR(optimizer, lambda i: 0.9**i),
    ]
    return [model, optimizer, torch.optim.lr_scheduler.ChainedScheduler(schedulers[::-1]), torch.amp.GradScaler("cpu")]


@pytest.mark.parametrize("after_the_error", [False, True])
def test_rank_zero_resumes_alone_and_all_sync(transport, after_the_error):
    def scenario(job):
        saved = old, for_old, schedule, _ = training_state(net())
        for step in range(3):
            for_old.zero_grad()
            error(old(data(0, step))).backward()
            for_old.step(), schedule.step()
        saved[-1] = torch.amp.GradScaler("cpu", init_scale=8.0)
        things = model, optimizer, scheduler, scaler = training_state(job.replicate(net()))
        for thing, source in zip(things, saved, strict=True) if 0 in job.ranks else ():
            thing.load_state_dict(copy.deepcopy(source.state_dict()))
        if not job.is_reference:
            if after_the_error:
                with pytest.raises(instep.DriftError, match=r"instep\.sync\(model, optimizer"):
                    instep.verify(model)
            instep.sync(*things)
        for step in range(5):
            job.train(model, steps=1, optimizer=optimizer, first=step)
            scheduler.step()
        return [dict(model.named_parameters()), scaler.get_scale(), scheduler.get_last_lr()]

    assert_matches_one_process(scenario)


def test_the_advice_after_drift_in_training_cures_it():
    def scenario(job):
        model = job.replicate(net())
        optimizer = torch.optim.Adam(model.parameters(), 0.01 * (1 + job.rank))
        with pytest.raises(instep.DriftError, match="settings differ"):
            job.train(model, steps=100, optimizer=optimizer)
        instep.sync(model, optimizer)
        instep.verify(job.train(model, steps=100, optimizer=optimizer))

    run(scenario)


def test_ranks_that_sync_different_things():
    def scenario(job):
        instep.sync(*training_state(job.replicate(net()))[: 2 + job.rank])

    assert_raised(launch(scenario), instep.MismatchError, "Adam, ChainedScheduler")

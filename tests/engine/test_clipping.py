"""Clipping and norms see the mean, and one rank alone may still call them for a log."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grads_with_norm_, get_total_norm

import instep
from support.ranks import assert_matches_one_process, assert_raised, assert_same_bits, data, error, launch, net, sgd


def gradients(model):
    return [parameter.grad for parameter in model.parameters() if parameter.grad is not None]


def synced(job, model, loss_of):
    job.mean(loss_of).backward()


def under_no_sync(job, model, loss_of):
    with job.no_sync():
        job.mean(loss_of).backward()


def by_hand(job, model, loss_of):
    parameters = list(model.parameters())
    found = torch.autograd.grad(job.mean(loss_of), parameters, allow_unused=True)
    for parameter, gradient in zip(parameters, found, strict=True):
        parameter.grad = gradient


def edited(job, model, loss_of):
    synced(job, model, loss_of)
    for gradient in gradients(model):
        gradient += job.mean(lambda r: data(r, 0, *gradient.shape))


def scaled_alike(job, model, loss_of):
    synced(job, model, loss_of)
    for gradient in gradients(model):
        gradient /= 3


def in_one_call(model):
    return clip_grad_norm_(model.parameters(), 0.1)


def in_two_calls(model):
    norm = get_total_norm(gradients(model))
    clip_grads_with_norm_(model.parameters(), 0.1, norm)
    return norm


@pytest.mark.parametrize("clip", [in_one_call, in_two_calls])
@pytest.mark.parametrize("bring", [synced, under_no_sync, by_hand, edited])
def test_each_rank_reaches_its_own_head(transport, bring, clip):
    def scenario(job):
        norms = []
        for one_model in (True, False):
            heads = nn.ModuleList(net() for _ in range(job.size))
            for model in [heads] if one_model else heads:
                job.replicate(model)
            optimizer = sgd(heads)
            for step in range(4):
                optimizer.zero_grad(set_to_none=step < 3)
                bring(job, heads, lambda r: error(heads[r](data(r, step))))
                norms += [clip(part) for part in (heads if step % 2 else [heads])]
                optimizer.step()
            norms += [parameter.detach() for parameter in heads.parameters()]
        return norms

    assert_matches_one_process(scenario, 3)


@pytest.mark.parametrize("bring", [under_no_sync, by_hand])
def test_a_norm_for_the_users_own_clipping_is_that_of_the_mean(bring):
    def scenario(job):
        model = job.replicate(net())
        bring(job, model, lambda r: error(model(data(r, 0))))
        return {"norm": get_total_norm(gradients(model), 1)}

    assert_matches_one_process(scenario)


def test_a_rank_with_no_batch_clips_with_the_others(transport):
    def scenario(job):
        model = job.replicate(net())
        with job.no_sync():
            for rank in set(job.ranks) - {1}:
                (error(model(data(rank, 0))) / len(job.ranks)).backward()
        in_one_call(model)
        sgd(model).step()
        return model

    assert_matches_one_process(scenario)


LOGS = {
    "norm": lambda model: get_total_norm(gradients(model)),
    "infinite": lambda model: clip_grad_norm_(model.parameters(), torch.inf),
    "huge": lambda model: clip_grad_norm_(model.parameters(), 1e9),
}


@pytest.mark.parametrize("log", LOGS)
@pytest.mark.parametrize("bring", [synced, under_no_sync, by_hand, scaled_alike])
def test_one_rank_alone_logs_the_norm(bring, log):
    def scenario(job):
        model = job.replicate(net(), bucket_cap_mb=1e-5)
        optimizer = sgd(model)
        for step in range(8):
            optimizer.zero_grad()
            if step > 5:  # in the midst of accumulation, while the others go on to a backward pass
                bring(job, model, lambda r: error(model(data(r, 20 + step))))
                LOGS[log](model) if job.rank == 0 else None
            (bring if step < 6 else synced)(job, model, lambda r: error(model(data(r, step))))
            LOGS[log](model) if job.rank == 0 else None
            if step % 3 == 1:
                in_one_call(model)
            elif step % 3 == 2:
                for gradient in gradients(model):
                    gradient /= 2
            optimizer.step()
            LOGS[log](model) if job.rank == 0 else None
            dist.barrier() if not job.is_reference else None
        return model

    assert_matches_one_process(scenario, 3)


def test_one_rank_logs_the_norm_while_the_others_take_it_to_clip():
    def scenario(job):
        heads = job.replicate(nn.ModuleList(net() for _ in range(job.size)))
        under_no_sync(job, heads, lambda r: error(heads[r](data(r, 0))))
        get_total_norm(gradients(heads)) if job.rank == 0 else None
        norm = in_two_calls(heads)
        sgd(heads).step()
        return [norm, *(parameter.detach() for parameter in heads.parameters())]

    assert_matches_one_process(scenario, 3)


def test_reading_the_norm_after_edits_waits_for_nobody():
    def scenario(job):
        model = job.replicate(net())
        scaled_alike(job, model, lambda r: error(model(data(r, 0))))
        get_total_norm(gradients(model)) if job.rank == 0 else None
        dist.barrier() if not job.is_reference else None
        sgd(model).step()
        return model

    assert_matches_one_process(scenario)


@pytest.mark.parametrize("everywhere", [False, True])
def test_clipping_that_differs_between_ranks_is_averaged_as_any_edit_is(transport, everywhere):
    def scenario(job):
        model = job.replicate(net())
        synced(job, model, lambda r: error(model(data(r, 0))))
        mean, clipped = [gradient.clone() for gradient in gradients(model)], []
        for rank in job.ranks:
            if job.is_reference:
                torch._foreach_copy_(gradients(model), mean)
            if everywhere or rank == 0:
                clip_grad_norm_(model.parameters(), 0.01 * (1 + rank))
            clipped.append([gradient.clone() for gradient in gradients(model)])
        if job.is_reference:
            torch._foreach_copy_(gradients(model), [sum(own) / job.size for own in zip(*clipped, strict=True)])
        sgd(model).step()
        return model

    assert_matches_one_process(scenario)


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("log", LOGS)
def test_one_rank_alone_unscales_for_a_log(fused, log):
    def scenario(job):
        torch.set_default_dtype(torch.float32)
        model = job.replicate(net())
        optimizer = torch.optim.SGD(model.parameters(), 0.1, fused=fused)
        scaler = torch.amp.GradScaler("cpu", init_scale=16.0)
        for step in range(3):
            optimizer.zero_grad()
            scaler.scale(job.mean(lambda r: error(model(data(r, step))))).backward()
            if job.rank == 0:
                scaler.unscale_(optimizer)
                LOGS[log](model)
            scaler.step(optimizer)
            scaler.update()
        return model

    assert_matches_one_process(scenario, tolerance=1e-5)


def clips_before_a_peers_edit_is_known(job, model):
    synced(job, model, lambda r: error(model(data(r, 0))))
    if job.rank == 0:
        model[0].bias.grad += 1
    in_one_call(model)
    sgd(model).step()


def clips_by_a_norm_of_its_own(job, model):
    under_no_sync(job, model, lambda r: error(model(data(r, 0))))
    clip_grads_with_norm_(model.parameters(), 0.1, torch.cat([g.flatten() for g in gradients(model)]).norm())
    sgd(model).step()


def averages_scaled_with_unscaled(job, model):
    optimizer, scaler = torch.optim.SGD(model.float().parameters(), fused=True), torch.amp.GradScaler("cpu")
    scaler.scale(error(model(data(job.rank, 0).float()))).backward()
    scaler.unscale_(optimizer) if job.rank == 0 else scaler._check_inf_per_device(optimizer)
    model[0].bias.grad /= 2
    optimizer.grad_scale = None if job.rank == 0 else scaler._scale  # as `scaler.step` tells a fused optimizer
    optimizer.step()


@pytest.mark.parametrize(
    ("mistake", "phrase"),
    [
        (clips_before_a_peers_edit_is_known, "Edit gradients on every rank"),
        (clips_by_a_norm_of_its_own, "get_total_norm"),
        pytest.param(averages_scaled_with_unscaled, "unscale_", marks=pytest.mark.devices("cpu")),
    ],
)
def test_clipping_that_cannot_be_made_right_is_refused_before_the_step(mistake, phrase):
    def scenario(job):
        model = job.replicate(net().float().double())
        before = [parameter.detach().clone() for parameter in model.parameters()]
        try:
            mistake(job, model)
        finally:
            assert_same_bits([parameter.detach().double() for parameter in model.parameters()], before)

    assert_raised(launch(scenario, 3), instep.MismatchError, phrase, "test_clipping.py:")

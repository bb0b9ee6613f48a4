"""`gather`, `global_sum` and `average_metrics`."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import instep
from support.ranks import alone, assert_raised, data, error, launch, like_one_process, net, run, sgd


def train(job, loss_of, width=3):
    """Rank 1 has no rows at every second step."""
    model = job.replicate(nn.Sequential(nn.Linear(3, width), nn.PReLU()))
    optimizer = sgd(model)
    for step in range(4):
        x = torch.cat([data(rank, step, (rank + 2) * (rank != 1 or step % 2), 3) for rank in job.ranks])
        optimizer.zero_grad()
        loss_of(model[0], model[1].weight, x).backward()
        optimizer.step()
    return model


def contrast(features, temperature):
    features = F.normalize(features)
    return F.cross_entropy(features @ features.flip(1).T / temperature, torch.arange(len(features)))


@like_one_process
def test_a_contrastive_loss_trains_encoder_and_temperature(job):
    return train(job, lambda encoder, temperature, x: contrast(instep.gather(encoder(x)), temperature))


@like_one_process
def test_rows_too_large_for_the_header(job):
    return train(job, lambda encoder, temperature, x: contrast(instep.gather(encoder(x)), temperature), width=9000)


@like_one_process
def test_a_rank_that_has_no_rows_needs_no_graph_and_no_shape(job):
    def loss_of(encoder, temperature, x):
        return contrast(instep.gather([encoder(x)] if len(x) else []), temperature)

    return train(job, loss_of)


@like_one_process
def test_each_rank_may_take_the_loss_of_its_own_rows(job):
    def loss_of(encoder, temperature, x):
        own = encoder(x)
        everyones = instep.gather(own)
        return instep.global_mean((own @ everyones.T / temperature).logsumexp(1).sum(), len(own))

    return train(job, loss_of)


@like_one_process
def test_a_penalty_on_a_gradient_through_gather(job):
    def loss_of(encoder, temperature, x):
        loss = contrast(instep.gather(encoder(x)), temperature)
        (gradient,) = torch.autograd.grad(loss, encoder.bias, create_graph=True)
        return loss + instep.global_mean(gradient, 1).square().sum() / 100

    return train(job, loss_of)


@like_one_process
def test_a_dice_loss_of_global_sums(job):
    def loss_of(encoder, smoothing, x):
        guess = encoder(x).sigmoid()
        return -instep.global_sum((guess * (x > 0)).sum()) / (instep.global_sum(guess.sum(0)).sum() + smoothing.sum())

    return train(job, loss_of)


def test_order_and_dtypes(transport):
    def scenario(job):
        for dtype in (torch.int64, torch.bool, torch.bfloat16, torch.complex64):
            expected = torch.tensor([0, 1, 1, 2, 2, 2]).to(dtype)
            own = expected.split([1, 2, 3])[job.rank]
            torch.testing.assert_close(instep.gather(own).cpu(), expected.cpu(), rtol=0, atol=0)
        assert instep.gather(torch.zeros(0, 4)).shape == (0, 4)
        large = instep.global_sum(2**60 + job.rank)
        mixed = instep.global_sum(torch.ones(2) if job.rank else 0)
        return large.item(), mixed.tolist(), instep.global_sum(np.float32(0.5)).item()

    assert run(scenario, 3) == [(3 * 2**60 + 3, [2, 2], 1.5)] * 3


def test_alone_they_change_nothing():
    def scenario(job):
        x = torch.ones(2, requires_grad=True)
        assert instep.gather(x) is x
        instep.global_sum(x).sum().backward()
        return x.grad.tolist(), instep.average_metrics({"loss": x[0]})

    assert alone(scenario) == ([1, 1], {"loss": 1.0})


def test_metrics_are_weighed_by_their_counts():
    def scenario(job):
        metrics = {"loss": torch.tensor(job.rank, dtype=torch.float32, requires_grad=True), "hits": np.int64(3)}
        weighed = instep.average_metrics(metrics if job.rank else {}, count=job.rank * 2 - (job.rank == 1))
        return instep.average_metrics(metrics), weighed

    assert run(scenario, 3) == [({"loss": 1, "hits": 3}, {"loss": 9 / 5, "hits": 3})] * 3


@pytest.mark.parametrize(
    ("call", "phrases"),
    [
        (lambda rank: instep.gather(torch.ones(2, 3 + rank)), ["cannot be concatenated", "[2, 3]", "[2, 4]"]),
        (lambda rank: instep.gather(torch.ones(2).to([torch.int8, torch.uint8][rank])), ["uint8", "one dtype"]),
        (lambda rank: instep.global_sum(torch.ones(1 + rank)), ["global_sum"]),
        (lambda rank: instep.average_metrics({"ab"[rank]: 1}), ["different metrics", "count=0"]),
        (lambda rank: instep.gather(torch.ones(1)) if rank else instep.global_sum(1), ["need every rank"]),
    ],
)
def test_ranks_that_disagree(call, phrases):
    assert_raised(launch(lambda job: call(job.rank)), instep.MismatchError, *phrases)


def test_a_rank_that_leaves_the_gathered_rows_out_of_its_loss_is_told():
    def scenario(job):
        own = instep.replicate(net())(data(job.rank, 0))
        everyones = instep.gather(own)
        error(everyones if job.rank else own).backward()

    assert_raised(launch(scenario), instep.MismatchError, "the backward pass of instep.gather")


@pytest.mark.devices("cpu")
@pytest.mark.parametrize(
    ("call", "kind", "phrase"),
    [
        (lambda: instep.gather(3), TypeError, "got a int"),
        (lambda: instep.gather(torch.tensor(3)), ValueError, "for a scalar"),
        (lambda: instep.global_sum("3"), TypeError, "value is a str"),
        (lambda: instep.average_metrics([1]), TypeError, "no dict"),
        (lambda: instep.average_metrics({"loss": torch.ones(2)}), ValueError, "such as its mean"),
        (lambda: instep.average_metrics({"loss": 1}, -1), ValueError, "count is -1"),
    ],
)
def test_bad_arguments(call, kind, phrase):
    with pytest.raises(kind, match=phrase):
        call()

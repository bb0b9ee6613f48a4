"""`batch.map(recompute=True)` gives the results of `map` without it, in the memory of one part."""

import copy
import random
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import instep
from support import platforms
from support.failures import refusal
from support.in_parts import batches_of, first_batch_of, fit, like_plain_pytorch, on_both_transports, trained
from support.ranks import alone, assert_same_bits, data, error, grads, net, run


def contrast(features):
    return F.cross_entropy(features @ features.T, torch.arange(len(features)))


def descend(loss):
    loss.backward()
    return loss.detach()


def recomputing(job):
    return {} if job.is_reference else {"recompute": True}


@like_plain_pytorch
def test_a_loss_over_the_whole_batch(job):
    return trained(job, lambda model, batch: descend(contrast(batch.map(model, **recomputing(job)))), parts=5)


@like_plain_pytorch
def test_two_towers_a_temperature_and_a_map_of_a_result(job):
    def step(model, batch):
        left, right = (batch.map(tower, **recomputing(job)) for tower in (model[0], model))
        centre = left.mean(0)
        again = batch.map(lambda x: model(x - centre), **recomputing(job))
        return descend(contrast((left + again) * right * model[2].bias[0]))

    return trained(job, step)


def noisy(model, batch):
    return lambda x: model(x.mul_(2) + random.random() + torch.randn(3)) * (1 + batch.rows.start + batch.part)


def checkpointed(model, batch):
    return lambda x: model[1:](checkpoint(model[0], x, use_reentrant=False))


def with_a_gradient_inside(model, batch):
    def function(x):
        output = model(x.requires_grad_())
        return output + torch.autograd.grad(output.square().sum(), x, create_graph=True)[0]

    return function


@on_both_transports
@pytest.mark.parametrize("make", [noisy, checkpointed, with_a_gradient_inside])
def test_results_gradients_buffers_and_random_numbers_do_not_change(transport, size, make):
    def fitted(job, recompute):
        torch.manual_seed(0)
        layers = nn.utils.parametrizations.spectral_norm(nn.Linear(3, 4)), nn.BatchNorm1d(4), nn.Dropout(0.3)
        model = job.replicate(nn.Sequential(*layers, nn.Linear(4, 3)))

        def step(batch):
            features = batch.map(make(model.train(), batch), recompute=recompute)
            model.eval()  # as for a teacher's pass in between
            return descend(contrast(features))

        losses = fit(model, batches_of(job, rows=24, seed=0), step)
        return model.state_dict(), losses, torch.rand(1)

    def scenario(job):
        return fitted(job, recompute=False), fitted(job, recompute=True)

    for expected, actual in run(scenario, size):
        torch.testing.assert_close(actual, expected, rtol=1e-12, atol=1e-12)


@pytest.mark.devices("cpu", "cuda")
def test_the_second_run_has_the_autocast_of_the_first():
    def scenario(job):
        model, results = job.replicate(net().float()), []
        for recompute in False, True:
            model.zero_grad()
            with torch.autocast(data(0, 0).device.type, torch.bfloat16):
                features = first_batch_of(job).map(lambda x: model(x.float()), recompute=recompute)
            contrast(features.float()).backward()
            results.append(copy.deepcopy([features.detach(), grads(model)]))
        return results

    for expected, actual in run(scenario):
        assert actual[0].dtype == torch.bfloat16
        assert_same_bits(actual[0], expected[0])
        torch.testing.assert_close(actual[1], expected[1])


@pytest.mark.devices("cpu", "cuda")
@pytest.mark.parametrize(("size", "recompute"), [(1, False), (2, True)])
def test_under_autocast_the_parts_gradients_are_added_in_full_precision(size, recompute):
    def scenario(job):
        model, batch = job.replicate(nn.Linear(3, 1).float()), first_batch_of(job, rows=600, size=600, parts=600)
        with torch.autocast(data(0, 0).device.type, torch.bfloat16):
            outputs = batch.map(lambda x: model(x.float()), recompute=recompute)
        outputs.sum().backward()
        return model.bias.grad.item()

    assert run(scenario, size) == [600] * size  # in bfloat16, 256 + 1 is 256


@like_plain_pytorch
def test_a_layer_that_is_frozen_for_the_forward_pass_alone(job):
    def step(model, batch):
        model[2].requires_grad_(False)
        features = batch.map(model, **recomputing(job))
        model[2].requires_grad_(True)
        return descend(contrast(features)), model[2].weight.requires_grad

    return trained(job, step)


def test_a_rank_holds_the_activations_of_one_part():
    def scenario(job):
        model, made, alive = job.replicate(net()), [], []

        def count_alive(_, __, output):
            platforms.synchronise()
            made.append(weakref.ref(output.untyped_storage()))
            alive.append(sum(each() is not None for each in made))

        model[1].register_forward_hook(count_alive)
        contrast(first_batch_of(job, parts=8).map(model, recompute=True)).backward()
        return alive

    assert run(scenario) == [[1] * 8] * 2


def test_the_last_backward_pass_overlaps_with_the_sync(group_transport):
    def scenario(job):
        model = job.replicate(nn.Sequential(net(64), net(64), net(64)), bucket_cap_mb=0.002)
        fit(model, batches_of(job, rows=120), lambda batch: descend(contrast(batch.map(model, recompute=True))))
        return instep.stats().ranks[job.rank].overlapped

    assert all(run(scenario))


def test_a_function_that_has_changed_before_the_backward_pass_is_refused():
    def scenario(job):
        model, batch, results = job.replicate(net()), first_batch_of(job), []
        for scale in 1, 2:
            results.append(batch.map(lambda x: model(scale * x), recompute=True))
        return refusal(error(sum(results)).backward)

    assert all("gave another result when it was run again" in text for text in run(scenario))


def test_norm_layers_of_no_replicated_model_are_refused_since_they_would_be_updated_twice():
    def scenario(job):
        batch = next(iter(instep.Batches(data(0, 0).cpu(), 4, device=data(0, 0).device)))
        return refusal(batch.map, nn.BatchNorm1d(3), recompute=True), refusal(batch.map, torch.clone, recompute=1)

    statistics, flag = alone(scenario)
    assert "in no replicated model" in statistics
    assert "recompute is a int" in flag


@pytest.mark.devices("cpu", "cuda")
def test_a_step_before_the_backward_pass_does_not_pass_for_rounding():
    def scenario(job):
        model, batch = job.replicate(net().float()), first_batch_of(job)
        with torch.autocast(data(0, 0).device.type, torch.bfloat16):
            features = batch.map(lambda x: model(x.float()), recompute=True)
        batch.backward(lambda x: error(model(x.float())))
        torch.optim.Adam(model.parameters(), 3e-3).step()
        return refusal(error(features).backward)

    assert all("gave another result" in text for text in run(scenario))

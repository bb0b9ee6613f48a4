"""Code that uses a gradient after its bucket was launched is still right."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from support import platforms
from support.models import linear_layers
from support.ranks import assert_matches_one_process, data, error, run, sgd

STEADY = 4  # the step from which the plan stands


def layers(job, **options):
    return job.replicate(linear_layers(3), **{"bucket_cap_mb": 1e-4} | options)


def train_with_a_late_hook(job, model, hook, steps=STEADY + 3):
    """`hook(rank)` runs when the last layer's gradients are in flight, and their sum is slow to come."""
    optimizer = sgd(model)
    for step in range(steps):
        optimizer.zero_grad()
        for rank in job.ranks:
            hidden = model[0](data(rank, step))
            if step >= STEADY:
                hidden.register_hook(lambda _: (hook(rank), None)[1])
            platforms.dawdle(20 * rank)
            (error(model[1:](hidden)) / len(job.ranks)).backward()
        optimizer.step()
    return model


def saved_and_loaded(gradient):
    file = io.BytesIO()
    torch.save(gradient, file)
    return torch.load(io.BytesIO(file.getvalue()), map_location="cpu")


@pytest.mark.parametrize("read", [torch.clone, copy.deepcopy, saved_and_loaded])
def test_a_hook_reads_this_ranks_own_gradient_as_a_plain_tensor(read):
    def scenario(job):
        model, own, seen = layers(job), [], []
        weight = model[2].weight
        weight.register_post_accumulate_grad_hook(lambda weight: own.append(weight.grad.clone()))
        train_with_a_late_hook(job, model, lambda _: seen.append(read(weight.grad)), steps=STEADY + 1)
        assert type(seen[0]) is torch.Tensor and all(type(each.grad) is torch.Tensor for each in model.parameters())
        return seen[0], own[-1], weight.grad

    (seen, own, final), (other, _, _) = run(scenario)
    assert torch.equal(seen, own)
    torch.testing.assert_close(final, (seen + other) / 2)


@pytest.mark.quick(1)
@pytest.mark.parametrize("size", [2, 3])
def test_gradients_come_again_on_one_rank_while_another_has_none(size):
    def scenario(job):
        model = layers(job)

        def loss_of(rank, step):
            x = data(rank, step).requires_grad_()
            if step >= STEADY and rank == 0:
                return error(model(checkpoint(model[2], x, use_reentrant=True)))
            platforms.dawdle(20)
            return error(model[: 2 if step >= STEADY and rank == 1 else 3](x))

        return job.train(model, loss_of, STEADY + 3)

    assert_matches_one_process(scenario, size)


EDITS = {
    "in place": lambda weight, mask: weight.grad.mul_(mask),
    "through data": lambda weight, mask: weight.grad.data.mul_(mask),
    "through the data of a view": lambda weight, mask: torch.flatten(weight.grad).data.mul_(mask.view(-1)),
    "by replacing": lambda weight, mask: setattr(weight, "grad", weight.grad * mask),
    "by replacing its data": lambda weight, mask: setattr(weight.grad, "data", mask / 8),
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_hook_that_masks_a_gradient_on_all_ranks(edit):
    def scenario(job):
        model, mask = layers(job), torch.eye(3)
        return train_with_a_late_hook(job, model, lambda _: EDITS[edit](model[2].weight, mask))

    assert_matches_one_process(scenario)


@pytest.mark.parametrize("way", ["on one rank", "through an alias"])
def test_an_edit_counts_as_it_does_in_one_process(way):
    def scenario(job):
        model, aliases = layers(job), []
        model[2].weight.register_post_accumulate_grad_hook(lambda weight: aliases.append(weight.grad.detach()))

        def hook(rank):
            if way == "through an alias":
                aliases[-1].tril_()
            elif rank == 1:
                model[2].weight.grad.add_(1 / len(job.ranks))

        return train_with_a_late_hook(job, model, hook)

    assert_matches_one_process(scenario)


def test_buckets_are_sent_again_when_a_peer_has_only_come_to_measure():
    def scenario(job):
        model = job.train(layers(job))
        optimizer = sgd(model)
        optimizer.zero_grad()
        with job.no_sync():
            job.mean(lambda rank: error(model(data(rank, 8)))).backward()
        if job.rank == 1:
            nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()])
        job.mean(lambda rank: error(model(data(rank, 9)))).backward()
        optimizer.step()
        return model

    assert_matches_one_process(scenario, 3)


@pytest.mark.parametrize("taken_at", [0, STEADY])
def test_views_of_gradients_that_are_kept_stay_valid(taken_at):
    def scenario(job):
        model, views = layers(job), []
        for step in range(STEADY + 8):
            if step == STEADY + 2:  # the buckets are cut again
                model[1].bias.requires_grad_(False)
            model.zero_grad(set_to_none=False)
            job.mean(lambda rank: error(model(data(rank, step)))).backward()
            views = [parameter.grad.view(-1) for parameter in model.parameters()] if step == taken_at else views
        return views

    assert_matches_one_process(scenario)


def test_an_earlier_gradient_that_is_kept_is_not_overwritten():
    def scenario(job):
        model, kept = layers(job), []
        for step in range(STEADY + 3):
            model.zero_grad()
            job.mean(lambda rank: error(model(data(rank, step)))).backward()
            kept += [parameter.grad for parameter in model.parameters()]
        return kept

    assert_matches_one_process(scenario)


def test_gradients_keep_the_strides_of_their_parameters():
    def scenario(job):
        model = nn.ParameterList([torch.randn(2, 3, 2, 2).to(memory_format=torch.channels_last), torch.randn(4, 3).t()])
        model.append(torch.randn(3, 4) if job.rank else torch.randn(3, 4).t().contiguous().t())
        job.train(job.replicate(model), lambda rank, step: sum(error(p * data(rank, step, *p.shape)) for p in model), 6)
        assert [parameter.grad.stride() for parameter in model] == [parameter.stride() for parameter in model]
        return model

    assert_matches_one_process(scenario)

"""Norm layers that run again in `batch.map`'s backward pass, and those that nobody has replicated."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import instep
from support.models import linear_and_norm
from support.ranks import assert_matches_one_process, assert_raised, data, error, launch, run, sgd


def normed(momentum=0.3):
    return linear_and_norm(nn.Tanh(), momentum=momentum)


def first_batch():
    return next(iter(instep.Batches(data(0, 0, 12, 3), 12, parts=4)))


@pytest.mark.quick(3)
@pytest.mark.parametrize(("size", "parts", "is_reentrant"), [(2, 4, False), (3, 4, True), (3, 2, False)])
def test_recomputed_layers_have_the_statistics_of_plain_pytorch(size, parts, is_reentrant, transport):
    def scenario(job):
        optimizer = sgd(model := job.replicate(nn.ModuleList([normed(), normed(None), normed()])))

        def through(layers, x):
            return checkpoint(layers, x.clone().requires_grad_(), use_reentrant=is_reentrant)

        def encoded(x):
            return through(model[0], x) + through(model[1], 2 * x)

        for step in range(3):
            x = data(0, step, 12, 3)
            batch = None if job.is_reference else next(iter(instep.Batches(x, 12, parts=parts)))

            def joined(function):
                return torch.cat(list(map(function, x.chunk(parts)))) if job.is_reference else batch.map(function)

            optimizer.zero_grad()
            first = through(model[2], joined(encoded))  # outside the parts, and between two passes
            error(first * joined(lambda x: encoded(x + 1))).backward()
            optimizer.step()
        return model

    assert_matches_one_process(scenario, size)


@pytest.mark.parametrize("size", [1, 2])
def test_a_copy_whose_statistics_a_part_updates_is_refused_at_once(size):
    def scenario(job):
        teacher = copy.deepcopy(model := job.replicate(normed())).requires_grad_(False)
        first_batch().backward(lambda x: error(model(x) - teacher(x)))

    assert_raised(launch(scenario, size), instep.InstepError, "running statistics", "instep.replicate")


def test_a_teacher_that_is_replicated_in_eval_mode_or_made_in_the_part_is_fine():
    def scenario(job):
        model, own = job.replicate(normed()), job.replicate(normed(), ignore="1.*")
        teacher, resting = job.replicate(copy.deepcopy(model).requires_grad_(False)), normed().eval()
        first_batch().backward(lambda x: error(model(x) + own(x) - teacher(x) - resting(x) - copy.deepcopy(model)(x)))
        return int(teacher[1].num_batches_tracked)

    assert run(scenario) == [4, 4]

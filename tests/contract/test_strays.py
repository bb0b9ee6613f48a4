"""A parameter that is trained beside a model, but is in none, draws one warning, whose advice works."""

import warnings

import pytest
import torch
from torch import nn

import instep
from support.ranks import data, error, like_one_process, net, run


def train(job, model, gain, steps=10, closure=False, ranks_that_use_it=range(9)):
    optimizer = torch.optim.SGD([*model.parameters(), gain], 0.1)
    for step in range(steps):

        def backward():
            optimizer.zero_grad()
            job.mean(lambda r: error(model(data(r, step)) * (gain if r in ranks_that_use_it else 1))).backward()

        optimizer.step(backward if closure else backward())


@pytest.mark.parametrize(("closure", "ranks"), [(False, [0, 1, 2]), (True, [0, 1, 2]), (False, [1])])
def test_every_rank_is_warned_once(closure, ranks):
    def scenario(job):
        model, gain = job.replicate(net()), torch.ones(3, requires_grad=True)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(2):
                train(job, model, gain, 10, closure, ranks)
        return [str(warning.message) for warning in caught if warning.category is instep.InstepWarning]

    for (text,) in run(scenario, 3):
        assert all(part in text for part in ("shape [3]", "test_strays.py:", "instep.replicate(", "ignore="))


@like_one_process
def test_the_advice_to_share_it(job):
    model, gain = job.replicate(net()), nn.Parameter(torch.ones(3))
    job.replicate(nn.ParameterList([gain]))
    train(job, model, gain)
    return {"gain": gain, **dict(model.named_parameters())}


@pytest.mark.parametrize("way", ["advice", "ignore", "release"])
def test_one_that_is_local_on_purpose_draws_none(way):
    def scenario(job):
        model, holder = net(), nn.ParameterList([gain := nn.Parameter(torch.ones(3))])
        if way == "ignore":
            instep.replicate(nn.ModuleList([model, holder]), ignore="1.*")
        else:
            instep.replicate(model)
            instep.replicate(holder, ignore="*") if way == "advice" else instep.release(instep.replicate(holder))
        del holder
        train(job, model, gain)
        return gain

    assert not torch.equal(*run(scenario))


def test_one_that_stays_equal_draws_none():
    def scenario(job):
        model, gain = job.replicate(net()), nn.Parameter(torch.ones(3))
        gain.register_hook(torch.ones_like)  # as the user's own all-reduce would make it equal
        train(job, model, gain, steps=40)
        return gain

    assert torch.equal(*run(scenario))

"""Parameters that are in no replicated model, and train apart, are an error whose advice works."""

import copy

import pytest
import torch
from torch import nn

import instep
from support.in_parts import batches_of
from support.ranks import assert_raised, data, error, launch, like_one_process, net, run, sgd


def train(job, model, gain, steps=10, closure=False, ranks_that_use_it=range(9)):
    optimizer = torch.optim.SGD([*model.parameters(), gain], 0.1)
    for step in range(steps):

        def backward():
            optimizer.zero_grad()
            job.mean(lambda r: error(model(data(r, step)) * (gain if r in ranks_that_use_it else 1))).backward()

        optimizer.step(backward if closure else backward())


@pytest.mark.parametrize(("closure", "ranks"), [(False, [0, 1, 2]), (True, [0, 1, 2]), (False, [1])])
def test_one_beside_a_model_raises_on_every_rank(closure, ranks):
    results = launch(
        lambda job: train(job, job.replicate(net()), torch.ones(3, requires_grad=True), 3, closure, ranks), 3
    )
    assert_raised(results, instep.DriftError, "shape [3]", "test_unreplicated_parameters.py:", "instep.replicate(", "ignore=")


@pytest.mark.parametrize("meets", ["in batches", "for a log", "for another model"])
def test_a_model_that_was_never_replicated(meets, transport):
    def scenario(job):
        whole, optimizer = instep.init(seed=0), sgd(model := net())
        other = instep.replicate(net()) if "model" in meets else None
        for step, batch in enumerate(batches_of(job, rows=48)):
            optimizer.zero_grad()
            batch.backward(lambda x: error(model(x))) if "batches" in meets else error(
                model(data(job.rank, 0))
            ).backward()
            optimizer.step()
            job.train(other, steps=1, first=step) if other else whole.barrier() if "log" in meets else None

    assert_raised(launch(scenario), instep.DriftError, "4 parameters", "instep.replicate")


def a_head_for_each_ranks_classes(job, model):
    torch.manual_seed(job.rank)
    nn.init.zeros_((head := nn.Linear(3, 3)).bias)
    optimizer = sgd(head)
    return lambda x: (error(head(x)).backward(), optimizer.step())


def a_probe_on_one_rank(job, model):
    optimizer = sgd(probe := net())
    return lambda x: job.rank or (error(probe(x)).backward(), optimizer.step())


def an_inner_loop(job, model):
    def adapt(x):
        optimizer = sgd(fast := nn.Sequential(copy.deepcopy(start)))
        for _ in range(12):
            error(fast(model(x))).backward()
            optimizer.step()

    start = net()
    return adapt


def local_steps(job, model):
    optimizer = sgd(own := net())
    return instep.no_sync()(lambda x: (error(own(x)).backward(), optimizer.step()))


def stock_ddp(job, model):
    optimizer = sgd(other := nn.parallel.DistributedDataParallel(net()))

    def local(x):
        with other.no_sync():
            error(other(x)).backward()
        optimizer.step()

    return local


@pytest.mark.devices("cpu")
@pytest.mark.parametrize(
    "make", [a_head_for_each_ranks_classes, a_probe_on_one_rank, an_inner_loop, local_steps, stock_ddp]
)
def test_what_is_no_fault(make):
    def scenario(job):
        beside = make(job, model := job.replicate(net()))
        for step in range(10):
            beside(data(job.rank, step))
            job.train(model, steps=1)

    run(scenario)


def test_one_that_began_unequal_draws_a_warning_in_the_models_own_optimizer():
    def scenario(job):
        with pytest.warns(instep.InstepWarning, match="began unequal") as caught:
            train(job, job.replicate(net()), nn.Parameter(torch.full((3,), 1.0 + job.rank)))
        return len(caught)

    assert run(scenario) == [1, 1]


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

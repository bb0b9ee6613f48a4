"""Ranks whose models or calls differ get a `MismatchError` that says how."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import instep
from support.ranks import assert_raised, assert_same_bits, data, error, launch, net, run, sgd


def grow(model):
    model.append(nn.Linear(3, 3))


def shrink(model):
    del model[2]


def resize(model):
    model[2] = nn.Linear(3, 4)


def cast(model):
    model[1].gain = nn.Parameter(model[1].gain.float())


def tie(model):
    model[2].weight = model[0].weight


@pytest.mark.parametrize("at_step", [None, 3])
@pytest.mark.parametrize(
    ("change", "phrases"),
    [
        (grow, ["3.weight", "does not have it"]),
        (shrink, ["2.weight", "does not have it"]),
        (resize, ["2.weight", "[4, 3]", "[3, 3]"]),
        (cast, ["1.gain", "float32", "float64"]),
        (tie, ["tied to 2.weight"]),
    ],
)
@pytest.mark.quick(10)
def test_models_that_differ(transport, change, phrases, at_step):
    def scenario(job):
        model = net()
        model[1].gain = nn.Parameter(torch.ones(1))
        if at_step:
            job.train(job.replicate(model, bucket_cap_mb=1e-5), steps=at_step)
        if job.rank == 1:
            change(model)
        error(model(data(job.rank, 0))).backward() if at_step else instep.replicate(model)

    assert_raised(launch(scenario, 3), instep.MismatchError, *phrases, "rank 1", "ranks 0, 2", "test_mismatch.py:")


def test_settings_that_differ():
    results = launch(lambda job: instep.replicate(net(), bucket_cap_mb=1 + job.rank))
    assert_raised(results, instep.MismatchError, "bucket_cap_mb=2.0")


def test_transports_that_differ(monkeypatch):
    def scenario(job):
        monkeypatch.setenv("INSTEP_TRANSPORT", ["auto", "group"][job.rank])
        instep.replicate(net())

    assert_raised(launch(scenario), instep.MismatchError, "INSTEP_TRANSPORT")


@pytest.mark.parametrize(
    ("slip", "phrases"),
    [
        (lambda model, optimizer: optimizer.step(), ["Rank 3 stepped without a backward pass", "instep.skip()"]),
        (
            lambda model, optimizer: (optimizer.zero_grad(), optimizer.step()),
            ["optimizer.step after 3 optimizer steps"],
        ),
        (lambda model, optimizer: instep.sync(model), ["instep.sync of model 0", "on every rank"]),
        (lambda model, optimizer: instep.verify(model), ["instep.verify of model 0"]),
        (lambda model, optimizer: instep.replicate(net()), ["instep.replicate after 3"]),
        (lambda model, optimizer: instep.release(model) or instep.replicate(net()), ["instep.replicate"]),
    ],
)
def test_one_rank_at_another_point(transport, slip, phrases):
    def scenario(job):
        model = job.replicate(net(), bucket_cap_mb=1e-5)
        optimizer = sgd(model)
        job.train(model, steps=3, optimizer=optimizer)
        before = {name: parameter.clone() for name, parameter in model.named_parameters()}
        try:
            if job.rank == 3:
                slip(model, optimizer)
            job.train(model, optimizer=optimizer)
        finally:
            assert_same_bits(dict(model.named_parameters()), before)

    common = ["ranks 0-2", "backward after 3 optimizer steps", "rank 3", "ranks.py:"]
    assert_raised(launch(scenario, 4), instep.MismatchError, *common, *phrases)


@pytest.mark.parametrize("extra", [lambda model: instep.skip(), lambda model: error(model(data(1, 9))).backward()])
def test_one_backward_too_many(transport, extra):
    def scenario(job):
        model = job.train(job.replicate(net()))
        if job.rank == 1:
            extra(model)
        job.train(model)

    assert_raised(launch(scenario), instep.MismatchError, "optimizer.step after 4", "backward after 4")


def test_sync_of_different_models():
    def scenario(job):
        instep.sync([job.replicate(net()), job.replicate(net())][job.rank])

    assert_raised(launch(scenario), instep.MismatchError, "model 0", "model 1", "the same model")


def test_a_model_that_one_rank_has_released(transport):
    def scenario(job):
        first, second = job.replicate(net()), job.replicate(net())
        job.train(first, lambda r, i: error(first(second(data(r, i)))))
        if job.rank == 1:
            instep.release(first)
        job.train(second)
        job.train(first, lambda r, i: error(first(second(data(r, i)))))

    assert_raised(launch(scenario), instep.MismatchError, "rank 1", "released or dropped 0.bias")


def test_training_goes_on_once_a_mismatch_is_fixed(transport):
    def scenario(job):
        model = job.train(job.replicate(net(), bucket_cap_mb=1e-5))
        extra = nn.Linear(3, 3)
        if not job.is_reference:
            model.extend([extra] * job.rank)
            with pytest.raises(instep.MismatchError):
                job.train(model)
            dist.barrier()
        model.extend([extra] * (4 - len(model)))
        return job.train(model)

    first, second, expected = run(scenario, reference=True)
    assert_same_bits(first, second)
    torch.testing.assert_close(first, expected)

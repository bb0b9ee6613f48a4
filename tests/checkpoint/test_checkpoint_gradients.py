"""A checkpoint holds the gradients that wait for a step, and no others."""

import contextlib
import os
import types

import pytest
import torch
from torch import nn

import instep
from support.ranks import assert_same_bits, data, error, grads, net, run, sgd

KEY = "__instep_gradients__"
pytestmark = [pytest.mark.timeout(60), pytest.mark.usefixtures("in_a_folder")]


def opened(path):
    return torch.load(path, map_location="cpu", weights_only=True)


def as_a_trainer(model, optimizer):
    def load(state):
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])

    def state():
        return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}

    return {"trainer": types.SimpleNamespace(state_dict=state, load_state_dict=load)}


def accumulate(how, path, epochs):
    """An epoch has three batches, and a step takes two."""
    instep.init(seed=0)
    torch.set_num_threads(1)
    torch.use_deterministic_algorithms(True)
    model = instep.replicate(net())
    optimizer = instep.shard(sgd(model)) if how == "sharded" else sgd(model)
    batches = instep.Batches(data(0, 0, 18, 3).cpu(), 6, parts=2, bitwise=how == "bitwise", device=data(0, 0).device)
    state = as_a_trainer(model, optimizer) if how == "trainer" else {"model": model, "optimizer": optimizer}
    instep.load(path, missing_ok=True, batches=batches, **state)
    while batches.epoch < epochs:
        for batch in batches:
            with instep.no_sync() if how == "no_sync" and not batch.step % 2 else contextlib.nullcontext():
                batch.backward(lambda x: error(model(x)))
            if batch.step % 2:
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
                optimizer.zero_grad()
    instep.save(path, wait=how != "behind", batches=batches, **state)
    instep.load(path)  # which waits for the file
    return model


@pytest.mark.parametrize(
    ("how", "sizes"),
    [("bitwise", (2, 3)), ("no_sync", (3, 2)), ("sharded", (2, 2)), ("trainer", (2, 1)), ("behind", (1, 2))],
)
def test_an_accumulation_goes_on_over_an_epochs_end_and_a_resume(how, sizes):
    def first(_):
        accumulate(how, "run.pt", 1)
        accumulate(how, "run.pt", 1)  # what was loaded is saved again

    run(first, sizes[0], one_group=False)
    about = opened("run.pt")["__instep__"]
    assert about["version"] == 3 and "others" not in about
    resumed = run(lambda _: accumulate(how, "run.pt", 2), sizes[1], one_group=False)
    expected, tolerance = run(lambda _: accumulate(how, "whole.pt", 2), 1)[0], 0 if how == "bitwise" else 1e-12
    torch.testing.assert_close(resumed, [expected] * sizes[1], rtol=0, atol=tolerance)


@pytest.mark.parametrize("how", ["plain", "sharded", "only the head", "local steps", "overflow", "zeroed"])
def test_gradients_that_wait_for_no_step_cost_nothing(how):
    def scenario(job):
        model = instep.replicate(net())
        optimizer = sgd(model[2] if how == "only the head" else model)
        optimizer = instep.shard(optimizer) if how == "sharded" else optimizer
        with instep.no_sync() if how == "local steps" else contextlib.nullcontext():
            job.train(model, lambda _, step: error(model(data(0, step))), optimizer=optimizer)
        if how in ("overflow", "zeroed"):
            (error(model(data(0, 0))) * torch.inf).backward()
        if how == "zeroed":
            optimizer.zero_grad(set_to_none=False)
        instep.save("a.pt", model=model, optimizer=optimizer)
        model.zero_grad()
        instep.save("b.pt", model=model, optimizer=optimizer)

    run(scenario, one_group=False)
    assert os.path.getsize("a.pt") == os.path.getsize("b.pt") and opened("a.pt")["__instep__"]["version"] == 2


@pytest.mark.devices("cpu")
def test_sparse_gradients_and_those_of_each_ranks_own_come_back():
    def scenario(job):
        def made():
            model = nn.ModuleDict({"words": nn.Embedding(4, 3, sparse=True), "shared": net(), "own": net()})
            return instep.replicate(model, ignore=["own.*"])

        def dense(model):
            return {name: gradient.to_dense() for name, gradient in grads(model).items()}

        model, other = made(), made()
        error(model.own(model.shared(model.words(torch.tensor([job.rank]))))).backward()
        instep.save("run.pt", model=model)
        instep.load("run.pt", model=other)
        assert other.words.weight.grad.is_sparse
        assert_same_bits(dense(other), dense(model))

    run(scenario)


def test_the_weights_alone_and_a_failed_load_bring_no_gradients():
    def scenario(job):
        model, other = instep.replicate(net()), instep.replicate(net())
        error(model(data(job.rank, 0))).backward()
        instep.save("run.pt", model=model, optimizer=sgd(model))
        with pytest.raises(ValueError, match="optimizer does not fit"):
            instep.load("run.pt", model=other, optimizer=sgd(other[0]))
        assert instep.load("run.pt", model=other) == {}
        assert all(gradient is None for gradient in grads(other).values())

    run(scenario)
    assert KEY in opened("run.pt")

import torch
from torch import nn

import instep
from support.ranks import assert_raised, assert_same_bits, data, error, launch, like_one_process, net, run, sgd


def test_persistent_buffers_follow_rank_zero_and_caches_only_start_there(transport):
    def scenario(job):
        model = nn.Sequential(net(), nn.BatchNorm1d(3))
        model.register_buffer("cache", torch.full((2,), job.rank), persistent=False)
        model.register_buffer("local", torch.full((2,), job.rank))
        model.register_buffer("large", torch.full((100_000,), job.rank == 0))
        model.register_buffer("expanded", torch.full((1, 2), job.rank).expand(3, 2))
        instep.replicate(model, ignore=["loc*"])
        assert model.cache.tolist() == [0, 0] and model.large.all() and not model.expanded.any()
        model.cache += job.rank
        expected = nn.BatchNorm1d(3)
        for step in range(3):
            expected(model[0](data(0, step)))
            job.train(model, steps=1, first=step)
        assert_same_bits(dict(model[1].named_buffers()), dict(expected.named_buffers()))
        assert model.cache.tolist() == model.local.tolist() == [job.rank] * 2

    run(scenario, 3)


def test_buffers_that_are_added_rebound_and_grown(transport):
    def scenario(job):
        model = job.train(job.replicate(net()))
        for name in ["history", "count"][:: -1 if job.rank else 1]:
            model.register_buffer(name, torch.zeros(()) if name == "count" else torch.zeros(0))
        model.register_buffer(f"only_on_{job.rank}", torch.ones(1))
        for step in range(3):
            model.count = model.count + 1 + job.rank
            model.history = torch.cat([model.history, torch.full((1 + job.rank,), step)])
            job.train(model, steps=1)
        return model.count.item(), model.history.tolist()

    assert run(scenario) == [(3, [0, 1, 2])] * 2


@like_one_process
def test_a_buffer_that_a_graph_still_needs_is_copied_at_the_step(job):
    model = nn.Linear(3, 3)
    model.register_buffer("scale", torch.ones(3))
    optimizer = sgd(job.replicate(model))

    def loss_of(rank, step):
        model.scale = data(rank, step, 3)
        return error(model(data(rank, step)) * model.scale)

    for step in range(4):
        optimizer.zero_grad()
        first, second = job.mean(lambda r: loss_of(r, step)), job.mean(lambda r: loss_of(r, step + 9))
        first.backward()
        second.backward(retain_graph=True)
        second.backward(retain_graph=True)
        optimizer.step()
        assert job.is_reference or torch.equal(model.scale, data(0, step + 9, 3))
    return model


def test_buffers_that_differ_in_shape_at_the_start():
    def scenario(job):
        model = net()
        model.register_buffer("queue", torch.zeros(2 + job.rank))
        instep.replicate(model)

    assert_raised(launch(scenario), instep.MismatchError, "queue", "[2]", "[3]", "ignore=")

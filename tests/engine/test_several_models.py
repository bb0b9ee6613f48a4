"""Several replicated models in one job, also on different process groups."""

import gc
import itertools
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn

import instep
from support.ranks import (
    assert_matches_one_process,
    assert_raised,
    assert_same_bits,
    data,
    error,
    grads,
    launch,
    like_one_process,
    net,
    run,
    sgd,
)


@like_one_process
def test_gan_with_several_critic_steps(job):
    maker, critic = job.replicate(net()), job.replicate(net())
    for_maker, for_critic = sgd(maker), sgd(critic)
    for step in range(0, 40, 5):
        critic.requires_grad_(True)
        job.train(critic, lambda r, i: error(critic(maker(data(r, i)).detach())), 2, for_critic, step)
        critic.requires_grad_(step % 2 == 0)
        job.train(maker, lambda r, i: error(-critic(maker(data(r, i)))), 1, for_maker, step + 2)
    return nn.ModuleList([maker, critic])


@like_one_process
def test_one_backward_in_a_different_order_on_each_rank(job):
    models = nn.ModuleList(job.replicate(net(), bucket_cap_mb=1e-5) for _ in range(3))

    def loss_of(rank, step):
        x = data(rank, step)
        for index in range(3):
            x = models[(index + rank + step // 3) % 3](x)
        return error(x)

    return job.train(models, loss_of, 8)


@like_one_process
def test_each_rank_reaches_another_model(job):
    models = nn.ModuleList(job.replicate(net()) for _ in range(3))
    return job.train(models, lambda r, i: error(models[r](data(r, i))))


@like_one_process
def test_autograd_grad_stitched_to_backward(job):
    first, second = job.replicate(net()), job.replicate(net())
    optimizer = sgd(first)
    for step in range(3):
        optimizer.zero_grad()
        middles = {rank: first(data(rank, step)) for rank in job.ranks}
        slopes = torch.autograd.grad(job.mean(lambda r: error(second(middles[r]))), list(middles.values()))
        torch.autograd.backward(list(middles.values()), slopes)
        optimizer.step()
    assert all(parameter.grad is None for parameter in second.parameters())
    return first


@like_one_process
def test_stages_with_models_collected_at_different_moments(job):
    gc.disable()
    first = job.train(job.replicate(net()))
    first.cycle = [first]
    second = job.replicate(net())
    second.load_state_dict(first.state_dict())
    del first
    for rank in range(job.size):
        gc.collect() if job.rank == rank else None
        job.train(second, steps=6, first=10 * rank)
    return second


@like_one_process
def test_weights_shared_within_and_between_models(job):
    first, second = net(), net()
    first[2].weight = first[0].weight
    second[0] = first[2]
    job.replicate(first), job.replicate(second)
    both = job.replicate(nn.ModuleList([first, second]))
    job.train(both, lambda r, i: error(both[(r + i) % 2](data(r, i))))
    if not job.is_reference:
        instep.release(first)
    return job.train(second)


@like_one_process
def test_no_sync_for_one_model(job):
    quiet, loud = job.replicate(net()), job.replicate(net())
    optimizer = sgd(quiet, loud)
    for step in range(4):
        optimizer.zero_grad()
        with job.no_sync(quiet):
            loss = job.mean(lambda r: error(loud(quiet(data(r, step)))))
            own = torch.autograd.grad(loss, list(quiet.parameters()), retain_graph=True)
            loss.backward()
        assert_same_bits(list(grads(quiet).values()), list(own))
        seen = {name: gradient.clone() for name, gradient in grads(loud).items()}
        optimizer.step()
    return {"seen": seen, **dict(nn.ModuleList([quiet, loud]).named_parameters())}


def test_models_on_different_subgroups(transport):
    group_ranks = [(0, 1), (1, 2), (0, 1, 2)]

    def scenario(job):
        groups = [None if job.is_reference else dist.new_group(ranks) for ranks in group_ranks]
        models = [net() for _ in group_ranks]
        mine = [index for index, ranks in enumerate(group_ranks) if job.is_reference or job.rank in ranks]
        for index in mine if not job.is_reference else ():
            instep.replicate(models[index], process_group=groups[index])

        def loss_of(index, step):
            ranks = group_ranks[index] if job.is_reference else [job.rank]
            return sum(error(models[index](data(rank, step))) for rank in ranks) / len(ranks)

        optimizer = sgd(*models)
        for step in range(4):
            optimizer.zero_grad()
            sum(loss_of(index, step) for index in mine).backward()
            optimizer.step()
        return {index: models[index].state_dict() for index in mine}

    *results, expected = run(scenario, 3, one_group=False, reference=True)
    for result in results:
        torch.testing.assert_close(result, {index: expected[index] for index in result})


def test_a_parameter_cannot_be_on_two_groups():
    def scenario(job):
        model = instep.replicate(net())
        instep.replicate(model[0], process_group=dist.new_group([0, 1]))

    assert_raised(launch(scenario), instep.InstepError, "0.bias", "another process group")


def test_release_makes_a_model_local(transport):
    def scenario(job):
        released, kept = job.replicate(net()), job.replicate(net())
        job.train(released)
        instep.release(released)
        instep.release(released)
        job.train(released, steps=1 + job.rank)
        instep.verify(job.train(kept, steps=100))
        with pytest.raises(instep.InstepError, match="not replicated"):
            instep.sync(released)
        return released[0].weight

    first, second = run(scenario)
    assert not torch.equal(first, second)


@like_one_process
def test_replicating_again(job):
    model = job.train(job.replicate(net()))
    return job.train(job.replicate(model))


@pytest.mark.slow_on_sim
@pytest.mark.parametrize("skips", [False, True])
@pytest.mark.quick(1)
def test_a_dropped_model_may_be_collected_at_any_call_within_a_step(transport, skips):
    def collect_at(count):
        calls = itertools.count()
        return lambda frame, event, _: event == "call" and next(calls) == count and gc.collect()

    def scenario(job):
        gc.disable()
        backbone = job.replicate(net())
        for count in range(0, 900, 15):
            head = nn.Sequential(net(), nn.BatchNorm1d(3))
            head.cycle = [head]
            if not job.is_reference:
                instep.replicate(nn.Sequential(backbone, head))
            job.train(backbone, steps=1)
            del head
            backbone.zero_grad()
            losses = [error(backbone(data(rank, count))) for rank in job.ranks if rank or not skips]
            sys.setprofile(collect_at(count) if job.rank == 0 else None)
            (sum(losses) / len(job.ranks)).backward() if losses else instep.skip()
            sys.setprofile(None)
            sgd(backbone).step()
            gc.collect()
        return backbone

    assert_matches_one_process(scenario)

"""Every optimizer step is a commit: no weight changes until all ranks agree that the gradients are right."""

import contextlib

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
    launch,
    like_one_process,
    net,
    run,
    sgd,
)


def backward(job, model, step):
    job.mean(lambda r: error(model(data(r, step)))).backward()


@contextlib.contextmanager
def no_weight_changes(model):
    before = {name: parameter.clone() for name, parameter in model.named_parameters()}
    try:
        yield
    finally:
        assert_same_bits(dict(model.named_parameters()), before)


@like_one_process
def test_only_one_ranks_local_batch_reaches_the_second_model(job):
    both = first, second = nn.ModuleList([job.replicate(net()), job.replicate(net())])
    optimizer = sgd(both)
    for step in range(4):
        optimizer.zero_grad()
        with job.no_sync():
            job.mean(lambda r: error(first(data(r, step)) if r else second(first(data(r, step))))).backward()
        backward(job, first, 10 + step)
        if step % 2:
            nn.utils.clip_grad_norm_(both.parameters(), 0.1)
        optimizer.step()
    return both


@like_one_process
def test_views_of_one_vector_and_two_optimizers(job):
    model = job.replicate(net())
    parameters, optimizers = list(model.parameters()), [sgd(model[0]), sgd(model[2])]
    for step in range(4):
        model.zero_grad()
        backward(job, model, step)
        own = torch.autograd.grad(job.mean(lambda r: error(model(data(r, 9 + step)))), parameters)
        flat = nn.utils.parameters_to_vector(p.grad + g for p, g in zip(parameters, own, strict=True))
        for parameter, part in zip(parameters, flat.split([p.numel() for p in parameters]), strict=True):
            parameter.grad = part.view_as(parameter)
        for optimizer in optimizers:
            optimizer.step()
    return model


@like_one_process
def test_a_new_gradient_is_not_taken_for_the_freed_one_whose_address_it_got(job):
    model = job.replicate(nn.ParameterList(torch.randn(3) for _ in range(20)))
    optimizer = sgd(model)
    for step in range(3):
        optimizer.zero_grad()
        sum(model).sum().backward()
        own = job.mean(lambda r: data(r, step, 3))
        for parameter in model:
            version, parameter.grad = parameter.grad._version, None
            parameter.grad = own.clone()
            for _ in range(version):
                parameter.grad.mul_(1)
        optimizer.step()
    return model


@like_one_process
def test_one_rank_alone_edits_assigns_or_drops_a_gradient(job):
    model = job.replicate(net())
    optimizer, share = sgd(model), 1 / job.size
    for step in range(3):
        optimizer.zero_grad()
        backward(job, model, step)
        if job.is_reference:
            model[0].weight.grad += share
            model[0].bias.grad *= 1 + share
            model[2].bias.grad *= 1 - share
        elif job.rank == step % job.size:
            model[0].weight.grad += 1
            model[0].bias.grad = model[0].bias.grad * 2
            model[2].bias.grad = None
        optimizer.step()
    return model


@like_one_process
def test_an_optimizers_own_pre_hook_edits_gradients(job):
    model = job.replicate(net())
    optimizer = sgd(model)

    def add_noise(*_):
        model[0].bias.grad += job.mean(lambda r: data(r, 0, 3))

    optimizer.register_step_pre_hook(add_noise)
    return job.train(model, optimizer=optimizer)


@like_one_process
def test_an_optimizer_that_edits_gradients_and_then_steps_another(job):
    model = job.replicate(net())

    class Noisy(torch.optim.Optimizer):
        def __init__(self, inner):
            super().__init__(inner.param_groups, {})
            self.inner = inner

        def step(self):
            model[0].bias.grad += job.mean(lambda r: data(r, 0, 3))
            self.inner.step()

    return job.train(model, optimizer=Noisy(sgd(model)))


@pytest.mark.parametrize("culprit", [0, 1])
@pytest.mark.parametrize("with_closure", [False, True])
def test_an_extra_backward_is_refused_before_any_weight_changes(transport, culprit, with_closure):
    def scenario(job):
        model = job.train(job.replicate(net(), bucket_cap_mb=1e-5))

        def closure():
            if job.rank == culprit:
                model(data(0, 9).requires_grad_()).sum().backward()
            backward(job, model, 0)

        with no_weight_changes(model):
            sgd(model).step(closure if with_closure else closure())

    assert_raised(launch(scenario, 3), instep.MismatchError, f"rank {culprit} ", "optimizer.step", "no_sync")


def test_a_mismatch_in_one_group_stops_the_step_in_the_other():
    def scenario(job):
        groups = [dist.new_group(ranks) for ranks in ([0, 1], [1, 2])]
        mine = [groups[:1], groups, groups[1:]][job.rank]
        models = nn.ModuleList(instep.replicate(net(), process_group=group) for group in mine)
        sum(error(model(data(job.rank, 0))) for model in models).backward()
        with no_weight_changes(models):
            backward(job, models[0], 1) if job.rank == 0 else sgd(models).step()

    *pair, third = launch(scenario, 3)
    assert_raised(pair, instep.MismatchError)
    assert_raised([third], instep.PeerError, "optimizer.step failed on rank 1", "different points")


@pytest.mark.parametrize("source", ["backward", "no_sync", "clipped shards"])
@pytest.mark.quick(3)
def test_ranks_step_their_own_shards_and_broadcast_them(transport, source):
    def scenario(job):
        model = job.replicate(net())
        layers = [model[0], model[2]]
        optimizers = [[torch.optim.SGD([p], 0.1, 0.5) for p in layer.parameters()] for layer in layers]
        for step in range(90):
            model.zero_grad()
            with job.no_sync() if source == "no_sync" and step % 2 else contextlib.nullcontext():
                backward(job, model, step)
            for owner in job.ranks:
                if source == "clipped shards":
                    nn.utils.clip_grad_norm_(layers[owner].parameters(), 0.01)
                for optimizer in optimizers[owner]:
                    optimizer.step()
            for owner, layer in enumerate(layers) if not job.is_reference else ():
                for parameter in layer.parameters():
                    dist.broadcast(parameter.data, owner)
        return model

    assert_matches_one_process(scenario)


@pytest.mark.parametrize("passes", [1, 20])
def test_weights_may_differ_between_two_steps(transport, passes):
    """Sharpness-aware minimisation, in which each rank climbs along its own gradient."""

    def scenario(job):
        model = job.replicate(net())
        optimizer, parameters = torch.optim.SGD(model.parameters(), 0.01 / passes), list(model.parameters())
        for step in range(120):
            for rank in job.ranks:
                kept = [parameter.detach().clone() for parameter in parameters]
                climb = torch.autograd.grad(error(model(data(rank, step))), parameters)
                with torch.no_grad():
                    torch._foreach_add_(parameters, climb, alpha=0.05)
                (error(model(data(rank, step))) / len(job.ranks)).backward()
                with torch.no_grad():
                    torch._foreach_copy_(parameters, kept)
            if (step + 1) % passes == 0:
                optimizer.step()
                optimizer.zero_grad()
        return model

    assert_matches_one_process(scenario)


@pytest.mark.parametrize("reaches", [True, False])
def test_autograd_still_sees_that_a_saved_gradient_was_written(transport, reaches):
    def scenario(job):
        model = job.replicate(net(), bucket_cap_mb=1e-5)
        for step in range(4):
            backward(job, model, step)
        graph = (model[2].weight.grad * torch.ones(3, 3, requires_grad=True)).sum()
        backward(job, model if reaches or job.rank else model[0], 5)
        graph.backward()

    assert_raised(launch(scenario), RuntimeError, "modified by an inplace operation")


def test_a_gradient_can_be_saved_swapped_and_freed_between_backward_and_step():
    def scenario(job):
        model = job.replicate(net())
        backward(job, model, 0)
        assert not vars(model[0].weight.grad)
        torch.__future__.set_swap_module_params_on_conversion(True)
        model.float()
        freed = torch.multiprocessing.reductions.StorageWeakRef(model[0].weight.grad.untyped_storage())
        model.zero_grad()
        return freed.expired()

    assert run(scenario) == [True, True]

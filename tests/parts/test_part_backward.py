"""A part's backward pass has the numbers of one process, and its gradient counts once."""

import contextlib
import weakref

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.utils import parametrizations, parametrize

import instep
from support.in_parts import batches_of, fit, like_plain_pytorch, on_both_transports
from support.ranks import assert_matches_one_process, assert_same_bits, data, error, grads, net, run, sgd


def state_after(job, model, step, **options):
    fit(model, batches_of(job, **{"rows": 49} | options), step)
    return model.state_dict()


class Injected(torch.autograd.Function):
    """Sets an auxiliary loss's gradient to a fixed value, as the routers of Megatron and DeepSeek do."""

    @staticmethod
    def forward(context, x, auxiliary):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient, gradient.new_full((), 0.01)


@like_plain_pytorch
def test_hooks_that_clamp_and_a_function_that_injects_a_gradient(job):
    model = job.replicate(net(), bucket_cap_mb=1e-5)
    model[2].weight.register_hook(lambda gradient: gradient.clamp(-0.02, 0.02))

    def loss_of(x):
        (hidden := model[0](x)).register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
        return error(model[1:](Injected.apply(hidden, hidden.square().mean())))

    return state_after(job, model, lambda batch: batch.backward(loss_of))


@pytest.mark.devices("cpu")
def test_a_float16_scaler_overflows_at_the_same_scale_on_any_number_of_ranks():
    def scenario(job):
        model, scaler = job.replicate(net().float()), torch.amp.GradScaler("cpu", 2.0**22)
        optimizer, scales = sgd(model), []
        for batch in batches_of(job, rows=120):
            optimizer.zero_grad()
            batch.backward(
                torch.autocast("cpu", torch.float16)(lambda x: model(x.float()).float().mean()), scaler=scaler
            )
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        return scales

    (scales,) = run(scenario, 1)
    assert run(scenario, 4) == [scales] * 4 and scales[0] > scales[-2] == scales[-1]


@on_both_transports
@pytest.mark.parametrize("engine", ["replicate", "hook", pytest.param("sparse", marks=pytest.mark.devices("cpu"))])
def test_gradients_from_before_a_batch_count_once_whatever_made_them(engine, transport, size):
    def scenario(job):
        model = nn.ModuleList([net(), net(), nn.Embedding(4, 3, sparse=engine == "sparse")])
        if engine == "hook" and not job.is_reference:
            instep.DistributedDataParallel(model).register_comm_hook(None, allreduce_hook)
        else:
            job.replicate(model, bucket_cap_mb=1e-5)
        seen = []
        for index, batch in enumerate(batches_of(job, rows=97)):
            with job.no_sync() if index % 2 else contextlib.nullcontext():
                job.mean(lambda rank: error(model[index % 3 % 2](data(rank, index)))).backward()
            with job.no_sync() if index % 3 == 1 else contextlib.nullcontext():
                batch.backward(lambda x: error(model[0](x + model[2]((x[:, 0] > 1).long()))))
            if index % 3 == 2:
                torch.optim.SGD(model.parameters(), 0.1).step()
                seen.append({name: each.to_dense().clone() for name, each in grads(model).items()})
                model.zero_grad(set_to_none=index == 2)
        return seen

    assert_matches_one_process(scenario, size)


@like_plain_pytorch
def test_a_hypernetworks_weights_are_made_once_outside_the_parts(job):
    model = job.replicate(nn.ModuleList([nn.Sequential(nn.Linear(3, 9), nn.Tanh()), net()]))

    def step(batch):
        weight = model[0](model[1][0].bias).view(3, 3)  # that bias is used inside the parts too
        if job.is_reference:
            error(model[1](batch.whole @ weight)).backward()
        else:
            batch.backward(lambda x: None)
            batch.backward(lambda x: error(model[1](x @ weight)))

    return state_after(job, model, step, rows=12 * 20 + 1, parts=6)


@like_plain_pytorch
def test_cached_parametrizations(job):
    model = job.replicate(parametrizations.weight_norm(nn.Linear(3, 3)))

    def step(batch):
        with parametrize.cached():
            error(model(batch.whole)).backward() if job.is_reference else batch.backward(lambda x: error(model(x)))

    return state_after(job, model, step, parts=6)


@pytest.mark.devices("cpu")
def test_no_graph_is_kept_longer_than_needed():
    def scenario(job):
        model, log, activations = job.replicate(net()), [], []
        model[1].register_forward_hook(lambda *call: activations.append(weakref.ref(call[2].untyped_storage())))

        def logged(x):
            assert all(each() is None for each in activations)
            log.append(error(model(x)))
            return log[-1]

        for batch in batches_of(job, rows=24):
            unused = model[0].bias.exp()
            batch.backward(logged)
        batch.backward(lambda x: error(x * unused))
        with pytest.raises(RuntimeError, match="second time"):
            unused.grad_fn._saved_result  # noqa: B018

    run(scenario)


@on_both_transports
def test_inputs_that_are_in_no_model_get_the_whole_gradient(transport, size):
    def scenario(job):
        model, shift, unused = job.replicate(net()), torch.zeros(3, requires_grad=True), nn.Parameter(torch.ones(2))
        seen = []
        for batch in batches_of(job):
            scale = torch.ones(3, requires_grad=True) + 1
            batch.backward(lambda x: error(model(x * scale + shift)), inputs=[shift, unused, scale, model[0].bias])
            seen += [shift.grad.clone(), scale.grad, model[0].bias.grad.clone()]
        assert unused.grad is None and model[0].weight.grad is None
        return seen

    assert_matches_one_process(scenario, size)


@pytest.mark.devices("cpu")
def test_with_bitwise_such_an_input_has_the_same_bits_on_any_number_of_ranks():
    def scenario(job):
        model, shift = job.replicate(net()), torch.zeros(3, requires_grad=True)
        for batch in batches_of(job, parts=7, bitwise=True):
            batch.backward(lambda x: error(model(x + shift)), inputs=shift)
        return shift.grad

    assert_same_bits(run(scenario, 3)[2], run(scenario, 1)[0])


class Replayed(torch.autograd.Function):
    """As in a CUDA graph, the gradients come in static memory that the forward pass uses too, and no version moves."""

    @staticmethod
    def forward(context, model, x, weight):
        model.static.data.fill_(torch.nan)
        norm, context.model, context.x = model.norm, model, x
        norm.running_mean.data.lerp_(x.mean(0), norm.momentum)
        norm.num_batches_tracked.data += 1
        return x @ weight.T

    @staticmethod
    def backward(context, gradient):
        context.model.static.data.copy_(gradient.T @ context.x)
        return None, None, context.model.static.detach()


@on_both_transports
@pytest.mark.parametrize("options", [{"parts": 2}, {"parts": 6}, {"parts": 6, "bitwise": True}])
def test_gradients_in_static_memory_and_a_norm_layer_that_is_replayed(options, transport, size):
    def scenario(job):
        torch.use_deterministic_algorithms(True)
        model = nn.Linear(3, 3, bias=False)
        model.norm, model.static = nn.BatchNorm1d(3, affine=False), torch.zeros(3, 3)
        optimizer = sgd(job.replicate(model))
        for index, batch in enumerate(batches_of(job, rows=72, **options)):
            with job.no_sync() if index == 2 else contextlib.nullcontext():
                batch.backward(
                    lambda x: error(Replayed.apply(model, x, model.weight * 1 if job.is_reference else model.weight))
                )
            if index % 2:
                optimizer.step()
                optimizer.zero_grad()
        return model.state_dict()

    assert_matches_one_process(scenario, size)


@pytest.mark.devices("cpu")
@pytest.mark.quick(1)
@pytest.mark.parametrize("wrap", [instep.replicate, instep.DistributedDataParallel])
def test_a_compiled_graph_is_cut_alike_on_any_number_of_ranks(wrap, monkeypatch):
    def scenario(job):
        model, graphs = nn.Sequential(nn.Linear(3, 400), *(nn.Linear(400, 400) for _ in range(3))), []
        compiled = torch.compile(wrap(model, bucket_cap_mb=1), backend=lambda graph, _: graphs.append(0) or graph)
        state_after(job, model, lambda batch: batch.backward(lambda x: error(compiled(x))), rows=24)
        return len(graphs)

    (count,) = run(scenario, 1)
    for transport in ("shm", "group"):
        monkeypatch.setenv("INSTEP_TRANSPORT", transport)
        assert run(scenario) == [count] * 2 and count > 1

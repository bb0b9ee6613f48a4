"""However the model is called, saved or optimised, it stays an ordinary module that trains correctly."""

import copy
import gc
import io
import pickle
import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer

import instep
from support.control_traffic import traffic_of
from support.ranks import data, error, grads, like_one_process, net, run, sgd


class TwoPart(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = net(), nn.Linear(3, 3)

    def feature_extractor(self, x):
        return self.body(x)

    def classifier(self, features):
        return self.head(features)


@like_one_process
def test_methods_submodules_and_no_forward(job):
    model = job.replicate(TwoPart())
    job.train(model, lambda r, i: error(model.classifier(model.feature_extractor(data(r, i)))))
    job.train(model, lambda r, i: error(model.head(data(r, i))))
    return job.train(model, lambda r, i: error(model.body.forward(data(r, i))))


@like_one_process
def test_gradients_are_the_mean_when_backward_returns(job):
    model = job.replicate(net())
    job.mean(lambda r: error(model(data(r, 0)))).backward()
    return grads(model)


@like_one_process
def test_optimizers_built_first_or_kept_inside(job):
    models = nn.ModuleList(net() for _ in range(3))
    models[0].optimizer = torch.optim.Adam(models[0].parameters(), 0.05, fused=True)
    models[1].optimizer = torch.optim.SGD(models[1].parameters(), 0.05, 0.9, nesterov=True, foreach=True)
    models[2].optimizer = torch.optim.RMSprop(models[2].parameters(), 0.01)
    for model in models:
        job.train(job.replicate(model), optimizer=model.optimizer)
    return models


@like_one_process(tolerance=1e-7)
def test_lbfgs_searches_on_the_mean_loss(job):
    model = job.replicate(net())
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=4, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        loss = job.mean(lambda r: error(model(data(r, 0) * (1 + 3 * r))))
        loss.backward()
        return loss

    return {"losses": [optimizer.step(closure).detach() for _ in range(2)], **dict(model.named_parameters())}


@like_one_process
def test_closure_that_assigns_gradients(job):
    model = job.replicate(net())
    optimizer, parameters = sgd(model), list(model.parameters())
    for step in range(3):

        def closure():
            loss = job.mean(lambda r: error(model(data(r, step))))
            for parameter, gradient in zip(parameters, torch.autograd.grad(loss, parameters), strict=True):
                parameter.grad = gradient

        optimizer.step(closure=closure) if step % 2 else optimizer.step(closure)
    return model


@like_one_process(tolerance=2e-2)
def test_autocast_scaler_and_clipping(job):
    torch.set_default_dtype(torch.float32)
    model = job.replicate(net())
    optimizer, scaler = sgd(model), torch.amp.GradScaler("cpu", init_scale=16.0)
    for step in range(4):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            loss = job.mean(lambda r: error(model(data(r, step)).float()) * (torch.inf if (r, step) == (1, 2) else 1))
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.2)
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 8
    return model


@like_one_process
def test_zero_redundancy_optimizer(job):
    # With three ranks and two parameters, one rank's shard is empty.
    model = job.replicate(nn.Linear(3, 3))
    if job.is_reference:
        return job.train(model, optimizer=torch.optim.Adam(model.parameters(), lr=0.05))
    return job.train(model, optimizer=ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.05))


@like_one_process
def test_rank_zero_evaluates_copies_and_explains_alone(job):
    model = job.replicate(nn.Sequential(net(), nn.BatchNorm1d(3)))
    job.train(model)
    if job.rank == 0:
        model.eval()
        with torch.inference_mode():
            model(data(0, 50))
        for local in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            job.train(local)
        x = data(0, 51).requires_grad_()
        model(x).sum().backward(inputs=[x])
        torch.autograd.grad(model(x).sum(), list(model.parameters()))
        nn.utils.clip_grad_norm_(model.parameters(), torch.inf)
        model.train()
    if not job.is_reference:
        dist.barrier()
    return job.train(model, first=4)


@pytest.mark.slow_on_sim
@pytest.mark.quick(1)
@like_one_process
def test_compiled_model_and_compiled_step(job):
    model = job.replicate(net())
    job.train(torch.compile(model, backend="aot_eager", fullgraph=True))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)

    @torch.compile(backend="eager")
    def step(batches):
        optimizer.zero_grad()
        (sum(error(model(batch)) for batch in batches) / len(batches)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        optimizer.step()

    for index in range(3):
        step([data(rank, index) for rank in job.ranks])
    return model


@pytest.mark.slow_on_sim
@pytest.mark.quick(1)
@like_one_process
def test_compiled_or_scripted_before_replicate(job):
    inner = net()
    job.train(job.replicate(torch.compile(inner, backend="eager")))
    scripted, saved = nn.Sequential(net(), nn.BatchNorm1d(3)), io.BytesIO()
    if hasattr(torch.jit, "script"):  # until torch 2.16
        torch.jit.save(torch.jit.script(scripted), saved)
        scripted = torch.jit.load(io.BytesIO(saved.getvalue()))
    loaded = job.train(job.replicate(scripted))
    return {name: p.detach() for name, p in (*inner.named_parameters(), *loaded.named_parameters())}


@like_one_process
def test_container_that_is_dropped_at_once(job):
    first, second, scale = net(), net(), nn.Parameter(torch.ones(3))
    job.replicate(nn.ModuleList([first, second, net()]))
    job.replicate(nn.ParameterList([scale]))
    gc.collect()
    optimizer = torch.optim.SGD([*first.parameters(), *second.parameters(), scale], 0.1)
    job.train(first, lambda r, i: error(second(first(data(r, i))) * scale), optimizer=optimizer)
    second.append(nn.Linear(3, 3))
    job.train(second)
    return {"scale": scale, **dict(nn.ModuleList([first, second]).named_parameters())}


@like_one_process
def test_another_thread_trains_a_local_model(job):
    model, stop, failures = job.replicate(net()), threading.Event(), []

    def train_locally():
        try:
            local = nn.Linear(3, 3)
            while not stop.is_set():
                job.train(local)
        except Exception as failure:
            failures.append(failure)

    thread = threading.Thread(target=train_locally)
    thread.start() if job.rank == 0 else None
    job.train(model, steps=30)
    stop.set()
    thread.join() if job.rank == 0 else None
    assert not failures
    return model


def test_the_model_is_left_as_it_was():
    def scenario(job):
        model = nn.Sequential(net(), nn.BatchNorm1d(3))
        keys, attributes, pickled = list(model.state_dict()), set(vars(model)), len(pickle.dumps(model))
        assert instep.replicate(model) is model
        job.train(model).zero_grad()
        assert (type(model), list(model.state_dict()), set(vars(model))) == (nn.Sequential, keys, attributes)
        assert b"instep" not in pickle.dumps(model) and abs(len(pickle.dumps(model)) - pickled) < 100
        torch.export.export(model.eval(), (data(0, 0),))

    run(scenario)


def test_a_steady_step_costs_two_exchanges(transport):
    def scenario(job):
        from instep._engine.runtime import runtime

        model = job.replicate(nn.Sequential(net(), nn.BatchNorm1d(3)))
        optimizer, scaler, counts = sgd(model), torch.amp.GradScaler("cpu"), []
        for step in range(12):
            optimizer.zero_grad(set_to_none=step % 2 == 0)
            scaler.scale(error(model(data(job.rank, step)))).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
            counts.append(traffic_of(runtime.groups[0].control).exchanges)
        return counts[-1] - counts[-9]

    assert run(scenario) == [16, 16]

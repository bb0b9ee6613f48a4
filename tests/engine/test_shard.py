"""A sharded optimizer ends with one process's weights, and keeps a shard of the state on each rank."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn, optim

import instep
from support.optimizers import Lion, adamw, sharded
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
)


class Coasting(Lion):
    """Its momentum carries a parameter on where there is no gradient."""

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                speed = self.state[p].setdefault("speed", torch.zeros_like(p)).mul_(0.9)
                p -= group["lr"] * speed.add_(0 if p.grad is None else p.grad)


class Centred(optim.Adam):
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                if p.grad is not None:
                    p.grad -= p.grad.mean()
        super().step()


OPTIMIZERS = {
    "SGD": lambda parameters: optim.SGD(parameters, 0.1),
    "momentum": lambda parameters: optim.SGD(parameters, 0.1, 0.9, nesterov=True, foreach=True),
    "AdamW": adamw,
    "fused": lambda parameters: optim.AdamW(parameters, 0.05, fused=True),
    "Adagrad": lambda parameters: optim.Adagrad(parameters, 0.1),
    "Adafactor": lambda parameters: optim.Adafactor(parameters, 0.1),
    "Lion": Lion,
    "Coasting": Coasting,
    "Centred": lambda parameters: optim.Adam([torch.zeros(1)]) and Centred(parameters),
}


def weights(model):
    return dict(model.named_parameters())


def on_paths(model):
    """Each rank takes a layer of its own, and some layers rest."""
    return lambda rank, step: error(model[(rank + 2 * step) % len(model)](data(rank, step)))


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.quick(9)
def test_each_optimizer_with_a_path_for_each_rank(transport, name):
    def scenario(job):
        model = job.replicate(nn.ModuleList(net(width) for width in range(2, 7)))
        return job.train(model, on_paths(model), 7, sharded(job, OPTIMIZERS[name](model.parameters())))

    assert_matches_one_process(scenario, 2 + (len(name) + len(transport)) % 2, tolerance=1e-7)


@pytest.mark.devices("cpu", "cuda")
def test_muon_beside_adamw(transport):
    def scenario(job, wrap):
        model = job.replicate(nn.Sequential(net(4), net(5)))
        matrices, others = ([p for p in model.parameters() if p.dim() == dims] for dims in (2, 1))
        optimizers = [wrap(optim.Muon(matrices, 0.05)), wrap(adamw(others))]
        for step in range(5):
            model.zero_grad()
            job.mean(lambda rank: error(model(data(rank, step)))).backward()
            for optimizer in optimizers:
                optimizer.step()
        return model

    assert_matches_one_process(lambda job: scenario(job, lambda optimizer: sharded(job, optimizer)), 3, 1e-7)


@like_one_process
def test_groups_schedulers_clipping_and_hooks(job):
    model = job.replicate(nn.Sequential(net(), net()))
    groups = [{"params": model[0].named_parameters(), "lr": 0.01}, {"params": model[1].named_parameters()}]
    optimizer, seen = adamw(groups), []
    before = optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    optimizer.register_step_post_hook(lambda *_: seen.append(sum(p.sum() for p in model.parameters())))
    assert sharded(job, optimizer) is optimizer is sharded(job, optimizer)
    optimizer.register_step_pre_hook(
        lambda own, *_: seen.append(nn.utils.clip_grad_norm_(own.param_groups[1]["params"], 0.05))
    )
    after = optim.lr_scheduler.StepLR(optimizer, 2)
    for step in range(5):
        optimizer.zero_grad()
        job.mean(lambda rank: error(model(data(rank, step)))).backward()
        seen.append(nn.utils.clip_grad_norm_(model.parameters(), 0.3))
        optimizer.step()
        before.step()
        after.step()
    assert [len(group["param_names"]) for group in optimizer.param_groups] == [4, 4]
    return weights(model), seen


@like_one_process
def test_a_closure_that_clears_the_gradients(job):
    model = job.replicate(nn.ModuleList(net() for _ in range(5)))
    optimizer, losses = sharded(job, adamw(model.parameters())), []
    for step in range(4):

        def closure():
            optimizer.zero_grad()
            job.mean(lambda rank: on_paths(model)(rank, step)).backward()
            return step

        losses.append(optimizer.step(closure))
    return weights(model), losses


@pytest.mark.parametrize("fused", [False, True])
def test_a_loss_scaler_leaves_out_a_step(transport, fused):
    def scenario(job):
        torch.set_default_dtype(torch.float32)
        model = job.replicate(net())
        optimizer = sharded(job, optim.AdamW(model.parameters(), 0.05, fused=fused))
        scaler = torch.amp.GradScaler(torch.get_default_device().type)
        for step in range(5):
            optimizer.zero_grad()
            factor = lambda rank: torch.inf if (rank, step) in ((1, 0), (0, 2)) else 1  # noqa: E731
            scaler.scale(job.mean(lambda rank: error(model(data(rank, step))) * factor(rank))).backward()
            scaler.step(optimizer)
            scaler.update()
        return weights(model), scaler.get_scale()

    assert_matches_one_process(scenario, tolerance=1e-5)


@like_one_process
def test_a_model_that_changes(job):
    model = job.replicate(nn.Sequential(net(), net()))
    model[0].requires_grad_(False)
    optimizer = sharded(job, adamw(model.parameters()))
    job.train(model, optimizer=optimizer)
    model.requires_grad_(True)
    job.train(model, optimizer=optimizer, first=4)
    model.insert(0, net(7))  # which gives the others new names
    optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.01})
    job.train(model, optimizer=optimizer, first=8)
    job.is_reference or instep.replicate(model)
    return job.train(model, optimizer=optimizer, first=12)


@like_one_process
def test_two_optimizers_that_share_a_layer_and_one_with_state_already(job):
    shared = net(2)
    first, second = job.replicate(nn.Sequential(shared, net(9))), job.replicate(nn.Sequential(net(5), shared))
    optimizers = [adamw(model.parameters()) for model in (first, second)]
    job.train(second, optimizer=optimizers[1])
    for step in range(4):
        for model, optimizer in zip((first, second), optimizers, strict=True):
            job.train(model, steps=1, optimizer=sharded(job, optimizer), first=step)
    return weights(first), weights(second)


@like_one_process
def test_accumulation_a_skip_and_gradients_by_hand(job):
    model = job.replicate(net())
    optimizer = sharded(job, adamw(model.parameters()))
    for step in range(3):
        optimizer.zero_grad()
        with job.no_sync():
            job.mean(lambda rank: error(model(data(rank, step)))).backward()
        if step and job.rank == 1:
            instep.skip()
        elif step:
            job.mean(lambda rank: error(model(data(rank, 9))) * (rank != 1)).backward()
        optimizer.step()
    optimizer.zero_grad()
    if job.rank != 1:
        model[0].bias.grad = job.mean(lambda rank: data(rank, 0, 3) * (rank != 1))
    optimizer.step()
    return model


@pytest.mark.devices("cpu", "cuda")
@like_one_process
def test_weights_that_are_large_strided_empty_or_of_other_dtypes(job):
    shapes = [(300, 400), (0, 3), (), (70_000,), *[(5, 4)] * 20]
    model = nn.ParameterList(torch.randn(shape) for shape in shapes)
    model.append(torch.randn(300, 200).t())
    model.append(torch.randn(4, 3, 2, 2).to(memory_format=torch.channels_last))
    model.append(torch.randn(6, dtype=torch.complex128))
    model.append(torch.randn(40, 500).t() if job.rank else torch.randn(40, 500).t().contiguous())
    optimizer = sharded(job, adamw(job.replicate(model).parameters()))
    return job.train(
        model, lambda rank, step: sum(error(p * (1 + rank + step)) for p in model if p.numel()), 3, optimizer
    )


def test_an_ignored_parameter_is_stepped_by_every_rank():
    def scenario(job, wrap):
        model = instep.replicate(net(), ignore="2.bias")
        return job.train(model, optimizer=wrap(adamw(model.parameters())))

    assert_same_bits(run(lambda job: scenario(job, instep.shard)), run(lambda job: scenario(job, lambda own: own)))


def state_bytes(optimizer):
    return sum(value.nbytes for state in optimizer.state.values() for value in state.values() if value.dim())


def test_the_state_is_spread_evenly_over_what_trains():
    def scenario(job):
        model = job.replicate(nn.Sequential(net(500).requires_grad_(False), *(net(20) for _ in range(6))))
        job.train(model, optimizer=(optimizer := sharded(job, adamw(model.parameters()))))
        return state_bytes(optimizer)

    *shards, whole = run(scenario, 3, reference=True)
    assert sum(shards) == whole and max(shards) <= 1.05 * whole / 3


def test_a_dropped_optimizer_frees_its_state_at_once():
    def scenario(job):
        gc.disable()
        model = job.replicate(net())
        adamw(model.parameters())  # the first one lives on in the frames of an import
        job.train(model, optimizer=(optimizer := instep.shard(adamw(model.parameters()))))
        reference = weakref.ref(optimizer)
        del optimizer
        return reference() is None

    assert run(scenario) == [True, True]


@pytest.mark.parametrize(
    ("saved_on", "shards_first", "loaded_on", "shards_then"),
    [(2, True, 3, True), (3, True, 2, False), (2, False, 3, True), (2, True, 1, True)],
)
def test_a_checkpoint_is_the_plain_optimizers(transport, tmp_path, saved_on, shards_first, loaded_on, shards_then):
    def train(job, shards, first, steps, path):
        model = job.replicate(nn.ModuleList(net(width) for width in range(2, 7)))
        optimizer = adamw(model.parameters())
        things = {"model": model, "optimizer": sharded(job, optimizer) if shards else optimizer}
        instep.load(path, missing_ok=True, **things)
        loaded = state_bytes(optimizer)
        job.train(model, lambda _, step: on_paths(model)(0, step), steps, optimizer, first)
        instep.save(path, **things)
        return loaded

    run(lambda job: train(job, shards_first, 0, 4, tmp_path / "run.pt"), saved_on)
    loaded = run(lambda job: train(job, shards_then, 4, 5, tmp_path / "run.pt"), loaded_on)
    run(lambda job: train(job, False, 0, 9, tmp_path / "whole.pt"), 1)
    found, expected = (torch.load(tmp_path / name, "cpu") for name in ("run.pt", "whole.pt"))
    torch.testing.assert_close(
        [found["model"], found["optimizer"]["state"]], [expected["model"], expected["optimizer"]["state"]]
    )
    assert found["optimizer"]["param_groups"] == expected["optimizer"]["param_groups"]
    assert max(loaded) < 0.4 * sum(loaded) or not shards_then or loaded_on == 1


def test_a_load_that_fails_leaves_the_shards_as_they_were(tmp_path):
    def scenario(job):
        model = job.replicate(net())
        job.train(model, optimizer=(optimizer := sharded(job, adamw(model.parameters()))))
        if not job.is_reference:
            instep.save(tmp_path / "run.pt", optimizer=optimizer, other=nn.Linear(1, 1))
        job.train(model, optimizer=optimizer, first=4)
        if not job.is_reference:
            with pytest.raises(ValueError, match="other does not fit"):
                instep.load(tmp_path / "run.pt", optimizer=optimizer, other=nn.Linear(2, 2))
        return job.train(model, optimizer=optimizer, first=8)

    assert_matches_one_process(scenario)


@pytest.mark.parametrize("take", [lambda optimizer: optimizer.state_dict(), pickle.dumps, copy.deepcopy])
def test_a_shard_never_passes_for_the_whole(take):
    def scenario(job):
        model = job.replicate(net())
        take(optimizer := instep.shard(adamw(model.parameters())))
        job.train(model, optimizer=optimizer)
        take(optimizer)

    assert_raised(launch(scenario), instep.InstepError, "only a shard of its state", "instep.save")


@pytest.mark.parametrize("loaders", ["all", "first, then sync", "first"])
def test_load_state_dict_takes_a_plain_state(loaders):
    def scenario(job):
        other = job.train(net(), lambda *_: 0, 0)
        job.train(other, lambda *_: error(other(data(0, 0))), optimizer=(plain := adamw(other.parameters())))
        model = job.replicate(net())
        job.train(model, optimizer=(optimizer := sharded(job, adamw(model.parameters()))))
        if loaders == "all" or not job.rank:
            optimizer.load_state_dict(plain.state_dict())
        if loaders == "first, then sync" and not job.is_reference:
            instep.sync(model, optimizer)
        return job.train(model, optimizer=optimizer, first=4)

    if loaders == "first":
        assert_raised(launch(scenario), instep.MismatchError, "given the state of 4 parameters", "instep.sync(")
    else:
        assert_matches_one_process(scenario)


@pytest.mark.devices("cpu")
def test_a_compiled_step():
    def scenario(job):
        model = job.replicate(net())
        optimizer = sharded(job, adamw(model.parameters()))
        optimizer.step = torch.compile(optimizer.step, backend="eager") if job.rank is not None else optimizer.step
        return job.train(model, optimizer=optimizer)

    assert_matches_one_process(scenario, tolerance=1e-6)


def test_clipping_after_a_step_was_left_out_on_a_rank_without_a_part():
    def scenario(job):
        paths = job.replicate(nn.ModuleList([net(), net()]))
        optimizer = optim.AdamW(paths.parameters())
        optimizer = optimizer if job.is_reference else instep.shard(optimizer)
        for batch in instep.Batches(data(0, 0, 9, 3), 4, parts=2):
            optimizer.zero_grad()
            batch.backward(lambda x: error(paths[batch.index % 2](x)))
            nn.utils.clip_grad_norm_(paths.parameters(), 0.3)
            batch.index == 1 or optimizer.step()
        return paths

    assert_matches_one_process(scenario)

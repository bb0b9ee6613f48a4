"""A model under FSDP2 gets the run of one process, at any number of ranks and parts."""

import types

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.distributed.fsdp._fully_shard import _fsdp_collectives
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

import instep
from support.failures import refusal
from support.in_parts import batches_of, first_batch_of, fit, like_plain_pytorch
from support.ranks import alone, assert_matches_one_process, data, error, grads, net, run, sgd
from support.streams import ROWS

can_go_on = pytest.mark.skipif(torch.__version__ < "2.13", reason="FSDP2 cannot forget a pass that has failed")


def sharded(job, model, shape=None, **options):
    if not job.is_reference:
        shape = shape or (job.size,)
        mesh = init_device_mesh(data(0, 0).device.type, shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])
        for module in (*(each for each in model.children() if isinstance(each, nn.Linear)), model):
            fully_shard(module, mesh=mesh, **options)
    return model


def whole(tree):
    return tree_map_only(DTensor, lambda each: each.detach().full_tensor(), tree)


@like_plain_pytorch
def test_uneven_parts_a_short_batch_clipping_and_a_frozen_layer(job):
    model = sharded(job, nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 5).requires_grad_(False), nn.Linear(5, 1)))

    def step(batch):
        losses = [batch.backward(lambda x: error(model(x))), batch.backward(lambda x: error(model(-x)))]
        return losses, nn.utils.clip_grad_norm_(model.parameters(), 0.1)

    return whole([fit(model, batches_of(job, parts=5), step), model.state_dict()])


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize(("size", "parts"), [(3, 5), (2, None)])
def test_map_with_gradients_and_to_evaluate(size, parts, recompute):
    def scenario(job):
        model, options = sharded(job, net()), {} if job.is_reference else {"recompute": recompute}

        def step(batch):
            features = batch.map(model, **options)
            (features @ features.T).logsumexp(0).mean().backward()
            with torch.no_grad():
                return batch.map(model)

        return whole([fit(model, batches_of(job, parts=parts), step), model.state_dict()])

    assert_matches_one_process(scenario, size)


@pytest.mark.parametrize("shape", [(2, 2), pytest.param((3, 1), marks=pytest.mark.slow)])
def test_hybrid_sharding_reduces_across_replicas_once_for_a_batch(shape, monkeypatch):
    calls, all_reduce = [], _fsdp_collectives.dist.all_reduce

    def scenario(job):
        model = sharded(job, net(), shape)
        with monkeypatch.context() as patch:
            patch.setattr(torch.distributed, "all_reduce", lambda *a, **k: calls.append(1) or all_reduce(*a, **k))
            losses = fit(model, batches_of(job, parts=10), lambda batch: batch.backward(lambda x: error(model(x))))
        assert job.is_reference or len(calls) == 2 * 3  # layers and batches
        return whole([losses, model.state_dict()])

    assert_matches_one_process(scenario, shape[0] * shape[1])


def test_a_stream_whose_shards_end_apart_with_counted_tokens_and_norm_layers():
    def scenario(job):
        model = nn.Sequential(nn.Linear(3, 3), nn.InstanceNorm1d(1, track_running_stats=True), nn.Linear(3, 3))
        model, device = instep.replicate(model) if job.is_reference else sharded(job, model), data(0, 0).device

        def loss_of(x):
            return model(x[:, None])[:, 0][x > 0.8].square().mean()  # which is NaN for a part with no tokens

        batches = instep.Batches(
            lambda index, count: ROWS[index * 9 :][: 2 + 2 * index],
            8,
            parts=4,
            count=lambda x: (x > 0.8).sum(),
            device=device,
        )
        return whole([fit(model, batches, lambda batch: batch.backward(loss_of)), model.state_dict()])

    assert_matches_one_process(scenario, 3)


@pytest.mark.devices("cpu", "cuda")
def test_mixed_precision():
    def scenario(job):
        policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
        model, batch = sharded(job, net().float(), mp_policy=policy), first_batch_of(job, parts=3)
        if not job.is_reference:
            batch.backward(lambda x: error(model(x).float()))
            return whole(grads(model))

        def loss_of(x):
            weights = {name: each.bfloat16() for name, each in model.named_parameters()}
            return error(torch.func.functional_call(model, weights, x.bfloat16()).float())

        batch.backward(loss_of)
        return grads(model)

    assert_matches_one_process(scenario, tolerance=1e-6)


@can_go_on
@pytest.mark.devices("cpu", "cuda")
def test_map_is_refused_where_it_would_add_many_gradients_in_half_precision():
    def scenario(job):
        model = sharded(job, net().float(), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
        few, many = (first_batch_of(job, rows=40, size=40, parts=parts) for parts in (32, 33))
        few.map(model).sum().backward()
        assert whole(model[2].bias.grad).eq(40).all()
        many.backward(lambda x: error(model(x).float()))
        with torch.no_grad():
            many.map(model)
        return refusal(many.map, model)

    assert all("a 16-bit param_dtype and over 16 parts on a rank" in text for text in run(scenario))


@like_plain_pytorch
def test_beside_a_replicated_model(job):
    encoder, head = sharded(job, net()), job.replicate(net(), **{} if job.is_reference else {"bucket_cap_mb": 1e-5})

    def step(batch):
        return batch.backward(lambda x: error(head(x))) + batch.backward(lambda x: error(head(encoder(head(x)))))

    optimizer = torch.optim.SGD([{"params": each.parameters()} for each in (encoder, head)], 0.1)
    losses = fit(None, batches_of(job, rows=49, parts=5), step, optimizer)
    return whole([losses, encoder.state_dict(), head.state_dict()])


@can_go_on
@pytest.mark.parametrize("where", ["before", "forward", "backward"])
def test_an_exception_on_one_rank_is_raised_on_all_and_the_run_goes_on(where):
    def scenario(job):
        model, batch, is_armed = sharded(job, net()), first_batch_of(job, parts=5), [job.rank == 1]

        def fail(*_):
            assert not is_armed[0], "a bad sample"

        def in_the_model(_, __, output):
            fail() if where == "forward" else output.register_hook(fail)

        model[1].register_forward_hook(lambda *arguments: in_the_model(*arguments) and None)
        if not job.is_reference:
            with pytest.raises(AssertionError, match="a bad sample"):
                batch.backward(lambda x: (where == "before" and fail()) or error(model(x)))
        is_armed[0] = False
        model.zero_grad()
        batch.backward(lambda x: error(model(x)))
        return whole(grads(model))

    assert_matches_one_process(scenario, 3)


@pytest.mark.parametrize("path", ["another layer", "no loss"])
def test_a_path_for_each_rank_is_refused(path):
    class Routed(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(3, 3), nn.Linear(3, 3)

        def forward(self, x, takes_second):
            return self.second(x) if takes_second else self.first(x)

    def scenario(job):
        model = sharded(job, Routed())
        if path == "no loss":
            return refusal(first_batch_of(job).backward, lambda x: None if job.rank else error(model(x, 0)))
        return refusal(first_batch_of(job).backward, lambda x: error(model(x, job.rank)))

    assert all("FSDP2 cannot take another path on each rank" in text for text in run(scenario))


@can_go_on
def test_what_fsdp2_cannot_do_is_refused_by_name():
    def scenario(job):
        model = sharded(job, net())
        optimizer = sgd(model)

        def refused(function=lambda x: error(model(x)), **options):
            return refusal(first_batch_of(job, **options).backward, function)

        assert "with bitwise=True" in refused(bitwise=True)
        assert "with balance=True" in refused(balance=True)
        assert 'with parts="auto"' in refused(parts="auto")
        assert "a backward() inside" in refused(lambda x: error(model(x)).backward())
        assert "step() ran inside" in refused(lambda x: optimizer.step())
        assert "wrote to .grad" in refused(lambda x: model.zero_grad() or error(model(x)))
        return refused()

    assert run(scenario) == ["", ""]


@pytest.mark.devices("cpu")
def test_the_script_also_runs_with_no_launcher(in_a_folder):
    def fitted(wrap):
        instep.init(seed=0)
        batches, model = instep.Batches(ROWS, 16, parts=3), wrap(net())
        fit(model, batches, lambda batch: batch.backward(lambda x: error(model(x))))
        instep.save("run.pt", model=model, batches=batches)
        return torch.load("run.pt")["model"]

    torch.testing.assert_close(alone(lambda _: fitted(fully_shard)), alone(lambda _: fitted(instep.replicate)))


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


@pytest.mark.quick(2)
@pytest.mark.parametrize("way", ["checkpointed", "kept gathered", "held back", "scaled", "own method", "compiled"])
def test_with_the_options_of_fsdp2(way):
    def scenario(job):
        model = Checkpointed(*net()) if way == "checkpointed" else net()
        model.encode = types.MethodType(lambda self, x: self[2](self[0](x)), model)
        if way == "compiled":
            model[0].compile(backend="aot_eager")
        sharded(job, model, reshard_after_forward=way != "kept gathered")
        call, optimizer, scale = model.encode if way == "own method" else model, sgd(model), 1
        if way == "own method" and not job.is_reference:
            register_fsdp_forward_method(model, "encode")
            call = model.encode
        options = {"scaler": types.SimpleNamespace(scale=lambda loss: 8 * loss)} if way == "scaled" else {}
        if job.is_reference and options:
            options, scale = {}, 8
        for index, batch in enumerate(batches_of(job, rows=37, parts=5)):
            if way == "held back" and not job.is_reference:
                model.set_requires_gradient_sync(index % 2 == 1)
            batch.backward(lambda x: scale * error(call(x)), **options)
            if index % 2:
                optimizer.step(), optimizer.zero_grad()
        return whole(model.state_dict())

    assert_matches_one_process(scenario, 3)


@pytest.mark.parametrize("holds_back", [False, True])
def test_a_part_with_no_tokens_and_a_graph_from_outside_the_parts(holds_back):
    def scenario(job):
        encoder, head, marked = sharded(job, net()), job.replicate(net()), data(0, 0, 25, 3)[12:15, 0] + 1

        def tokens(x):
            return ~torch.isin(x[:, 0].cpu(), marked.cpu())

        def loss_of(x):
            mask = tokens(x).to(x.device)
            return (head(encoder(x * scale)).square().sum(1) * mask).sum() / mask.sum()  # NaN in one part

        for index, batch in enumerate(batches_of(job, rows=24, parts=4, count=lambda x: tokens(x).sum())):
            scale = head[0].bias.exp()
            if job.is_reference:
                loss_of(batch.whole).backward()
            else:
                encoder.set_requires_gradient_sync(index == 1 or not holds_back)
                batch.backward(loss_of)
        return whole([grads(encoder), grads(head)])

    assert_matches_one_process(scenario, 3)


@can_go_on
def test_ways_in_which_fsdp2_would_lose_gradients_are_refused():
    def scenario(job):
        model, batch = sharded(job, Reentrant(*net())), first_batch_of(job)
        assert "in inputs=" in refusal(batch.backward, lambda x: error(model(x)), inputs=model.parameters())
        return refusal(error(batch.map(model)).backward)

    class Reentrant(nn.Sequential):
        def forward(self, x):
            return checkpoint(self[2], self[0](x), use_reentrant=True)

    assert all("Pass use_reentrant=False" in text for text in run(scenario))

"""`batch.backward` gives every rank the loss and gradients of one process, also when a rank has no part."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch import nn

import instep
from instep._engine.group import ReplicaGroup
from support import platforms
from support.in_parts import batches_of, like_plain_pytorch, trained
from support.models import linear_and_norm, linear_layers
from support.ranks import assert_matches_one_process, error, grads, net, run, sgd


@like_plain_pytorch
def test_the_gradient_and_the_loss_are_the_whole_batchs(job):
    def step(model, batch):
        if job.is_reference:
            (loss := error(model(batch.whole))).backward()
        else:
            loss = batch.backward(lambda x: error(model(x)))
            assert not loss.requires_grad
        return loss

    return trained(job, step)


@like_plain_pytorch
def test_a_sum_with_outputs(job):
    def step(model, batch):
        def summed(x):
            return (output := model(x)).square().sum() / 9, {"output": output, "rows": list(x)}

        loss, more = summed(batch.whole) if job.is_reference else batch.backward(summed, reduction="sum")
        loss.backward() if job.is_reference else None
        assert job.is_reference or not more["output"].requires_grad
        return loss, more

    return trained(job, step)


@like_plain_pytorch
def test_parts_that_are_left_out_or_reach_other_models(job):
    heads = nn.ModuleList(job.replicate(net()) for _ in range(3))

    def step(_, batch):
        loss = batch.backward(lambda x: None if (kind := int(100 * x[0, 0].abs()) % 4) == 3 else error(heads[kind](x)))
        seen = {name: gradient.clone() for name, gradient in grads(heads).items() if gradient is not None}
        nn.utils.clip_grad_norm_(heads.parameters(), 0.1)
        return loss, seen

    return trained(job, step, heads, rows=73, parts=6)


@like_plain_pytorch
def test_a_count_with_parts_that_have_no_tokens(job):
    def step(model, batch):
        def mean(x):
            return model(x)[x > 2].square().sum() / (x > 2).sum()

        if not job.is_reference:
            return batch.backward(mean)
        (loss := mean(batch.whole)).backward()
        return loss

    return trained(job, step, rows=36, parts=12, count=lambda x: (x > 2).sum())


@like_plain_pytorch
def test_inputs_that_come_from_a_generator(job):
    def step(model, batch):
        inputs = model[2].parameters()
        batch.backward(lambda x: error(model(x)), inputs=list(inputs) if job.is_reference else inputs)
        return [each.grad is None for each in model.parameters()]

    return trained(job, step)


@pytest.mark.devices("cpu", "cuda")
@pytest.mark.parametrize("is_passed", [True, False])
def test_a_loss_scaler_on_a_rank_that_has_never_had_a_part(is_passed, transport):
    def scenario(job):
        model, scaler = job.replicate(net()), torch.amp.GradScaler(torch.get_default_device().type, growth_interval=1)
        optimizer, losses = sgd(model), []
        for batch in batches_of(job, parts=2):
            optimizer.zero_grad()
            if is_passed and not job.is_reference:
                losses.append(batch.backward(lambda x: error(model(x)), scaler=scaler))
            else:
                losses.append(batch.backward(lambda x: scaler.scale(error(model(x)))) / scaler.get_scale())
            scaler.step(optimizer)
            scaler.update()
        return [list(model.parameters()), losses, scaler.get_scale()]

    assert_matches_one_process(scenario, 3)


@pytest.mark.parametrize("syncs", [True, False])
def test_accumulation_over_batches_under_a_sharded_optimizer(syncs, transport):
    def scenario(job):
        model = job.replicate(net())
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        optimizer = optimizer if job.is_reference else instep.shard(optimizer)
        for index, batch in enumerate(batches_of(job, rows=37)):
            with contextlib.nullcontext() if syncs else job.no_sync():
                batch.backward(lambda x: error(model(x)))
            if index % 2:
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                optimizer.step()
                optimizer.zero_grad()
        return model

    assert_matches_one_process(scenario, 3)


@pytest.mark.devices("cpu")
def test_a_compiled_function(group_transport):
    def scenario(job):
        model, graphs = job.replicate(nn.Sequential(nn.Conv1d(1, 2, 1), nn.BatchNorm1d(2))), []

        def compiled(function):
            backend = torch._dynamo.lookup_backend("aot_eager")
            return torch.compile(function, backend=lambda *graph: graphs.append(None) or backend(*graph))

        loss_of = compiled(lambda x: error(model(x[:, None])))

        def step(_, batch):
            batch.backward(loss_of)
            assert graphs or not job.rank

        trained(job, step, model)
        return model.state_dict()

    assert_matches_one_process(scenario)


@pytest.mark.devices("cpu")
def test_the_whole_call_may_stand_under_autocast():
    def scenario(job):
        model = job.replicate(net().float())
        for batch in batches_of(job, rows=12):
            with torch.autocast("cpu"):
                inside = batch.backward(lambda x: model(x.float()).mean())
            under, _ = {name: gradient.clone() for name, gradient in grads(model).items()}, model.zero_grad()
            batch.backward(torch.autocast("cpu")(lambda x: model(x.float()).mean()))
        torch.testing.assert_close(under, grads(model), rtol=0, atol=0)
        return inside.dtype

    assert run(scenario) == [torch.bfloat16] * 2


def test_the_last_part_overlaps_with_the_sync(group_transport):
    def scenario(job):
        model = instep.replicate(linear_layers(8), bucket_cap_mb=1e-4)
        trained(job, lambda _, batch: batch.backward(lambda x: error(model(x))), model, rows=120)
        own = instep.stats().ranks[job.rank]
        return own.overlapped, own.bytes_sent / sum(each.nbytes for each in model.parameters())

    assert all(overlapped > 0.5 and models_sent == 10 for overlapped, models_sent in run(scenario))


@pytest.mark.devices("sim", "cuda")
def test_the_host_does_not_wait_for_the_device():
    def scenario(job):
        model = linear_and_norm()
        model.register_buffer("seen", torch.zeros(()))
        optimizer = sgd(instep.replicate(model, buffers={"seen": "sum"}))

        def loss_of(x):
            model.seen += len(x)
            return error(output := model(x)), output

        for batch in batches_of(job, rows=160, size=8, parts=2):
            with platforms.current.counting_host_waits() as waits:
                optimizer.zero_grad()
                batch.backward(loss_of)
                batch.map(model).square().mean().backward()
                optimizer.step()
            assert batch.index < 10 or not waits

    run(scenario, 3)


@like_plain_pytorch
def test_a_model_on_another_process_group_with_the_same_ranks(job):
    first = job.replicate(nn.Linear(3, 3))
    second = job.replicate(nn.Linear(3, 3), **({} if job.is_reference else {"process_group": dist.new_group()}))
    model = nn.Sequential(first, second)
    return trained(job, lambda _, batch: (batch.backward(lambda x: error(model(x))), second.bias.grad + 0), model)


@pytest.mark.devices("cpu")
def test_a_steady_step_exchanges_headers_twice(transport):
    def scenario(job):
        model, exchange, calls = (
            job.replicate(linear_and_norm()),
            ReplicaGroup._all_reduce,
            [],
        )
        ReplicaGroup._all_reduce = lambda *arguments: calls.append(1) or exchange(*arguments)

        def step(_, batch):
            count = len(calls)
            calls.clear()
            batch.backward(lambda x: error(model(x)))
            return count

        return trained(job, step, model, rows=72, parts=job.size + 1)[1][2:]

    assert run(scenario, 3) == [[2] * 4] * 3

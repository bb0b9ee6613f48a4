"""SyncBatchNorm on many ranks is BatchNorm on the whole batch."""

import copy
import time

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel as Stock

import instep
from instep._engine.runtime import runtime
from support.ranks import assert_raised, assert_same_bits, data, error, launch, run

convert = instep.SyncBatchNorm.convert_sync_batchnorm
BATCHES = [(5,), (3, 4), (4, 0, 1), (1, 1, 0, 6)]


def assert_like_one_batch(batches, make, shape=(3,), prepare=lambda x: x, loss=lambda y, x: y.sin().sum(), wrap=None):
    def scenario(job):
        model, seen = make(), []
        call = model if job.is_reference else (wrap or (lambda m: instep.replicate(convert(m))))(model)
        for step in range(3):
            x = prepare(torch.cat([data(r, step, batches[r], *shape) for r in job.ranks])).requires_grad_()
            output = call(x)
            (loss(output, x) / len(job.ranks)).backward()
            seen.append((output.detach(), x.grad * len(job.ranks)))
        state = getattr(call, "module", call)
        return seen, [p.grad for p in state.parameters()], state.state_dict(), state.eval()(data(0, 9, 2, *shape))

    *ranks, whole = run(scenario, len(batches), reference=True)
    for step, expected in enumerate(whole[0]):
        torch.testing.assert_close(
            [torch.cat(parts) for parts in zip(*(r[0][step] for r in ranks), strict=True)], expected
        )
    for result in ranks:
        assert_same_bits(result[1:], ranks[0][1:])
        torch.testing.assert_close(result[1:], whole[1:])


def layers(**options):
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4, **options), nn.Linear(4, 2), nn.BatchNorm1d(2, **options))


@pytest.mark.parametrize("batches", BATCHES)
def test_unequal_and_empty_batches(transport, batches):
    assert_like_one_batch(batches, layers)


@pytest.mark.parametrize("options", [{"affine": False}, {"momentum": None}, {"track_running_stats": False}])
def test_torchs_options(options):
    assert_like_one_batch((3, 4), lambda: layers(**options))


def test_images_in_channels_last():
    make = lambda: nn.Sequential(nn.Conv2d(3, 4, 2), nn.BatchNorm2d(4))  # noqa: E731
    assert_like_one_batch((2, 0, 1), make, (3, 4, 5), lambda x: x.contiguous(memory_format=torch.channels_last))


def test_a_gradient_penalty(transport):
    def penalty(y, x):
        return torch.autograd.grad(y.sin().sum(), x, create_graph=True)[0].square().sum()

    assert_like_one_batch((3, 4), layers, loss=penalty)


@pytest.mark.devices("cpu", "cuda")  # the simulator lacks the kernels of torch's layer
def test_under_stock_ddp_and_torchs_layer_under_the_patch():
    def patched(model):
        instep.patch()
        return nn.parallel.DistributedDataParallel(nn.SyncBatchNorm.convert_sync_batchnorm(model))

    assert_like_one_batch((3, 4), layers, wrap=lambda model: Stock(convert(model)))
    assert_like_one_batch((3, 4), layers, wrap=patched)


@pytest.mark.parametrize(
    ("dtype", "offset", "tolerance"),
    [(torch.float32, 1e4, 5e-3), (torch.float16, 300, 5e-3), (torch.bfloat16, 30, 3e-2)],
)
def test_large_means_and_half_precision(dtype, offset, tolerance):
    batches = [(data(rank, 0, 500, 3) + offset + rank).to(dtype) for rank in range(2)]

    outputs = run(
        lambda job: instep.SyncBatchNorm(3, dtype=torch.float32)(batches[job.rank].to(torch.get_default_device()))
    )
    exact = nn.functional.batch_norm(torch.cat(batches).double(), None, None, training=True)
    assert outputs[0].dtype == dtype
    torch.testing.assert_close(torch.cat(outputs).double(), exact, rtol=0, atol=tolerance)


@pytest.mark.devices("cpu")
def test_one_collective_each_way_and_none_in_eval(group_transport):
    def scenario(job):
        layer, x = instep.SyncBatchNorm(3), data(job.rank, 0).requires_grad_()
        error(layer(x)).backward()
        waiter, counts = runtime.groups[0].link.waiter, []
        for action in (
            lambda: counts.append(layer(x)),
            lambda: error(counts.pop(0)).backward(),
            lambda: layer.eval()(x),
        ):
            before = waiter.monitor.started["waits"]
            action()
            counts.append(waiter.monitor.started["waits"] - before)
        return counts

    assert run(scenario) == [[1, 1, 0]] * 2


@pytest.mark.devices("cpu")
def test_conversion_keeps_tensors_keys_and_mode():
    model = layers().eval()
    keys, weight = list(model.state_dict()), model[1].weight
    model = copy.copy(convert(model))
    assert isinstance(model[1], instep.SyncBatchNorm) and model[1].weight is weight and not model[1].training
    assert list(model.state_dict()) == keys


def test_a_rank_that_is_elsewhere_is_named(transport):
    def skips(job):
        model = instep.replicate(convert(layers()))
        return instep.skip() if job.rank else model(data(0, 0))

    def sleeps(job):
        instep.release(instep.replicate(layers()))  # NCCL can take more than a second to connect
        model = instep.replicate(convert(layers()), timeout=1)
        time.sleep(60 * job.rank)
        model(data(0, 0))

    assert_raised(launch(skips), instep.MismatchError, "SyncBatchNorm(4) 1", "instep.skip", "empty batch")
    assert_raised(launch(sleeps, absent=[1])[:1], instep.StallError, "rank 1", "sleeps")

"""Torch's communication hooks work on the drop-in as they do on stock DDP."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, post_localSGD_hook, powerSGD_hook
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.optim import PostLocalSGDOptimizer

from support.dropin import assert_like_stock, wrapped
from support.ranks import (
    assert_same_bits,
    data,
    error,
    net,
    run,
    sgd,
)

HOOKS = {
    "allreduce": lambda: (None, default_hooks.allreduce_hook),
    "fp16": lambda: (None, default_hooks.fp16_compress_hook),
    "powersgd": lambda: (
        powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=1),
        powerSGD_hook.powerSGD_hook,
    ),
}


@pytest.mark.parametrize("name", HOOKS)
def test_torchs_hooks_give_stock_weights(transport, name):
    def scenario(job, kind):
        ddp = wrapped(job, nn.Linear(3, 16), kind)
        ddp.register_comm_hook(*HOOKS[name]())
        return job.train(ddp, steps=6)

    assert_same_bits(*assert_like_stock(scenario, tolerance=1e-9))


def test_bf16_hook_rounds_the_mean():
    def scenario(job):
        model = net()
        ddp = wrapped(job, model)
        if not job.is_reference:
            ddp.register_comm_hook(None, default_hooks.bf16_compress_hook)
        job.mean(lambda r: error(ddp(data(r, 0)))).backward()
        return model[0].weight.grad

    first, second, exact = run(scenario, reference=True)
    assert_same_bits([first, first], [second, first.bfloat16().double()])
    torch.testing.assert_close(first, exact, rtol=0.02, atol=0.002)


def test_post_local_sgd_lets_replicas_differ_without_a_warning():
    def scenario(job, kind):
        ddp = wrapped(job, net(), kind)
        own, _ = dist.new_subgroups(1)
        ddp.register_comm_hook(
            post_localSGD_hook.PostLocalSGDState(None, own, 3), post_localSGD_hook.post_localSGD_hook
        )
        return job.train(ddp, steps=107, optimizer=PostLocalSGDOptimizer(sgd(ddp), PeriodicModelAverager(5, 3)))

    first, second = assert_like_stock(scenario, tolerance=1e-9)
    assert not torch.equal(first["module.0.weight"], second["module.0.weight"])

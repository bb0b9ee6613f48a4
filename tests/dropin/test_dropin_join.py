"""The drop-in's `join`, for ranks with uneven inputs, behaves as stock DDP's does."""

import contextlib
import copy

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.distributed.optim import ZeroRedundancyOptimizer

import instep
from instep import DistributedDataParallel as DropIn
from support.dropin import assert_like_stock, wrapped
from support.ranks import (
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


@pytest.mark.parametrize("by_initial_size", [True, False])
def test_join_gives_stock_weights(transport, by_initial_size):
    def scenario(job, kind):
        ddp = wrapped(job, nn.Sequential(net(), nn.BatchNorm1d(3)), kind)
        optimizer = torch.optim.SGD(ddp.parameters(), 0.1)
        for epoch in range(2):
            with ddp.join(divide_by_initial_world_size=by_initial_size):
                for step in range((2, 5, 0)[(job.rank + epoch) % 3]):
                    optimizer.zero_grad()
                    with ddp.no_sync():
                        error(ddp(data(job.rank, 50 + step))).backward()
                    error(ddp(data(job.rank, step))).backward()
                    optimizer.step()
        return ddp

    assert_like_stock(scenario, 3)


@like_one_process
def test_join_aligns_optimizer_state_and_serves_custom_methods(job):
    model = net()
    ddp, optimizer = wrapped(job, model), torch.optim.Adam(model.parameters(), 0.05)
    with contextlib.nullcontext() if job.is_reference else ddp.join():
        for step in range(3 * max(job.ranks)):
            optimizer.zero_grad()
            job.mean(lambda r: error(model.forward(data(r, step))) if step < 3 * r else 0).backward()
            optimizer.step()
    job.train(ddp, optimizer=optimizer)
    return model


@pytest.mark.parametrize("fewest", [0, 1])
def test_join_aligns_the_loss_scale(fewest):
    def scenario(job):
        ddp = DropIn(net().float())
        optimizer, scaler = sgd(ddp), torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=1)
        with ddp.join():
            for step in range(fewest + 2 * job.rank):
                optimizer.zero_grad()
                scaler.scale(error(ddp(data(job.rank, step).float()))).backward()
                scaler.step(optimizer)
                scaler.update()
        return scaler.get_scale()

    assert run(scenario) == [16 * 2**fewest] * 2


def test_an_extra_backward_under_join_is_refused_before_the_step():
    def scenario(job):
        ddp = DropIn(net())
        before = copy.deepcopy(ddp.state_dict())
        with pytest.raises(instep.MismatchError), ddp.join():
            if job.rank == 1:
                error(ddp(data(1, 9))).backward()
            job.train(ddp, steps=job.rank)
        assert_same_bits(ddp.state_dict(), before)

    run(scenario, 3)


def test_join_can_throw_or_be_off():
    def scenario(job):
        ddp = DropIn(net())
        with ddp.join(enable=False):
            job.train(ddp)
        with ddp.join(throw_on_early_termination=True):
            job.train(ddp, steps=2 + job.rank)

    assert_raised(launch(scenario), RuntimeError, "exhausted")


def test_torchs_join_with_a_sharded_optimizer():
    def scenario(job, kind):
        ddp = wrapped(job, net(), kind)
        optimizer = ZeroRedundancyOptimizer(ddp.parameters(), torch.optim.Adam, lr=0.05)
        with Join([ddp, optimizer]):
            job.train(ddp, steps=2 + 3 * job.rank, optimizer=optimizer)
        return ddp

    assert_like_stock(scenario)

"""The drop-in's buffers are, on every rank and at every moment, what stock DDP's are."""

import contextlib
import copy
import random

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as Stock

import instep
from instep import DistributedDataParallel as DropIn
from support.ranks import assert_same_bits, data, error, run, sgd


class Scaled(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        self.norm = nn.BatchNorm1d(3)
        self.register_buffer("scale", torch.ones(()))
        self.register_buffer("cache", torch.ones(()), persistent=False)
        self.register_buffer("level", torch.zeros(3))
        self.register_buffer("large", torch.ones(20_000))

    def forward(self, x):
        if self.training:
            self.level += x.mean(0) / 10
        return self.norm(super().forward(x)) * (self.scale * self.cache * self.large[0]) + self.level


def random_script(job, kind, seed):
    draw, ddp, seen = random.Random(seed), kind(model := Scaled()), []
    optimizer = sgd(model)
    for step in range(12):
        optimizer.zero_grad()
        for is_local in draw.choice([[False], [False], [True, False]]):
            with ddp.no_sync() if is_local else contextlib.nullcontext():
                error(ddp(data(job.rank, step))).backward()
        seen.append({name: buffer.clone() for name, buffer in model.named_buffers()})
        optimizer.step()
        if draw.random() < 0.3:
            dist.all_reduce(model.level)
        name, setter = draw.choice(["scale", "cache", "large"]), draw.randrange(job.size)
        if draw.random() < 0.4:
            with torch.no_grad():
                seen += [ddp.eval()(data(job.rank, 99 + turn)) for turn in range(2)]
            ddp.train()
        elif job.rank == setter:
            value = torch.full_like(getattr(model, name), 1 + step / 10)
            getattr(model, name).data.copy_(value) if step % 2 else setattr(model, name, value)
    return seen, list(model.parameters())


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.quick(1)
def test_random_scripts_get_what_stock_gives(size, transport):
    ours, stock = (run(lambda job: [random_script(job, kind, n) for n in range(6)], size) for kind in (DropIn, Stock))
    torch.testing.assert_close(ours, stock, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("evaluator", [0, 1])
def test_one_rank_evaluates_while_the_others_wait_at_a_barrier(evaluator, transport):
    def scenario(job):
        ddp = DropIn(Scaled())
        for _ in range(3):
            job.train(ddp.train(), steps=2)
            with torch.inference_mode():
                ddp.eval()(data(0, 9)) if job.rank == evaluator else None
            dist.barrier()
        instep.verify(job.train(ddp.train()))

    run(scenario)


def test_a_script_that_never_calls_the_wrapper_keeps_its_buffers_equal():
    assert_same_bits(*run(lambda job: job.train((_ := DropIn(Scaled())).module).state_dict()))


@pytest.mark.parametrize("before", ["update_bn", "update_bn and sync", "load"])
def test_an_evaluation_after_buffers_were_set(before):
    def scenario(job):
        ddp = job.train(DropIn(Scaled()))
        if before.startswith("update_bn") and job.rank == 0:
            torch.optim.swa_utils.update_bn([data(0, 7), data(0, 8)], ddp.module)
        instep.sync(ddp) if before.endswith("sync") else None
        ddp.load_state_dict(copy.deepcopy(ddp.state_dict())) if before == "load" else None
        is_told, found = before == "update_bn" and job.rank == 0, ddp.module.norm.running_mean.clone()
        with pytest.warns(instep.InstepWarning, match="running_mean") if is_told else contextlib.nullcontext():
            torch.no_grad()(ddp.eval())(data(job.rank, 0))
        assert job.rank or torch.equal(ddp.module.norm.running_mean, found)

    run(scenario)

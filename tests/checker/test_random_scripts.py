"""Whatever else a script does to its gradients, a right average is clean, and a wrong one never passes in silence."""

import contextlib
import random

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

from support.checking import check
from support.ranks import data, error, sgd


def script(seed, size, fault):
    draw, rank = random.Random(seed), dist.get_rank()
    width, dtype = draw.choice([1, 4, 150]), draw.choice([torch.float32, torch.float64])
    # A sum that is divided by as many batches as there are ranks is a right mean of their sum.
    passes = draw.choice([count for count in range(1, 5) if (count, fault) != (size, 1)])
    model = nn.Sequential(nn.Linear(3, width), nn.Tanh(), nn.Linear(width, width)).to(dtype)
    uses_ddp, divides_loss, clips, keeps_zeros, scales = (draw.random() < 0.5 for _ in range(5))
    call, optimizer = DDP(model) if uses_ddp else model, sgd(model)
    scaler = torch.amp.GradScaler("cpu", enabled=scales)
    for step in range(5):
        optimizer.zero_grad(set_to_none=not keeps_zeros)
        for micro in range(passes):
            with call.no_sync() if uses_ddp and micro < passes - 1 and seed % 2 else contextlib.nullcontext():
                loss = error(call(data(rank, step * passes + micro).to(dtype)))
                scaler.scale(loss / passes if divides_loss else loss).backward()
        for parameter in model.parameters():
            if not uses_ddp:
                dist.all_reduce(parameter.grad.div_(size))
            parameter.grad *= size**fault / (1 if divides_loss else passes)
        if clips:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        scaler.step(optimizer)
        scaler.update()


@pytest.mark.parametrize("fault", [0, 1, -1], ids=["right", "summed", "divided twice"])
@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 40))])
@pytest.mark.quick(6)
def test_a_random_script(seed, fault):
    size = 2 + (seed % 3 == 0)
    status, result = check(lambda: script(seed, size, fault), size=size)
    if not fault:
        assert status == 0 and len(result["evidence"]["averaged"]) == 4, result
    else:
        assert {one["code"] for one in result["findings"] + result["notes"]} == {"wrong-average"}, result

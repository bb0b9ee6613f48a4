"""A long run leaks no memory, threads or file descriptors."""

import gc
import random

import psutil
import pytest
import torch
from torch import nn

import instep
from support.ranks import data, error, net, run


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_20000_steps_leave_memory_threads_and_descriptors_flat(transport):
    def scenario(job):
        choices, process, snapshots = random.Random(0), psutil.Process(), []
        backbone = job.replicate(net(64))
        for step in range(20_000):
            if step % 50 == 0:
                head = nn.Sequential(net(choices.randint(8, 512)), nn.BatchNorm1d(3))
                head.cycle = [head] * (step % 100)
                model = instep.replicate(nn.Sequential(backbone, head), bucket_cap_mb=0.002)
            if step % 10 == 0:
                head[0] = net(choices.randint(8, 512))
                optimizer = torch.optim.Adam(model.parameters())
            optimizer.zero_grad()
            error((model if (step + job.rank) % 7 else head)(data(job.rank, step))).backward()
            optimizer.step()
            if step % 4000 == 3999:
                gc.collect()
                snapshots.append((process.memory_info().rss / 2**20, process.num_threads(), process.num_fds()))
        instep.verify(model)
        return snapshots

    for (first_mb, *first_counts), *_, (last_mb, *last_counts) in run(scenario, limit=850):
        print(f"{transport}: {first_mb:.1f} MB to {last_mb:.1f} MB; threads and descriptors {last_counts}")
        assert last_counts == first_counts and last_mb < first_mb + 4

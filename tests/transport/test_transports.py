"""The transports by themselves, at the sizes where their boxes and packs begin and end."""

import os
import random
import sys

import pytest
import torch
import torch.distributed as dist

from instep._transport.connect import connect
from instep._transport.shm.window import box_bytes
from support.ranks import assert_same_bits, run

CPU = torch.device("cpu")


def values(rank, iteration, lengths, dtype):
    generator = torch.Generator().manual_seed(97 * iteration + rank)
    return [torch.randn(length, dtype=dtype, generator=generator) for length in lengths]


@pytest.mark.parametrize("size", [2, 3])
def test_means_of_any_length_between_other_exchanges(transport, size):
    def scenario(job):
        connected, draw, means = connect(dist.group.WORLD, 30), random.Random(size), []
        for iteration, dtype in enumerate([torch.float32, torch.float64, torch.bfloat16, torch.complex64] * 2):
            box = box_bytes(size) // dtype.itemsize
            edges = [0, 1, 2, 3, box // 8 - 1, box // 8, box, box + 1, 2 * box, 2 * box + 1]
            lengths = edges[iteration // 4 :: 2] + [draw.randrange(box // 8)] * 20
            tensors = values(job.rank, iteration, lengths, dtype)
            connected.data.prepare_all_reduce([tensor.shape for tensor in tensors], dtype, CPU)(tensors, job.size)
            everyone = [values(rank, iteration, lengths, dtype) for rank in range(size)]
            expected = [torch.stack(column).mean(0) for column in zip(*everyone, strict=True)]
            tolerance = 8 * torch.finfo(dtype).eps
            torch.testing.assert_close(tensors, expected, rtol=tolerance, atol=tolerance)
            for _ in range(draw.randrange(3)):  # each switches the outboxes
                assert connected.control.all_reduce_or(1 << job.rank, size) == (1 << size) - 1
            means.append(torch.cat(tensors))
        return means

    first, *others = run(scenario, size)
    for other in others:
        assert_same_bits(other, first)


@pytest.mark.parametrize("size", [2, 3])
def test_extreme_values_give_all_ranks_the_same_bits(transport, size):
    largest, smallest = torch.finfo(torch.float32).max * 0.9, 2.0**-149

    def scenario(job):
        own = [largest, smallest * (job.rank + 1), [torch.inf, 1, 1][job.rank], [1, -torch.inf, torch.inf][job.rank]]
        tensor = torch.tensor(own * 10_001, dtype=torch.float32)
        connect(dist.group.WORLD, 30).data.prepare_all_reduce([tensor.shape], tensor.dtype, CPU)([tensor], job.size)
        return tensor.view(-1, 4)

    first, *others = run(scenario, size)
    for other in others:
        assert_same_bits(other, first)
    expected = torch.tensor([largest, smallest * (size + 1) / 2, torch.inf, -torch.inf if size == 2 else torch.nan])
    torch.testing.assert_close(first, expected.expand_as(first), rtol=1e-6, atol=2 * smallest, equal_nan=True)


@pytest.mark.skipif(sys.platform != "linux", reason="scheduling policies are Linux's")
def test_only_the_transports_own_threads_get_the_batch_policy(group_transport):
    def policies():
        return {int(thread): os.sched_getscheduler(int(thread)) for thread in os.listdir("/proc/self/task")}

    def scenario(job):
        before = policies()
        connected = connect(dist.group.WORLD, 30)
        after = policies()
        assert all(after[thread] == policy for thread, policy in before.items())
        assert connected.control.all_reduce_or(1 << job.rank, 2) == 3
        try:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        except OSError:
            return None
        return os.SCHED_BATCH in after.values()

    if (found := run(scenario)) == [None, None]:
        pytest.skip("this system has no batch policy")
    assert found == [True, True]

"""Whatever copies state between ranks does so in place, and leaves them with one count of steps."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.optim.optimizer import register_optimizer_step_pre_hook

import instep
from support.ranks import assert_matches_one_process, data, error, net, run, sgd


@pytest.mark.devices("cpu", "cuda")
@pytest.mark.parametrize("has_state", [True, False])
def test_sync_keeps_the_strides_that_a_fused_optimizer_relies_on(transport, has_state):
    def scenario(job):
        model = job.replicate(nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last))
        optimizer = torch.optim.Adam(model.parameters(), 0.01, fused=True)

        def loss_of(rank, step):
            return error(model(data(rank, step, 2, 3, 5, 5)))

        job.train(model, loss_of, optimizer=optimizer)
        if not job.is_reference:
            if job.rank == 1 and not has_state:
                optimizer.state.clear()
            instep.sync(model, optimizer)
        return job.train(model, loss_of, optimizer=optimizer)

    assert_matches_one_process(scenario)


def test_sync_keeps_a_learning_rate_that_is_a_tensor(transport):
    def scenario(job):
        model, rate = job.replicate(net()), torch.tensor(0.1, device="cpu")
        optimizer = torch.optim.SGD([{"params": [each]} for each in model.parameters()], rate)
        if not job.is_reference:
            rate.fill_(0.1 + job.rank)
            instep.sync(model, optimizer)
        rate.mul_(0.5)
        return job.train(model, optimizer=optimizer)

    assert_matches_one_process(scenario)


def test_an_evaluation_after_join_sees_each_sample_once():
    def scenario(job):
        instep.init(seed=1)
        model = instep.DistributedDataParallel(net())
        with model.join():
            job.train(model, steps=2 + 3 * job.rank)
        return sorted(
            int(each) for batch in instep.Batches(range(20), 4, shuffle=True) for each in batch.map(torch.clone)
        )

    assert run(scenario) == [list(range(20))] * 2


@pytest.mark.parametrize("skips", [False, True])
def test_a_hook_runs_once_in_a_backward_while_a_rank_has_no_part(skips):
    def scenario(job):
        model, calls, counts = instep.DistributedDataParallel(net()), [], []
        model.register_comm_hook(None, lambda _, bucket: calls.append(1) or default_hooks.allreduce_hook(None, bucket))
        optimizer = sgd(model)
        with torch.device("cpu"):
            batches = list(instep.Batches(data(0, 0, 13, 3).cpu(), 4))
        for batch in batches:
            optimizer.zero_grad()
            batch.backward(
                lambda x: None if skips and batch.size == 1 else error(model(x.to(torch.get_default_device())))
            )
            optimizer.step()
            counts.append(len(calls))
        dist.barrier()
        return counts

    assert run(scenario) == [[1, 2, 3, 3 if skips else 4]] * 2  # if the only part is skipped, no backward runs


def test_a_later_global_hook_that_edits_gradients_comes_before_the_commit(transport):
    def scenario(job):
        model = job.replicate(net())

        def add_own_term(*_):
            model[0].bias.grad += job.mean(lambda rank: torch.tensor(float(rank)))

        register_optimizer_step_pre_hook(add_own_term)
        return job.train(model)

    assert_matches_one_process(scenario)

"""`global_mean` makes a job's loss that of one process."""

import pytest
import torch

import instep
from instep._engine.runtime import runtime
from support.control_traffic import traffic_of
from support.ranks import assert_matches_one_process, data, net, run, sgd


@pytest.mark.quick(5)
@pytest.mark.parametrize("counts", [(3,), (1, 6), (0, 2, 5), (4, 0, 0, 1)])
@pytest.mark.parametrize("empty_rank_runs_the_model", [True, False])
def test_global_mean_has_the_value_and_gradient_of_one_batch(transport, counts, empty_rank_runs_the_model):
    def scenario(job):
        model, losses = job.replicate(net()), []
        optimizer = sgd(model)
        for step in range(3):
            x = torch.cat([data(rank, step, counts[rank], 3) for rank in job.ranks])
            total = model(x).square().sum() if len(x) or empty_rank_runs_the_model else torch.zeros(())
            loss = total / len(x) if job.is_reference else instep.global_mean(total, torch.tensor(len(x)))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        return losses, model.state_dict()

    assert_matches_one_process(scenario, len(counts))


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("length", [3, 2000, 1_000_000])
def test_a_row_does_not_leave_the_header_larger(group_transport, length):
    def scenario(job):
        model, sizes = job.train(job.replicate(net())), []
        traffic = traffic_of(runtime.groups[0].control)
        for _ in range(2):
            before = traffic.nbytes
            job.train(model, steps=1)
            sizes.append(traffic.nbytes - before)
            for _ in range(2):
                assert (instep.global_mean(torch.full((length,), 1.0 + job.rank), 1) == 1.5).all()
            job.train(model, steps=8)
        return sizes

    for before, after in run(scenario):
        assert after == before > 0

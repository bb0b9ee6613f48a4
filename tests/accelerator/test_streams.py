"""Buckets wait for the streams that write their gradients, and the host waits for nothing."""

import contextlib

import pytest
import torch
from torch import nn

import instep
from instep._torch.gradient_streams import GradientStreams
from support import platforms
from support.ranks import assert_matches_one_process, data, error, net, run, sgd


def a_slow_branch_on_a_side_stream(job, skips_the_wait=False):
    """The branch's gradients come first on the host and last on the device, in one bucket with the others."""
    model = job.replicate(nn.ModuleList([net(), net()]))
    side = torch.Stream() if platforms.current.entered else None
    inputs = []  # if one were freed, the main stream could reuse its memory before the side stream has read it

    def loss_of(rank, step):
        inputs.append(x := data(rank, step))
        first = error(model[0](x))
        if side is None:
            return first + error(model[1](x))
        platforms.synchronise()
        with side:
            second = error(model[1](x))
        second.register_hook(lambda _: platforms.dawdle(150))
        platforms.synchronise()
        return first + second

    if skips_the_wait and not job.is_reference:
        GradientStreams.wait = lambda _: None
    return job.train(model, loss_of, 5)


def test_a_bucket_waits_for_a_slow_side_stream():
    assert_matches_one_process(a_slow_branch_on_a_side_stream)


def test_the_control_goes_wrong_without_that_wait():
    first, _, expected = run(lambda job: a_slow_branch_on_a_side_stream(job, skips_the_wait=True), reference=True)
    assert not torch.allclose(first["1.0.weight"], expected["1.0.weight"])
    torch.testing.assert_close(first["0.0.weight"], expected["0.0.weight"])


def test_training_wholly_on_a_side_stream_behind_a_slow_peer():
    def scenario(job):
        model = job.replicate(net(), bucket_cap_mb=1e-5)

        def loss_of(rank, step):
            platforms.dawdle(50 * rank)
            return error(model(data(rank, step)))

        platforms.synchronise()
        with torch.Stream() if platforms.current.entered else contextlib.nullcontext():
            job.train(model, loss_of, 6)
        platforms.synchronise()
        return model

    assert_matches_one_process(scenario)


@pytest.mark.parametrize(("edits", "most_waits"), [(False, 0), (True, 1)])
def test_the_host_waits_only_after_edits_and_then_once(edits, most_waits):
    if platforms.current.backend == "gloo":
        pytest.skip("Gloo itself waits")

    def scenario(job):
        models = nn.ModuleList(job.replicate(nn.Sequential(net(), instep.SyncBatchNorm(3))) for _ in range(3))
        optimizer, x, counts = sgd(models), data(job.rank, 0), []
        for _ in range(12):
            with platforms.current.counting_host_waits() as waits:
                optimizer.zero_grad()
                instep.global_mean(sum(error(model(x)) for model in models), torch.tensor(5, device="cpu")).backward()
                nn.utils.clip_grad_norm_(models.parameters(), 1.0)
                for parameter in models.parameters() if edits else ():
                    parameter.grad.div_(2)
                optimizer.step()
            counts.append(waits)
        return counts[4:]

    for counts in run(scenario):
        assert [len(waits) for waits in counts] == [most_waits] * 8, counts

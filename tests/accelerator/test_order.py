"""All ranks launch the same collectives in the same order, and none waits for a peer while it owes a launch."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch import nn

import instep
from support.platforms import synchronise
from support.ranks import assert_matches_one_process, assert_raised, data, error, launch, net, sgd

TINY_BUCKETS = {"bucket_cap_mb": 1e-5}


def synchronised(x):
    """In backward, the host waits here for the whole device."""
    x = x * 1
    x.register_hook(synchronise)
    return x


def parts():
    return nn.ModuleDict({"body": net(), "head": nn.Linear(3, 3), "extra": nn.Linear(3, 3)})


def heads(model, x, rank, step):
    """From step 4 on, rank 1 leaves out the head that comes first in backward."""
    loss = error(model.head(x))
    return loss if rank == 1 and step >= 4 else loss + error(model.extra(x))


@pytest.mark.quick(3)
@pytest.mark.parametrize("synchronises", [False, True])
@pytest.mark.parametrize("own_group", [False, True])
def test_sync_batch_norm_while_paths_differ(synchronises, own_group):
    def scenario(job):
        model = parts()
        group = dist.new_group([0, 1]) if own_group and not job.is_reference else None
        model.norm = nn.BatchNorm1d(3) if job.is_reference else instep.SyncBatchNorm(3, process_group=group)
        optimizer = sgd(job.replicate(model, **TINY_BUCKETS))
        for step in range(7):
            optimizer.zero_grad()
            x = model.norm(model.body(torch.cat([data(rank, step) for rank in job.ranks])))
            chunks = dict(zip(job.ranks, (synchronised(x) if synchronises else x).chunk(len(job.ranks)), strict=True))
            job.mean(lambda r: heads(model, chunks[r], r, step)).backward()
            optimizer.step()
        return model

    assert_matches_one_process(scenario, one_group=not own_group)


def test_a_global_mean_inside_backward_before_gradients_that_a_peer_has_sent():
    """The ranks run two models in opposite orders, so a bucket is launched before rank 1 has written it."""

    def scenario(job):
        models = job.replicate(nn.ModuleList([net(), net()]), **TINY_BUCKETS)

        def gather(gradient):
            instep.global_mean(gradient.sum(), 1) if not job.is_reference else None

        def loss_of(rank, step):
            first, second = models[:: -1 if rank and step >= 4 else 1]
            middle = first(data(rank, step))
            middle.register_hook(gather)
            return error(second(middle))

        optimizer = sgd(models)
        for step in range(8):
            optimizer.zero_grad(set_to_none=step % 2 == 0)
            job.mean(lambda r: loss_of(r, step)).backward()
            optimizer.step()
        return models

    assert_matches_one_process(scenario)


@pytest.mark.quick(2)
@pytest.mark.parametrize("size", [2, 3])
def test_the_device_is_synchronised_while_a_peer_leaves_out_a_head_skips_or_fails(transport, size):
    def scenario(job):
        model = job.replicate(parts(), **TINY_BUCKETS)
        optimizer = sgd(model)
        for step in range(9):
            optimizer.zero_grad()
            ranks = [rank for rank in job.ranks if (rank, step) != (1, 6)]
            losses = [heads(model, synchronised(model.body(data(rank, step))), rank, step) for rank in ranks]
            if step == 7:
                if job.rank == 1:
                    losses[0].register_hook(lambda _: 1 / 0)
                if not job.is_reference:
                    with pytest.raises(ZeroDivisionError if job.rank == 1 else instep.PeerError):
                        losses[0].backward()
                continue
            (sum(losses) / len(job.ranks)).backward() if losses else instep.skip()
            optimizer.step()
        return model

    assert_matches_one_process(scenario, size)


@pytest.mark.parametrize("through_the_wrapper", [True, False])
def test_the_device_is_synchronised_while_a_peer_is_idle_under_join(through_the_wrapper):
    def scenario(job):
        model = net()
        model[0].register_forward_hook(lambda module, inputs, output: synchronised(output))
        wrapper = model if job.is_reference else instep.DistributedDataParallel(model, **TINY_BUCKETS)
        call, optimizer = wrapper if through_the_wrapper else model, sgd(model)
        with contextlib.nullcontext() if job.is_reference else wrapper.join():
            for step in range(4 + 2 * max(job.ranks)):
                optimizer.zero_grad()
                job.mean(lambda r: error(call(data(r, step))) if step < 4 + 2 * r else 0).backward()
                optimizer.step()
        return model

    assert_matches_one_process(scenario)


def test_a_peer_at_another_point_is_named_although_the_device_is_synchronised():
    def scenario(job):
        model = job.train(job.replicate(net(), **TINY_BUCKETS))
        if job.rank == 1:
            instep.verify(model)
        error(model[2](synchronised(model[0](data(0, 0))))).backward()

    assert_raised(launch(scenario), instep.MismatchError, "instep.verify")


@pytest.mark.parametrize("through", ["argument", "variable"])
def test_without_overlap_the_users_own_collective_may_block_in_backward(through, monkeypatch):
    monkeypatch.setenv("INSTEP_OVERLAP", "0" if through == "variable" else "1")

    def scenario(job):
        model = job.replicate(parts(), overlap=through == "variable", **TINY_BUCKETS)

        def collect(_):
            if not job.is_reference:
                synchronise()
                dist.all_reduce(ones := torch.ones(3))
                assert ones.sum().item() == 3 * job.size

        def loss_of(rank, step):
            x = model.body(data(rank, step))
            x.register_hook(collect)
            return heads(model, x, rank, step)

        return job.train(model, loss_of, 7)

    assert_matches_one_process(scenario)

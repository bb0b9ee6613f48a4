"""Gradients are reduced during backward also through hooks, in a narrower dtype, and from a compiled graph."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.utils.checkpoint import checkpoint

import instep
from support import platforms
from support.models import linear_layers
from support.ranks import assert_matches_one_process, assert_same_bits, data, error, grads, net, run, sgd


def blocking(_, bucket):
    dist.all_reduce(bucket.buffer().div_(dist.get_world_size()))
    future = torch.futures.Future(devices=[] if bucket.buffer().is_cpu else [bucket.buffer().device])
    future.set_result(bucket.buffer())
    return future


def hooked(job, model, seen, hook=default_hooks.allreduce_hook, state=None):
    """Wrap the model with a communication hook and a bucket for each layer. `seen` gets the buckets' indices."""

    def recording(state, bucket):
        seen.append(bucket.index())
        assert [gradient.shape for gradient in bucket.gradients()] == [p.shape for p in bucket.parameters()]
        return hook(state, bucket)

    if not job.is_reference:
        cap = sum(parameter.nbytes for parameter in model[-1].parameters()) / 2**20
        model.wrapper = [instep.DistributedDataParallel(job.scramble(model), bucket_cap_mb=cap)]
        model.wrapper[0].register_comm_hook(state, recording)
    return model


def test_a_hook_runs_during_backward(transport):
    def scenario(job):
        model = hooked(job, linear_layers(4), seen := [], blocking)
        job.train(model, steps=3)
        x = data(job.rank, 0).requires_grad_() * 1
        x.register_hook(lambda _: seen.append("end"))
        error(model(x)).backward()
        return seen[-5:]

    assert run(scenario) == [[0, 1, 2, 3, "end"]] * 2


@pytest.mark.parametrize("hook", [default_hooks.allreduce_hook, blocking])
def test_a_hook_sees_each_bucket_once_whatever_the_ranks_do(transport, hook):
    def scenario(job):
        model, other = hooked(job, linear_layers(4), seen := [], hook), job.replicate(net())
        optimizer = sgd(model, other)

        def loss_of(rank, step):
            x = data(rank, step).requires_grad_()
            x.register_hook(platforms.synchronise)
            if step in (5, 12):
                return error(other(x))
            if step == 9:  # a gradient that comes again after its bucket was launched
                return error(checkpoint(model, checkpoint(model, x, use_reentrant=True), use_reentrant=True))
            return error(model[: 2 if (rank, step) == (1, 4) else 4](x)) * ((rank, step) != (0, 6))

        for step in range(14):
            optimizer.zero_grad()
            if step == 7:
                with job.no_sync():
                    job.mean(lambda rank: loss_of(rank, 20)).backward()
            instep.skip() if (job.rank, step) == (0, 6) else job.mean(lambda rank: loss_of(rank, step)).backward()
            optimizer.step()
            assert job.is_reference or seen == ([] if step in (5, 12) else [0, 1, 2, 3]), (step, seen)
            seen.clear()
        return nn.ModuleList([model, other])

    assert_matches_one_process(scenario, one_group=False)


def test_a_hook_gets_a_layer_that_is_unfrozen():
    def scenario(job):
        model = linear_layers(4)
        model[0].requires_grad_(False)
        job.train(hooked(job, model, seen := []))
        job.train(model.requires_grad_(True))
        assert job.is_reference or seen == [0, 1, 2] * 4 + [0, 1, 2, 3] * 4
        return model

    assert_matches_one_process(scenario)


@pytest.mark.devices("cpu", "cuda")
def test_powersgd_in_several_buckets_gives_the_same_with_and_without_overlap(monkeypatch):
    def scenario(job):
        state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=1)
        model = job.train(hooked(job, linear_layers(8), [], powerSGD_hook.powerSGD_hook, state), steps=12)
        return state.iter, dict(model.named_parameters())

    overlapped = run(scenario)
    monkeypatch.setenv("INSTEP_OVERLAP", "0")
    assert_same_bits(overlapped, run(scenario)[::-1])
    assert overlapped[0][0] == 12


@pytest.mark.devices("cpu")
def test_hooks_keep_out_of_a_backward_that_has_collectives_of_the_users():
    def scenario(job):
        model = hooked(job, linear_layers(4), seen := [])

        def loss_of(rank, step):
            hidden = model[0](data(rank, step))
            hidden.register_hook(lambda _: seen.append("own") or dist.all_reduce(torch.ones(12)))
            return error(model[1:](hidden))

        job.train(model, loss_of, 5)
        return seen

    assert run(scenario) == [["own", 0, 1, 2, 3] * 5] * 2


@pytest.mark.parametrize(("dtype", "size"), [(torch.bfloat16, 3), (torch.float16, 2)])
def test_gradients_are_reduced_in_a_narrower_dtype(transport, dtype, size):
    def scenario(job):
        model = nn.Sequential(nn.Linear(3, 800), nn.Linear(800, 700), nn.Linear(700, 3), net())
        job.replicate(model, reduce_dtype=dtype, bucket_cap_mb=0.01)
        for step in range(4):
            step == 3 and not job.is_reference and instep.stats()
            model.zero_grad()
            job.mean(lambda rank: error(model(data(rank, step)))).backward()
        own = None if job.is_reference else instep.stats().ranks[job.rank]
        return grads(model), own and (own.bytes_sent, own.overlapped)

    *results, (exact, _) = run(scenario, size, reference=True)
    for found, (sent, overlapped) in results:
        assert_same_bits([found, found], [results[0][0], {name: one.to(dtype).double() for name, one in found.items()}])
        assert all((found[name] - exact[name]).norm() < 0.02 * exact[name].norm() for name in exact)
        assert sent == 2 * sum(gradient.numel() for gradient in exact.values())
        assert overlapped > 0.9 or (transport, platforms.current.name) == ("shm", "cpu")


@pytest.mark.devices("cpu")
@pytest.mark.parametrize(("dtype", "kind"), [(torch.int8, ValueError), ("bfloat16", TypeError)])
def test_a_reduce_dtype_in_which_there_is_no_mean(dtype, kind):
    with pytest.raises(kind, match="bfloat16, torch"):
        instep.replicate(net(), reduce_dtype=dtype)


@pytest.mark.devices("cpu")
@pytest.mark.parametrize(
    ("transport", "overlap", "is_cut"),
    [("group", True, True), ("group", False, False), ("shm", True, False)],
    indirect=["transport"],
)
def test_a_compiled_graph_is_cut_at_the_buckets(transport, overlap, is_cut):
    def scenario(job):
        graphs, model = [], nn.Sequential(nn.Linear(3, 400), *(nn.Linear(400, 400) for _ in range(3)))
        if not job.is_reference:
            job.replicate(model, bucket_cap_mb=1, overlap=overlap)
            compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
        job.train(model if job.is_reference else compiled)
        assert job.is_reference or (len(graphs) >= 3 if is_cut else len(graphs) == 1), len(graphs)
        graphs.clear()
        teacher = nn.Sequential(nn.Linear(3, 600), nn.Tanh(), *(nn.Linear(600, 600) for _ in range(3)))
        torch.compile(teacher, backend=lambda graph, _: graphs.append(graph) or graph)(data(0, 0))
        assert len(graphs) == 1
        return model

    assert_matches_one_process(scenario)

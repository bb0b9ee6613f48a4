"""Every kind of backward pass gives all ranks the gradients of one process."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import instep
from support.ranks import assert_same_bits, data, error, grads, like_one_process, net, run, sgd, words

TINY_BUCKETS = {"bucket_cap_mb": 1e-5}


@like_one_process
def test_accumulation_over_different_paths_then_clipping(job):
    layers = job.replicate(nn.ModuleList(net() for _ in range(4)), **TINY_BUCKETS)
    other = job.replicate(net())
    optimizer = sgd(layers, other)
    for step in range(6):
        optimizer.zero_grad(set_to_none=step < 4)
        with job.no_sync():
            job.mean(lambda r: error(other(layers[2 + r % 2](data(r, step))))).backward()
        job.mean(lambda r: error(layers[r % 2](data(r, step + 20)))).backward()
        job.mean(lambda r: error(layers[0](data(r, step + 40)))).backward()
        nn.utils.clip_grad_norm_([*layers.parameters(), *other.parameters()], 0.3)
        optimizer.step()
    return nn.ModuleList([layers, other])


@like_one_process
def test_last_batch_left_in_no_sync(job):
    model = job.replicate(net())
    optimizer = sgd(model)
    for step in range(3):
        optimizer.zero_grad()
        with job.no_sync(model):
            job.mean(lambda r: error(model(data(r, step)))).backward()
        if step:
            nn.utils.clip_grad_value_(model.parameters(), 0.05)
        optimizer.step()
    return model


@like_one_process
def test_inputs_argument(job):
    model = job.replicate(net())
    job.mean(lambda r: error(model(data(r, 0)))).backward(inputs=[model[0].weight])
    assert model[2].weight.grad is None
    return {"gradient": model[0].weight.grad}


@like_one_process
def test_create_graph_gives_a_differentiable_mean(job):
    model = job.replicate(net(), **TINY_BUCKETS)
    for step in range(3):
        model.zero_grad()
        with pytest.warns(UserWarning) if step == 0 else torch.enable_grad():
            job.mean(lambda r: error(model(data(r, step)))).backward(create_graph=True)
        penalty = sum(gradient.square().sum() for gradient in grads(model).values())
        model.zero_grad()
        penalty.backward()
    return grads(model)


@like_one_process
def test_gradient_penalty(job):
    model = job.replicate(net())

    def penalty(rank, step):
        x = data(rank, step).requires_grad_()
        return error(torch.autograd.grad(model(x).sum(), x, create_graph=True)[0])

    return job.train(model, penalty)


@pytest.mark.quick(1)
@like_one_process
def test_checkpoints_nested_and_with_a_shared_block(job):
    blocks = job.replicate(nn.ModuleList([net(), net()]), **TINY_BUCKETS)
    for reentrant in (True, False):

        def nested(x, depth):
            return checkpoint(nested, blocks[depth % 2](x), depth - 1, use_reentrant=reentrant) if depth else x * 1

        def loss_of(rank, step):
            x = data(rank, step).requires_grad_()
            # Past 60 levels, torch moves a nested backward to another thread.
            depth = 70 if reentrant and step == 3 else 2 + rank + step
            return error(checkpoint(nested, x, depth, use_reentrant=reentrant))

        job.train(blocks, loss_of, 5)
    return blocks


@like_one_process
def test_passes_inside_one_that_reaches_no_parameter_are_one_gradient_sync(job):
    model = job.replicate(net(), **TINY_BUCKETS)
    optimizer = sgd(job.train(model))
    for step in range(4):
        chunks = {rank: data(rank, step).chunk(1 + rank) for rank in job.ranks}  # a hook has no default device

        def replay(_):
            with torch.enable_grad():
                for rank in job.ranks:
                    for chunk in chunks[rank]:
                        (error(model(chunk)) / len(job.ranks)).backward()
                    assert (rank, step) != (1, 2), "a failure after the last chunk"

        optimizer.zero_grad()
        outer = torch.zeros((), requires_grad=True)
        outer.register_hook(replay)
        if step == 2:
            with pytest.raises(AssertionError if 1 in job.ranks else instep.PeerError, match="after the last chunk"):
                outer.backward()
            continue
        outer.backward()
        seen = {name: gradient.clone() for name, gradient in grads(model).items()}
        optimizer.step()
    return {"seen": seen, **dict(model.named_parameters())}


@like_one_process
def test_gradients_written_by_hand_in_every_way(job):
    model = job.replicate(net())
    optimizer, parameters = sgd(model), list(model.parameters())
    writes = [
        lambda p, g: setattr(p, "grad", g),
        lambda p, g: p.grad.copy_(g),
        lambda p, g: p.grad.data.copy_(g),
        lambda p, g: setattr(p.grad, "data", g),
        lambda p, g: setattr(p, "grad", g.sum().expand_as(p)),
    ]
    for step, write in enumerate([*writes, *writes[:1]]):
        loss = job.mean(lambda r: error(model(data(r, step))))
        for parameter, gradient in zip(parameters, torch.autograd.grad(loss, parameters), strict=True):
            write(parameter, gradient)
        optimizer.step()
    return model


@like_one_process
def test_gradients_edited_after_backward(job):
    model = job.replicate(net())
    optimizer = sgd(model)
    for step in range(4):
        optimizer.zero_grad()
        job.mean(lambda r: error(model(data(r, step)))).backward()
        model[0].weight.grad.div_(3)
        model[2].bias.grad = model[2].bias.grad.clamp(-0.1, 0.1)
        if step % 2:
            model[2].weight.grad += job.mean(lambda r: data(r, step, 3, 3))
        optimizer.step()
    return model


@like_one_process
def test_hooks_that_change_gradients_inside_backward(job):
    model = job.replicate(net(), **TINY_BUCKETS)
    job.train(model)
    model[2].weight.register_post_accumulate_grad_hook(lambda p: p.grad.data.mul_(2).tolist() and None)
    model[0].bias.register_hook(lambda _: model[2].bias.grad.mul_(3).tolist() and None)
    return job.train(model)


@like_one_process
def test_gradients_that_share_memory_on_some_ranks(job):
    pair = job.replicate(nn.ParameterList([torch.randn(300, 300), torch.randn(300, 300)]))
    first, second = pair
    job.mean(lambda r: error(first.view(-1) + second.view(-1) if r else first * 2)).backward()
    assert job.is_reference or first.grad.data_ptr() != second.grad.data_ptr()
    return grads(pair)


@like_one_process
def test_gradients_of_two_models_that_share_memory_on_some_ranks(job):
    models = [job.replicate(nn.ParameterList([torch.randn(20, 20)])) for _ in range(3)]
    (first,), (second,), (local,) = models
    for _ in range(4):  # until what follows from the strides is cached, and buckets are planned
        nn.ModuleList(models).zero_grad()
        with job.no_sync(models[2]):
            job.mean(
                lambda r: error(first.view(-1) + second.view(-1) + local.view(-1) if r else first * 2 - second * local)
            ).backward()
    sgd(*models).step()
    return nn.ModuleList(models)


@pytest.mark.devices("cpu", "cuda")  # the simulator has no sparse tensors
@like_one_process
def test_sparse_gradients_stay_sparse(job):
    tables = job.replicate(nn.ModuleList(nn.Embedding(9, 3, sparse=True) for _ in range(3)))

    def loss_of(rank, step):
        summed = tables[0](words(rank, step)) + tables[1](words(rank, step))
        return error(summed + tables[2](words(rank, step)) if rank == 1 else summed)

    job.train(tables, loss_of, optimizer=torch.optim.SparseAdam(tables.parameters(), 0.1))
    job.mean(lambda r: loss_of(r, 9)).backward()
    assert all(table.weight.grad.is_sparse for table in tables)
    return {name: [parameter, parameter.grad.to_dense()] for name, parameter in tables.named_parameters()}


@pytest.mark.devices("cpu", "cuda")  # the simulator has no sparse tensors
@like_one_process
def test_sparse_on_one_rank_and_dense_on_another(job):
    table = job.replicate(nn.Embedding(9, 3, sparse=True))

    def loss_of(rank, step):
        return error(table(words(rank, step)) if rank and step > 2 else table.weight[words(rank, step)])

    job.train(table, loss_of, 5)
    return grads(table)


@pytest.mark.devices("cpu", "cuda")  # the simulator has no sparse tensors
@like_one_process
def test_sparse_parameter_and_buffer(job):
    model = nn.Linear(3, 3)
    model.mix = nn.Parameter((torch.eye(5) * (1 + (job.rank or 0))).to_sparse())
    model.register_buffer("graph", (torch.eye(5) * (1 + (job.rank or 0))).to_sparse())
    job.replicate(model)
    job.mean(lambda r: error(torch.sparse.mm(model.mix, model.graph @ model(data(r, 0))))).backward()
    return {name: gradient.to_dense() for name, gradient in grads(model).items()}


@like_one_process(tolerance=3e-2)
def test_mixed_and_complex_dtypes(job):
    dtypes = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128]
    shapes = [(), (0,), (5,), (200, 200)]
    model = nn.ParameterList(torch.randn(shape).to(dtype) for dtype in dtypes for shape in shapes)
    model.append(nn.Parameter(torch.tensor([1, 2]), requires_grad=False))
    model.append(torch.randn(4).bfloat16())
    model[-1].grad_dtype = torch.float32
    job.replicate(model)
    for step in range(3):
        model.zero_grad()
        job.mean(
            lambda r: sum((p.conj() * (r + step + (1j if p.is_complex() else 0))).real.double().sum() for p in model)
        ).backward()
    return {name: gradient for name, gradient in grads(model).items() if gradient is not None}


@like_one_process
def test_half_precision_near_its_limit(job):
    model = job.replicate(nn.ParameterList([torch.zeros(4).half(), torch.zeros(70_000).half()]))
    sum((parameter * 49152).float().sum() for parameter in model).backward()
    return grads(model)


@like_one_process
def test_memory_layouts_that_differ_between_ranks(job):
    model = nn.Sequential(nn.Conv2d(40, 40, 3), nn.Conv2d(40, 2, 1))
    model.strided = nn.Parameter(torch.randn(6, 4)[::2, 0])
    job.replicate(model.to(memory_format=torch.channels_last) if job.rank == 0 else model)
    return job.train(model, lambda r, i: error(model(data(r, i, 2, 40, 4, 4)) * model.strided.sum()))


@like_one_process
def test_tensors_larger_than_any_window(job):
    model = job.replicate(nn.ParameterList([torch.randn(size) for size in (700_001, 131_072, *[4000] * 40)]))
    return job.train(model, lambda r, i: sum((p * data(r, i, len(p))).sum() for p in model), 3)


@like_one_process
def test_the_users_own_collective_inside_backward(job):
    model = job.replicate(net(), **TINY_BUCKETS)

    def check(gradient):
        if not job.is_reference:
            ones = torch.ones(3)
            dist.all_reduce(ones)
            assert (ones == job.size).all()

    def loss_of(rank, step):
        hidden = model[0](data(rank, step))
        hidden.register_hook(check)
        return error(model[2](hidden) if rank or step % 2 else hidden)

    return job.train(model, loss_of, 8)


@like_one_process
def test_a_rank_whose_gradients_are_all_undefined(job):
    class Block(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.clone())
        backward = staticmethod(lambda context, gradient: None)

    model = job.replicate(nn.ParameterList([torch.randn(3), torch.randn(3)]))
    job.mean(lambda r: error(Block.apply(model[1]) + (model[0] * r if r else 0))).backward()
    assert model[1].grad is None
    return {"gradient": model[0].grad}


@pytest.mark.quick(1)
def test_a_kept_gradient_is_not_overwritten(transport):
    def scenario(job):
        model, kept = job.replicate(net(400_000)), []
        for step in range(6):
            model.zero_grad()
            error(model(data(job.rank, step))).backward()
            kept += [(g if step % 2 else g.view(-1), g.clone().view(-1)) for g in grads(model).values()]
        for gradient, copy in kept:
            assert_same_bits(gradient.view(-1), copy)

    run(scenario)


def test_gradients_stay_views_of_the_users_flat_buffer(transport):
    def scenario(job):
        model = job.replicate(nn.ParameterList([torch.zeros(600_000), torch.zeros(3)]))
        flat = torch.zeros(600_003)
        model[0].grad, model[1].grad = flat.split(600_000)
        for _ in range(4):
            flat.zero_()
            (sum(parameter.sum() for parameter in model) * job.rank).backward()
            assert (flat == 0.5).all()

    run(scenario)


ALIASES = {
    "itself": lambda gradient: gradient,
    "view": lambda gradient: gradient.view(-1),
    "data": lambda gradient: gradient.data,
    "array": lambda gradient: torch.from_numpy(gradient.numpy()),
    "dlpack": lambda gradient: torch.from_dlpack(torch.utils.dlpack.to_dlpack(gradient)),
}


@pytest.mark.devices("cpu")
def test_whatever_aliases_a_big_gradient_sees_its_mean_and_keeps_it(group_transport):
    def scenario(job):
        model, kept = job.replicate(nn.ParameterList(torch.zeros(150_000) for _ in range(len(ALIASES) + 3))), []
        for parameter, alias in zip(model[3:], ALIASES.values(), strict=True):
            parameter.register_post_accumulate_grad_hook(lambda p, alias=alias: kept.append((step, alias(p.grad))))
        for step in range(6):
            model.zero_grad()
            sum((parameter * (job.rank + step)).sum() for parameter in model).backward()
            assert all((parameter.grad == step + 0.5).all() for parameter in model)
        assert len(kept) == 6 * len(ALIASES) and all((alias == step + 0.5).all() for step, alias in kept)

    run(scenario)


@like_one_process
def test_big_gradients_beside_many_small_ones_of_one_shape(job):
    big = [torch.randn(400, 400), torch.randn(400, 400).T, torch.randn(300, 300, dtype=torch.complex128)]
    small = [torch.randn(shape) for shape in ((), (0, 2), (3,), (2, 3)) for _ in range(9)]
    model = job.replicate(nn.ParameterList([torch.randn(400, 400), *small, *big, torch.randn(3, 2).T]))

    def loss_of(rank, step):
        used = [parameter for index, parameter in enumerate(model) if step != 4 or (index + rank) % 3]
        return sum((parameter * data(rank, step, 1)).abs().square().sum() for parameter in used) / 100

    return job.train(model, loss_of, 7)


@pytest.mark.devices("cpu")
def test_buckets_are_launched_during_backward(group_transport):
    def scenario(job):
        from instep._engine.runtime import runtime

        maker, critic = job.replicate(net(), **TINY_BUCKETS), job.replicate(net(), **TINY_BUCKETS)
        launched = []

        def loss_of(models, rank, step):
            x = data(rank, step).requires_grad_()
            early = x * 1
            early.register_hook(lambda _: launched.append(runtime.groups[0].buckets.launched))
            return error(models(early))

        for _ in range(5):
            job.train(critic, lambda r, i: loss_of(critic, r, i), 1)
            job.train(maker, lambda r, i: loss_of(nn.Sequential(maker, critic), r, i), 1)
        return launched[-2:]

    assert run(scenario) == [[4, 6], [4, 6]]  # the maker's first layer has nothing to hide behind


@pytest.mark.quick(1)
def test_local_training_inside_no_sync(transport):
    def scenario(job):
        model = job.replicate(net())
        with instep.no_sync(model):
            job.train(model, steps=1 + job.rank)
        apart = model[0].weight.clone()
        job.train(model, steps=100)
        instep.sync(model)
        instep.verify(model)
        model[0].bias.data += job.rank
        with pytest.raises(instep.DriftError):
            job.train(model, steps=100)
        return apart

    assert not torch.equal(*run(scenario))

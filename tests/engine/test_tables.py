"""Rows of a gradient that are zero on all ranks are not sent, and the results are those of sending them."""

import copy
import math
import os
import random

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.algorithms.join import Join

import instep
from instep._protocol import tables
from instep._tensors import blocks
from instep._transport import connect
from support import platforms, surviving
from support.in_parts import batches_of, fit_loss, like_plain_pytorch
from support.ranks import (
    assert_matches_one_process,
    assert_raised,
    assert_same_bits,
    data,
    error,
    launch,
    like_one_process,
    run,
    sgd,
)

ROWS = 3001
OWN_LIMITS = {name: value for name, value in vars(tables).items() if isinstance(value, tables.Limits)}


@pytest.fixture(autouse=True)
def small_tables(monkeypatch):
    """Let gradients of 16 KB be tables, as under Gloo on any transport, and sample them often."""
    for name, limits in OWN_LIMITS.items():
        monkeypatch.setattr(tables, name, limits._replace(min_bytes=16 << 10, max_fraction=0.5))
    monkeypatch.setattr(tables, "SAMPLE_EVERY_SYNCS", 3)


def ids(rank, step, rows=ROWS):
    """Draw a few rows. All ranks read the last one."""
    drawn = random.Random(7919 * rank + step).choices(range(rows), k=5 + rank)
    return torch.tensor([*drawn, rows - 1], device="cpu").to(torch.get_default_device(), non_blocking=True)


class Lookup(nn.Module):
    def __init__(self, width=32, dtype=None):
        super().__init__()
        self.table, self.head = nn.Embedding(ROWS, width, dtype=dtype), nn.Linear(width, 3, dtype=dtype)

    def forward(self, rows):
        return self.head(self.table(rows))


def looking_up(model):
    return lambda rank, step: error(model(ids(rank, step)))


def bytes_sent():
    return instep.stats().ranks[0].bytes_sent


def assert_sends_little(job, table, steps=1):
    """Check what was sent since the last `instep.stats`."""
    if not job.is_reference:
        assert 0 < bytes_sent() < steps * table.weight.nbytes / 10


def warmed_up(job, model, loss_of=None, optimizer=None):
    job.train(model, loss_of or looking_up(model), optimizer=optimizer)
    if not job.is_reference:
        instep.stats()
    return model


class Assortment(nn.Module):
    """Tables that are plain parameters, of odd shapes and layouts, one behind the other."""

    def __init__(self, draw):
        super().__init__()
        shapes = draw.sample([(ROWS, 32), (ROWS, 25), (ROWS, 100), (ROWS, 1), (20 * ROWS,), (41, 9, 33), (ROWS, 3)], 4)
        weights = [data(9, index, *shape) for index, shape in enumerate(shapes)]
        weights[0] = weights[0].transpose(0, -1).contiguous().transpose(0, -1)
        self.tables, self.scale = nn.ParameterList(weights), nn.Parameter(data(9, 9, 3))

    def loss(self, seed, rank, step):
        draw, total = random.Random(f"{seed} {rank} {step}"), self.scale.sum()
        for index, table in enumerate(self.tables):
            if draw.random() < 0.8:
                total = total.sin() + error(table[ids(rank, step, len(table))[-3:]] * total)
            if draw.random() < 0.05 or (index == 1 and 5 <= step < 9):
                total = total + table.square().mean()
        return total


@pytest.mark.quick(2)
@pytest.mark.slow_on_sim
@pytest.mark.parametrize("seed", range(12))
def test_random_tables_train_as_in_one_process(transport, seed):
    """Ranks leave tables out, add penalties, accumulate gradients, and step on gradients from `no_sync`."""

    def scenario(job):
        draw = random.Random(seed)
        model = job.replicate(Assortment(draw), bucket_cap_mb=draw.choice([0.1, 4]))
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3)
        if seed % 3 == 0 and not job.is_reference:
            instep.shard(optimizer)
        for step in range(14):
            optimizer.zero_grad(set_to_none=draw.random() < 0.7)
            for extra in range(draw.choice([1, 1, 2])):
                with job.no_sync(model) if draw.random() < 0.3 else torch.enable_grad():
                    job.mean(lambda rank: model.loss(seed, rank + 10 * extra, step)).backward()
            optimizer.step()
        return model

    assert_matches_one_process(scenario, 2 + seed % 2)


@like_one_process
def test_few_bytes_are_sent_until_a_table_becomes_dense_and_again_afterwards(job):
    model = warmed_up(job, job.replicate(Lookup()))
    weight, plain = model.table.weight, looking_up(model)
    job.train(model, plain, steps=2)
    assert_sends_little(job, model.table, steps=2)

    warmed_up(job, model, lambda rank, step: plain(rank, step) + weight.square().mean())
    job.train(model, lambda rank, step: plain(rank, step) + weight.square().mean(), steps=1)
    assert job.is_reference or bytes_sent() == sum(each.nbytes for each in model.parameters())  # and so no flags

    job.train(model, plain, steps=2)
    job.train(warmed_up(job, model), plain, steps=1)
    assert_sends_little(job, model.table)
    return model


@pytest.mark.quick(1)
@like_one_process
def test_a_table_that_only_one_rank_reads(job):
    model = job.replicate(Lookup())

    def loss_of(rank, step):
        return error(model(ids(rank, step)) if rank == step % job.size else model.head(data(rank, step, 2, 32)))

    job.train(warmed_up(job, model, loss_of), loss_of, steps=2)
    assert_sends_little(job, model.table, steps=2)
    return model


@pytest.mark.slow
@like_one_process
def test_a_table_whose_gradient_is_all_zeros_or_sparse_or_has_another_shape(job):
    model = warmed_up(job, job.replicate(Lookup()))
    job.train(model, lambda rank, step: 0 * model.table(ids(rank, step)).sum(), steps=1)
    model.table.sparse = platforms.current.name == "cpu"
    job.train(model, looking_up(model), steps=1, optimizer=torch.optim.SGD(model.parameters(), 0.1))
    model.table = nn.Embedding.from_pretrained(data(0, 0, 2 * ROWS, 32), freeze=False)
    job.train(warmed_up(job, model), looking_up(model), steps=1)
    assert_sends_little(job, model.table)
    return model


@pytest.mark.quick(2)
@pytest.mark.slow_on_sim
@pytest.mark.parametrize(
    ("dtype", "reduce_dtype"),
    [
        (torch.float32, None),
        (torch.float16, None),
        (torch.bfloat16, None),
        (torch.complex64, None),
        (torch.float32, torch.bfloat16),
    ],
)
def test_the_bits_are_those_of_a_whole_all_reduce(transport, dtype, reduce_dtype):
    """The gradients are assigned, and so are averaged at the step. One is not contiguous, and one is not aligned."""
    special = [math.nan, math.inf, -math.inf, -0.0, 1e-42, 6e4]

    def gradient(rank, step):
        values = torch.zeros(ROWS, 33, dtype=dtype, device="cpu")
        values[ids(rank, step).cpu()] = data(rank, step, 33).cpu().to(dtype)
        for index, value in enumerate(special):
            values[100 * index, index] = value  # on all ranks
            values[100 * index + 50 * rank + 20, -1] = value  # on this rank alone
        values = values.to(torch.get_default_device())
        if rank == step % 2:
            return values.T.contiguous().T
        return torch.cat([values.new_zeros(1), values.flatten()])[1:].view_as(values)

    def means(job):
        model = nn.ParameterList([torch.zeros(ROWS, 33, dtype=dtype)])
        optimizer = torch.optim.SGD(instep.replicate(model, reduce_dtype=reduce_dtype).parameters(), 0.0)
        results = []
        for step in range(5):
            instep.stats()
            model[0].grad = gradient(job.rank, step)
            optimizer.step()
            results.append(model[0].grad.cpu().contiguous().view(torch.uint8))
            model[0].data.zero_()
        return torch.stack(results), bytes_sent()

    def without_tables(job):
        tables.looks_like_a_table = lambda *_: False
        return means(job)

    for (bits, sent), (whole_bits, whole_sent) in zip(run(means), run(without_tables), strict=True):
        assert_same_bits(bits, whole_bits)
        assert sent < whole_sent / 5 and bits[-1].view(dtype).isnan().any()


def loss_of_rows(model, x):
    return error(model((x[:, 0].abs() * 997).long() % ROWS))


@like_plain_pytorch
def test_in_batch_backward(job):
    model = job.replicate(Lookup())
    for _ in range(2):
        if not job.is_reference:
            instep.stats()
        state = fit_loss(model, batches_of(job, rows=37), lambda x: loss_of_rows(model, x))
    assert_sends_little(job, model.table, steps=4)
    return state


@pytest.mark.quick(1)
@pytest.mark.slow_on_sim
def test_bitwise_gives_the_bits_of_one_rank(transport):
    def scenario(job):
        torch.use_deterministic_algorithms(True)
        model = instep.replicate(Lookup(25, torch.float32))

        def loss_of(x):
            if x[0, 1] < 1:  # some parts read no table, and so add no term
                return model.head.bias.sum()
            return loss_of_rows(model, x) + (model.table.weight[7] * -0.0).sum()

        gradients, optimizer = [], sgd(model)
        for step, batch in enumerate(batches_of(job, rows=85, parts=7, bitwise=True)):
            if step == 4:
                instep.stats()
            if step != 6:
                optimizer.zero_grad()
            batch.backward(loss_of)
            optimizer.step()
            gradients += [each.grad.clone().view(torch.int32) for each in model.parameters() if each.grad is not None]
        if job.size > 1:
            assert_sends_little(job, model.table, steps=4)
        return gradients

    (expected,) = run(scenario, 1)
    for result in run(scenario, 3):
        assert_same_bits(result, expected)


@pytest.mark.quick(1)
@pytest.mark.devices("cpu")
def test_the_drop_in_under_join_is_like_stock_ddp(transport):
    def scenario(job):
        ours = Lookup()
        models = [ours, copy.deepcopy(ours)]
        for model in models:
            wrapper = (instep if model is ours else nn.parallel).DistributedDataParallel(model)
            with Join([wrapper], divide_by_initial_world_size=False):
                job.train(wrapper, looking_up(wrapper), steps=6 + 3 * job.rank)
            if model is ours:
                assert bytes_sent() < 4 * ours.table.weight.nbytes
        torch.testing.assert_close(*(model.state_dict() for model in models), rtol=1e-10, atol=1e-10)

    run(scenario)


@pytest.mark.quick(1)
@pytest.mark.devices("cpu")
def test_a_communication_hook_sees_whole_buckets_of_what_was_a_table(transport):
    def scenario(job):
        model, sizes = Lookup(), []
        wrapper = model if job.is_reference else instep.DistributedDataParallel(model)

        def hook(state, bucket):
            sizes.append(bucket.buffer().numel())
            return allreduce_hook(dist.group.WORLD, bucket)

        warmed_up(job, wrapper)
        if not job.is_reference:
            wrapper.register_comm_hook(None, hook)
        job.train(wrapper, looking_up(wrapper), steps=6)
        assert job.is_reference or sum(sizes) == 6 * sum(each.numel() for each in model.parameters())
        return model

    assert_matches_one_process(scenario)


@pytest.mark.quick(1)
@like_one_process
def test_ranks_that_differ_in_what_they_take_for_a_table(job):
    if job.rank == 1:
        tables.looks_like_a_table = lambda *_: True
    model = job.replicate(Lookup())
    return job.train(model, lambda rank, step: looking_up(model)(rank, step) + error(model.table.weight), steps=12)


@pytest.mark.devices("cpu")
def test_a_large_table_needs_no_setting(transport, monkeypatch):
    for name, limits in OWN_LIMITS.items():
        monkeypatch.setattr(tables, name, limits)

    def scenario(job):
        model = warmed_up(job, job.replicate(Lookup(384)))
        job.train(model, looking_up(model), steps=1)
        assert_sends_little(job, model.table)
        return model

    assert_matches_one_process(scenario)


@pytest.mark.slow
def test_a_job_survives_a_rank_that_dies_while_it_sends_a_table(tmp_path):
    class WithTable(surviving.Training):
        def make_model(self):
            return instep.replicate(Lookup())

        def descend(self, batch):
            self.optimizer.zero_grad()
            batch.backward(lambda x, _: loss_of_rows(self.model, x.flatten(1).to(self.job.device)))
            self.optimizer.step()

    def train():
        training = WithTable(steps=14)
        surviving.die_in(blocks, "gather", "table", lambda *_: training.is_at(5, 1))
        return training.run()

    surviving.assert_survives(train, tmp_path, ["table"])


@pytest.mark.slow
def test_a_rank_that_dies_while_the_others_wait_for_its_flags(transport):
    def scenario(job):
        model = warmed_up(job, job.replicate(Lookup()))
        if job.rank == 1:
            blocks.nonzero_flags = lambda _: os._exit(1)
        job.train(model, looking_up(model), steps=1)

    assert_raised(launch(scenario)[:1], instep.PeerError, "rank 1")


@pytest.mark.devices("sim", "cuda")
@pytest.mark.parametrize(("is_large", "is_dense", "expected"), [(False, False, 0), (True, True, 0), (True, False, 4)])
def test_the_host_waits_once_a_step_and_only_for_a_large_table(is_large, is_dense, expected):
    def scenario(job):
        if not is_large:
            tables.ACCELERATOR_ON_ONE_HOST = tables.ACCELERATOR_ON_ONE_HOST._replace(min_bytes=1 << 20)
        model = instep.replicate(Lookup())
        optimizer, rows = sgd(model), ids(job.rank, 0)

        def loss_of(rank, step):
            return error(model(rows)) + (error(model.table.weight) if is_dense else 0)

        warmed_up(job, model, loss_of, optimizer)
        count = 0
        for _ in range(4):
            platforms.synchronise()
            with platforms.current.counting_host_waits() as waits:
                job.train(model, loss_of, steps=1, optimizer=optimizer)
            count += len(waits)
        return count

    assert run(scenario) == [expected] * 2


@pytest.mark.devices("sim", "cuda")
@pytest.mark.parametrize("hosts", [1, 2])
def test_an_accelerator_has_a_lower_limit_between_hosts(hosts, monkeypatch):
    describe = connect._describe_host
    monkeypatch.setattr(tables, "ACCELERATOR_ON_ONE_HOST", OWN_LIMITS["ACCELERATOR_ON_ONE_HOST"])

    def scenario(job):
        connect._describe_host = lambda: describe() | {"host": str(job.rank % hosts)}
        model = warmed_up(job, job.replicate(Lookup()))
        job.train(model, looking_up(model), steps=1)
        return bytes_sent() < model.table.weight.nbytes

    assert run(scenario) == [hosts == 2] * 2

"""A rank runs only its own parts. What a part does is right on any number of ranks, or is refused on all."""

import itertools

import numpy as np
import pytest
import torch
from torch import nn

import instep
from support.in_parts import batches_of, like_plain_pytorch
from support.ranks import assert_matches_one_process, assert_raised, error, launch, net, run, sgd


def training(job, body, **options):
    model = job.replicate(net())
    optimizer = sgd(model)
    for batch in batches_of(job, **options):
        optimizer.zero_grad()
        for x, weight in batch:
            body(model, optimizer, x, weight)
        optimizer.step()
    return model


COLLECTIVES = {
    "instep.gather": instep.gather,
    "instep.global_sum": instep.global_sum,
    "instep.global_mean": lambda x: instep.global_mean(x.sum(), 1),
    "instep.average_metrics": lambda x: instep.average_metrics({"loss": 1}),
    "instep.gather_objects": lambda x: instep.gather_objects([1]),
    "job.any": lambda x: instep._job.job._any("job.any", True),
    "SyncBatchNorm": lambda x: instep.SyncBatchNorm(3)(x),
    "instep.replicate": lambda x: instep.replicate(net()),
}


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("name", COLLECTIVES)
@pytest.mark.parametrize("size", [1, 3])
def test_with_parts_a_collective_is_refused_also_where_a_rank_has_no_part(name, size):
    results = launch(lambda job: training(job, lambda _, __, x, ___: COLLECTIVES[name](x), parts=2), size)
    assert_raised(results, instep.InstepError, name, "parts")
    assert "batch.map" in results[0].text


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize(
    ("inside", "phrase"),
    [
        (lambda model, optimizer: optimizer.step(), "Step after that loop"),
        (lambda model, optimizer: instep.no_sync()(optimizer.step)(), "Step after that loop"),
        (lambda model, optimizer: nn.utils.clip_grad_norm_(model.parameters(), 1), "clip there too"),
        (lambda model, optimizer: instep.save("run.pt"), "cannot resume"),
    ],
)
def test_what_needs_the_whole_gradient_is_refused_with_one_part_for_each_rank_too(inside, phrase, size):
    def body(model, optimizer, x, weight):
        (weight * error(model(x))).backward()
        inside(model, optimizer)

    assert_raised(launch(lambda job: training(job, body, parts=None), size), instep.InstepError, phrase)


@pytest.mark.devices("cpu")
def test_gradients_that_a_part_drops_are_not_stepped_on():
    def body(model, optimizer, x, weight):
        optimizer.zero_grad()
        (weight * error(model(x))).backward()

    assert_raised(launch(lambda job: training(job, body, parts=3)), instep.InstepError, "zero_grad() ran inside a part")


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("size", [1, 3])
def test_a_loss_without_its_weight_is_refused(size):
    def body(model, _, x, weight):
        x.requires_grad_()
        error(model(x)).backward(inputs=[x])  # it trains nothing
        torch.autograd.grad(error(model(x)), x)
        error(model(x)).backward()

    results = launch(lambda job: training(job, body, parts=2), size)
    assert_raised(results, instep.InstepError, "weight")
    assert "error(model(x)).backward()\n" in results[0].trace


@like_plain_pytorch
def test_every_way_to_use_the_weight(job):
    ways = itertools.cycle(
        [
            lambda loss, weight: weight * loss,
            lambda loss, weight: loss * weight,
            lambda loss, weight: loss.mul_(weight),
            lambda loss, weight: torch.mul(loss, other=weight),
            lambda loss, weight: loss / (1 / weight),
            lambda loss, weight: -weight * -loss,
            lambda loss, weight: loss * (weight / 2) * 2,
            lambda loss, weight: loss * (np.float64(1) * weight),
            lambda loss, weight: loss * torch.tensor(float(weight)),
        ]
    )
    model = job.replicate(net())
    for batch, way in zip(batches_of(job, rows=36, size=4), ways, strict=False):
        for x, weight in batch:
            way(error(model(x)), weight).backward()
    return [each.grad for each in model.parameters()]


def test_without_parts_a_rank_that_has_no_sample_answers_with_nothing(transport):
    def scenario(job):
        whole, seen = instep.init(seed=0), []
        for x, _ in next(iter(batches_of(job, rows=2, parts=None))):
            seen += [
                instep.gather(x).shape[0],
                instep.global_sum(1).item(),
                instep.global_sum(len(x) + x[0, 0] * 0).item(),
            ]
            seen += [instep.global_mean(1.0, 1).item(), instep.average_metrics({"one": 1})["one"]]
            seen += [instep.gather_objects([job.rank]), whole.any(job.rank == 1), whole.any(job.rank == 2)]
            seen += [instep.global_sum(torch.ones(50_000)).mean().item(), instep.gather(x[: job.rank]).shape[0]]
        return seen

    assert run(scenario, 3) == [[2, 2, 2, 1, 1, [0, 1], True, False, 2, 1]] * 2 + [[]]


LOSSES = {
    "a mean": lambda mean, own, weight: mean.square(),
    "a mean with the weight": lambda mean, own, weight: weight * mean.square(),
    "both": lambda mean, own, weight: weight * own + mean.square(),
    "each rank's own use": lambda mean, own, weight: weight * own * mean,
    "terms of both kinds": lambda mean, own, weight: (torch.stack([own * weight, mean.exp()]).sum() - mean) / 2,
}


@pytest.mark.parametrize("kind", LOSSES)
def test_without_parts_a_global_mean_trains_though_parts_are_unequal_or_missing(kind, transport):
    def body(model, _, x, weight):
        values = model(x)[:, 0]
        mean = values.mean() if is_reference else instep.global_mean(values.sum(), len(x))
        LOSSES[kind](mean, values.mean(), weight).backward()

    def scenario(job):
        nonlocal is_reference
        is_reference = job.is_reference
        return training(job, body, rows=16, size=7, parts=None)

    is_reference = None
    assert_matches_one_process(scenario, 3)


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("loss", [lambda m, w: w * m + m.square(), lambda m, w: (w / 2) * m.detach().exp() + m])
def test_a_mean_that_may_or_may_not_be_weighted_is_refused_where_that_matters(loss):
    def body(model, _, x, weight):
        loss(instep.global_mean(model(x).sum(), len(x)), weight).backward()

    results = launch(lambda job: training(job, body, rows=1, parts=None))
    assert_raised(results, instep.InstepError, "not clear whether the loss weighs")


@like_plain_pytorch
def test_without_parts_sync_batch_norm_and_gather_live_through_a_short_last_batch(job):
    norm = (nn.BatchNorm1d if job.is_reference else instep.SyncBatchNorm)(1, momentum=None)
    model = job.replicate(nn.Sequential(nn.Linear(3, 3), nn.Unflatten(1, (1, 3)), norm), bucket_cap_mb=1e-5)
    optimizer = sgd(model)
    for batch in batches_of(job, rows=49, parts=None):
        optimizer.zero_grad()
        batch.backward(lambda x: error((torch.clone if job.is_reference else instep.gather)(model(x)).cumsum(0)))
        optimizer.step()
    return model.state_dict()


@pytest.mark.devices("cpu")
def test_a_collective_that_one_rank_with_a_part_leaves_out_is_a_mismatch():
    results = launch(lambda job: training(job, lambda *_: job.rank or instep.global_sum(1), parts=None))
    assert_raised(results, instep.MismatchError, "instep.global_sum", "the same collective calls")


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("others", ["barrier", "backward", "training"])
@pytest.mark.parametrize("by_map", [True, False])
def test_a_pass_that_only_one_rank_makes_is_a_mismatch(others, by_map):
    def scenario(job):
        model, whole = job.replicate(net()), instep.init(seed=0)
        if job.rank == 0:
            for batch in batches_of(job, rows=12):
                batch.map(len) if by_map else list(batch)
        if others == "training":
            next(iter(batches_of(job))).backward(lambda x: error(model(x)))
        whole.barrier() if others == "barrier" else job.train(model)

    assert_raised(launch(scenario), instep.MismatchError, "batch")


@like_plain_pytorch
def test_a_look_whose_iterator_one_rank_keeps(job):
    model, batches = job.replicate(net()), batches_of(job)
    if job.rank == 0:
        next(kept := iter(next(iter(batches))))
    for batch in batches:
        batch.backward(lambda x: error(model(x)))
        sgd(model).step()
    assert job.rank != 0 or kept
    return model


@like_plain_pytorch
def test_a_loop_that_zip_never_asks_for_its_end(job):
    model = job.replicate(nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)))
    optimizer = sgd(model)
    for batch in batches_of(job, rows=24):
        optimizer.zero_grad()
        for twice, (x, weight) in zip([2 * x for x, _ in batch], batch, strict=False):
            (weight * error(model(x + twice))).backward()
        optimizer.step()
    return model.state_dict()


@like_plain_pytorch
def test_two_batches_side_by_side_while_a_rank_has_no_part(job):
    optimizer = sgd(model := job.replicate(net()))
    for first, second in zip(batches_of(job, rows=24, parts=2), batches_of(job, size=8, parts=2), strict=False):
        optimizer.zero_grad()
        for (x, weight), (other, _) in zip(first, second, strict=False):
            (weight * error(model(x) + other.mean())).backward()
        optimizer.step()
    return model


@pytest.mark.devices("cpu")
def test_a_loop_inside_another_batchs_part_is_refused():
    def scenario(job):
        for _ in next(iter(batches_of(job))):
            list(next(iter(batches_of(job, rows=30))))

    assert_raised(launch(scenario), instep.InstepError, "inside one of another batch's parts")


def test_a_share_that_has_ended_leaves_its_head_alone(transport):
    def scenario(job):
        heads = job.replicate(nn.ModuleList(nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)) for _ in range(2)))
        optimizer, rows = sgd(heads), batches_of(type(job)(None, 1), rows=12)[0].whole
        shares = [rows[:2], rows[2:]]
        if job.is_reference:
            batches = [
                [(task, share[at : at + 2]) for task, share in enumerate(shares) if at < len(share)]
                for at in range(0, 10, 2)
            ]
        else:
            batches = instep.Batches(lambda task, _: ((task, row) for row in shares[task]), 4, parts=2)
        for batch in batches:
            optimizer.zero_grad()
            if job.is_reference:
                sum(error(heads[task](x)) / len(batch) for task, x in batch).backward()
            else:
                batch.backward(lambda tasks, x: error(heads[int(tasks[0])](x)))
            optimizer.step()
        return heads.state_dict()

    assert_matches_one_process(scenario)

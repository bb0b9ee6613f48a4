"""A rank runs only its own parts. What a part does is right on any number of ranks, or is refused on all."""

import functools

import pytest
import torch
from torch import nn

import instep
from support.in_parts import batches_of, first_batch_of, fit, fit_loss, like_plain_pytorch
from support.models import linear_and_norm
from support.ranks import assert_matches_one_process, assert_raised, error, launch, net, run, sgd


def training(job, body, **options):
    model = job.replicate(net())
    optimizer = sgd(model)
    loss_of = functools.partial(body, model, optimizer)
    fit(model, batches_of(job, **options), lambda batch: batch.backward(loss_of), optimizer)
    return model


COLLECTIVES = {
    "instep.gather": instep.gather,
    "instep.global_sum": instep.global_sum,
    "instep.global_mean": lambda x: instep.global_mean(x.sum(), 1),
    "instep.average_metrics": lambda x: instep.average_metrics({"loss": 1}),
    "instep.gather_objects": lambda x: instep.gather_objects([1]),
    "job.any": lambda x: instep._api.job._any("job.any", True),
    "SyncBatchNorm": lambda x: instep.SyncBatchNorm(3)(x),
    "instep.replicate": lambda x: instep.replicate(net()),
}


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("name", COLLECTIVES)
@pytest.mark.parametrize("size", [1, 3])
def test_with_parts_a_collective_is_refused_also_where_a_rank_has_no_part(name, size):
    results = launch(lambda job: training(job, lambda _, __, x: COLLECTIVES[name](x), parts=2), size)
    assert_raised(results, instep.InstepError, name, "parts")
    assert "batch.map" in results[0].text


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize(
    ("inside", "phrase"),
    [
        (lambda model, optimizer: optimizer.step(), "Step after batch.backward"),
        (lambda model, optimizer: instep.no_sync()(optimizer.step)(), "Step after batch.backward"),
        (lambda model, optimizer: nn.utils.clip_grad_norm_(model.parameters(), 1), "clip there too"),
        (lambda model, optimizer: instep.save("run.pt"), "cannot resume"),
        (lambda model, optimizer: error(model[0].bias).backward(), "Return the loss to batch.backward"),
    ],
)
def test_what_needs_the_whole_gradient_is_refused_with_one_part_for_each_rank_too(inside, phrase, size):
    results = launch(lambda job: training(job, lambda *state: inside(*state[:2]), parts=None), size)
    assert_raised(results, instep.InstepError, phrase)


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("options", [{"parts": 3, "check_purity": False}, {"parts": None}])
def test_gradients_that_a_part_drops_are_not_stepped_on_even_with_no_purity_check(options):
    def scenario(job):
        model = job.replicate(net())
        for batch in batches_of(job, **options):
            batch.backward(lambda x: model.zero_grad() or error(model(x)))

    assert_raised(launch(scenario), instep.InstepError, "wrote to .grad of 0.bias", "zero_grad()")


@like_plain_pytorch
def test_gradients_that_train_nothing_and_a_norm_for_the_log(job):
    def body(model, _, x):
        x = x.clone().requires_grad_()
        error(model(x)).backward(inputs=[x])
        nn.utils.get_total_norm([each.grad for each in model.parameters() if each.grad is not None])
        return error(model(x.detach() + x.grad + torch.autograd.grad(error(model(x)), x)[0]))

    return training(job, body)


def test_without_parts_a_rank_that_has_no_sample_answers_with_nothing(transport):
    def scenario(job):
        whole, seen = instep.init(seed=0), []

        def ask(x):
            seen.extend([len(instep.gather(x)), instep.global_sum(1).item()])
            seen.append(instep.global_sum(len(x) + x[0, 0] * 0).item())
            seen.extend([instep.global_mean(1.0, 1).item(), instep.average_metrics({"one": 1})["one"]])
            seen.extend([instep.gather_objects([job.rank]), whole.any(job.rank == 1), whole.any(job.rank == 2)])
            seen.extend([instep.global_sum(torch.ones(50_000)).mean().item(), len(instep.gather(x[: job.rank]))])

        first_batch_of(job, rows=2, parts=None).map(ask)
        return seen

    assert run(scenario, 3) == [[2, 2, 2, 1, 1, [0, 1], True, False, 2, 1]] * 2 + [[]]


LOSSES = {
    "a mean": lambda mean, own: mean.square(),
    "both": lambda mean, own: own + mean.square(),
    "each rank's own use": lambda mean, own: own * mean,
}


@pytest.mark.parametrize("kind", LOSSES)
def test_without_parts_a_global_mean_trains_though_parts_are_unequal_or_missing(kind, transport):
    def scenario(job):
        def body(model, _, x):
            values = model(x)[:, 0]
            mean = values.mean() if job.is_reference else instep.global_mean(values.sum(), len(x))
            return LOSSES[kind](mean, values.mean())

        return training(job, body, rows=16, size=7, parts=None)

    assert_matches_one_process(scenario, 3)


@like_plain_pytorch
def test_without_parts_sync_batch_norm_and_gather_live_through_a_short_last_batch(job):
    norm = (nn.BatchNorm1d if job.is_reference else instep.SyncBatchNorm)(1, momentum=None)
    model = job.replicate(nn.Sequential(nn.Linear(3, 3), nn.Unflatten(1, (1, 3)), norm), bucket_cap_mb=1e-5)
    gather = torch.clone if job.is_reference else instep.gather
    return fit_loss(model, batches_of(job, rows=49, parts=None), lambda x: error(gather(model(x)).cumsum(0)))


@pytest.mark.devices("cpu")
def test_a_collective_that_one_rank_with_a_part_leaves_out_is_a_mismatch():
    results = launch(lambda job: training(job, lambda *_: None if job.rank else instep.global_sum(1.0), parts=None))
    assert_raised(results, instep.MismatchError, "instep.global_sum", "the same collective calls")


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("others", ["barrier", "backward", "training"])
@pytest.mark.parametrize("by_map", [True, False])
def test_a_pass_that_only_one_rank_makes_is_a_mismatch(others, by_map):
    def scenario(job):
        model, whole = job.replicate(net()), instep.init(seed=0)
        if job.rank == 0:
            for batch in batches_of(job, rows=12):
                batch.map(len) if by_map else batch.backward(lambda x: error(model(x)))
        if others == "training":
            first_batch_of(job).backward(lambda x: error(model(x)))
        whole.barrier() if others == "barrier" else job.train(model)

    assert_raised(launch(scenario), instep.MismatchError, "batch")


@pytest.mark.devices("cpu")
def test_one_rank_that_maps_while_another_trains_is_a_mismatch():
    def scenario(job):
        model, batch = job.replicate(net()), first_batch_of(job)
        (batch.map if job.rank else batch.backward)(lambda x: error(model(x)))

    assert_raised(launch(scenario), instep.MismatchError, "batch.map of batch 0", "batch.backward of batch 0")


def test_a_shard_that_has_ended_leaves_its_head_alone(transport):
    def scenario(job):
        heads = job.replicate(nn.ModuleList(linear_and_norm() for _ in range(2)))
        optimizer, rows = sgd(heads), batches_of(type(job)(None, 1), rows=12)[0].whole
        shards = [rows[:2], rows[2:]]
        if job.is_reference:
            batches = [
                [(task, shard[at : at + 2]) for task, shard in enumerate(shards) if at < len(shard)]
                for at in range(0, 10, 2)
            ]
        else:
            batches = instep.Batches(lambda task, _: ((task, row) for row in shards[task]), 4, parts=2)
        for batch in batches:
            optimizer.zero_grad()
            if job.is_reference:
                sum(error(heads[task](x)) / len(batch) for task, x in batch).backward()
            else:
                batch.backward(lambda tasks, x: error(heads[int(tasks[0])](x)))
            optimizer.step()
        return heads.state_dict()

    assert_matches_one_process(scenario)

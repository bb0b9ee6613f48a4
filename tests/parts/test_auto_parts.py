"""`batches.parts` can be set, and `parts="auto"` cuts a batch again when one of its parts runs out of memory."""

import logging
import logging.handlers
import weakref

import pytest
import torch
from torch import nn

import instep
from support import sim
from support.failures import refusal
from support.in_parts import batches_of, first_batch_of, fit, fit_loss, like_plain_pytorch, on_both_transports, trained
from support.job import Augmented
from support.models import linear_and_norm
from support.ranks import alone, assert_matches_one_process, assert_same_bits, data, error, grads, net, run, sgd
from support.streams import ROWS


def run_out(*_):
    raise torch.OutOfMemoryError("CUDA out of memory.")


def hungry(job, function, row=23, most=2, in_backward=False):
    """Let a part that has this row of `batches_of` run out of memory if it has more samples than `most`."""
    marked = data(0, 0, 25, 3)[row] + 1

    def limited(x, *others):
        result = function(x, *others)
        if not job.is_reference and len(x) > most and (x == marked).all(1).any():
            result.register_hook(run_out) if in_backward else run_out()
        return result

    return limited


def auto_batches(job, **options):
    return batches_of(job, **{"parts": 1 if job.is_reference else "auto"} | options)


@on_both_transports
@pytest.mark.parametrize("in_backward", [False, True])
def test_accumulated_and_scaled_gradients_survive_a_failed_attempt(transport, size, in_backward):
    def scenario(job):
        model, scale = job.replicate(net(), bucket_cap_mb=1e-5), torch.ones((), requires_grad=True)
        optimizer, scaler = sgd(model), torch.amp.GradScaler(scale.device.type, enabled=scale.is_cpu)
        loss_of = hungry(job, lambda x: error(model(x) * scale), row=23, most=1, in_backward=in_backward)
        for index, batch in enumerate(auto_batches(job, size=4)):  # the failure comes when buckets are planned
            inputs = [*model.parameters(), scale]
            if job.is_reference:
                batch.backward(lambda x: scaler.scale(loss_of(x)), inputs=inputs)
            else:
                batch.backward(loss_of, scaler=scaler, inputs=inputs)
            if index % 2:
                scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
        return list(model.parameters()), scale.grad / scaler.get_scale()

    assert_matches_one_process(scenario, size)


@like_plain_pytorch
def test_in_map_and_in_a_second_pass(job):
    def step(model, batch):
        features = batch.map(hungry(job, model, row=0, most=3))
        (features @ features.T).logsumexp(0).mean().backward()
        return batch.backward(hungry(job, lambda x: error(model(x)), most=1))

    return trained(job, step, parts=1 if job.is_reference else "auto")


@on_both_transports
def test_the_run_is_that_of_the_parts_that_were_chosen(transport, size):
    """That includes dropout, the statistics of norm layers, and the count of tokens."""

    def fitted(job, parts):
        torch.manual_seed(0)
        model = job.replicate(linear_and_norm(nn.Dropout(0.3)))
        batches = batches_of(job, size=24, parts=parts, seed=0, drop_last=True, count=lambda x: (x > 0).sum())
        return fit_loss(model, batches, hungry(job, lambda x: error(model(x)), most=3)), batches.parts

    def scenario(job):
        logging.getLogger("instep").addHandler(log := logging.handlers.BufferingHandler(9))
        actual = fitted(job, "auto")
        return actual, fitted(job, 4 * size), [record.getMessage() for record in log.buffer]

    for rank, (actual, expected, lines) in enumerate(run(scenario, size)):
        assert_same_bits(actual, expected)
        assert [f"has {4 * size} parts, in place of {size}" in line for line in lines] == [True] * (rank == 0)


def test_what_the_failed_attempt_held_is_freed_and_metrics_count_once():
    torchmetrics = pytest.importorskip("torchmetrics")

    def scenario(job):
        model, made, alive, metric = job.replicate(net()), [], [], torchmetrics.SumMetric()

        def loss_of(x):
            alive.append(sum(each() is not None for each in made))
            made.append(weakref.ref(hidden := model[:2](x)))
            metric.update(len(x))
            return error(model[2](hidden))

        first_batch_of(job, parts="auto").backward(hungry(job, loss_of, row=0))
        return max(alive), metric.compute().item()

    assert run(scenario) == [(0, 12)] * 2


def test_zipped_batches_and_a_stream_that_is_read_whole():
    class Rows(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(ROWS[:24])

    def scenario(job):
        model = job.replicate(net())
        loss_of = hungry(job, lambda x, y: error(model(x)) + error(model(y)) / 2, row=12)
        if job.is_reference:
            rows = zip(batches_of(job)[:2], ROWS[:24].to(data(0, 0).device).split(12), strict=True)
            fit(model, rows, lambda pair: loss_of(pair[0].whole, pair[1]).backward())
        else:
            stream = instep.Batches(Rows(), 12, parts="auto", device=data(0, 0).device)
            pairs = zip(auto_batches(job, drop_last=True), stream, strict=True)
            fit(model, pairs, lambda pair: pair[0].zip(pair[1]).backward(loss_of))
        return model

    assert_matches_one_process(scenario, 3)


def test_when_one_sample_does_not_fit_all_ranks_raise_and_can_go_on():
    def scenario(job):
        model, batches = job.replicate(net()), auto_batches(job)
        for index, batch in enumerate(batches):
            if index != 1:
                batch.backward(lambda x: error(model(x)))
            elif not job.is_reference:
                with pytest.raises(torch.OutOfMemoryError, match="one sample in each part"):
                    batch.backward(hungry(job, lambda x: error(model(x)), most=0))
                assert batches.parts == job.size
        return grads(model)

    assert_matches_one_process(scenario)


def test_a_second_pass_is_not_cut_again_if_that_would_change_its_data():
    def scenario(job):
        batch = next(iter(instep.Batches(Augmented(), 8, parts="auto")))
        batch.map(lambda x, y: x)
        return refusal(batch.map, lambda x, y: run_out() if len(x) > 2 else x)

    assert all("Set batches.parts = 4 before the loop" in text for text in run(scenario))


def test_other_errors_are_not_retried():
    def scenario(job):
        calls = []
        with pytest.raises(ZeroDivisionError):
            first_batch_of(job, parts="auto").backward(lambda x: calls.append(x) or x.sum() * (1 / job.rank))
        return len(calls)

    assert run(scenario) == [1, 1]


@pytest.mark.devices("sim")
@pytest.mark.parametrize("way", ["backward", "recompute"])
def test_against_a_real_limit_of_the_allocator(way):
    def scenario(job):
        model, batches = job.replicate(net()), auto_batches(job, rows=72)

        def widened(x):  # each sample has activations of 1 MB, and its backward pass needs more
            return model(x)[..., None].repeat(1, 1, 2**14).tanh().sin().mean(2)

        def step(batch):
            if way == "backward":
                return batch.backward(lambda x: error(widened(x)))
            error(batch.map(widened, **{} if job.is_reference else {"recompute": True})).backward()

        if job.rank == 1:
            sim.native.limit_memory(6 * 2**20)
        fit(model, batches, step)
        assert job.is_reference or batches.parts > 2
        return model

    assert_matches_one_process(scenario)


@pytest.mark.parametrize("first", [2, "auto"])
def test_a_checkpoint_keeps_the_parts_that_were_set_or_chosen(first, in_a_folder):
    def scenario(job):
        batches = batches_of(job, parts=first)
        if first == "auto":
            next(iter(batches)).map(hungry(job, torch.clone, row=0, most=3))
        else:
            batches.parts = 4
        instep.save("run.pt", batches=batches)
        resumed = [batches_of(job, parts=first), batches_of(job, parts=3)]
        for each in resumed:
            instep.load("run.pt", batches=each)
        return [each.parts for each in resumed]

    assert run(scenario) == [[4, 3 if first == "auto" else 4]] * 2


@pytest.mark.parametrize("workers", [0, 1])
def test_parts_that_are_set_count_from_the_first_batch_that_has_not_been_run(workers):
    def scenario(job):
        batches, seen = batches_of(job, rows=36, parts=None, num_workers=workers), []
        assert batches.parts == job.size
        for batch in batches:
            batches.parts += batch.index == 1
            seen.append(batch.map(len))
            batches.parts += 1
            assert batch.map(len) == seen[-1]
        return seen, batches.step

    assert run(scenario) == [([[6, 6], [3] * 4, [3, 3, 2, 2, 2]], 3)] * 2


def test_parts_that_are_set_on_one_rank_raise():
    def scenario(job):
        batches = batches_of(job)
        batches.parts += job.rank
        return refusal(next(iter(batches)).map, len)

    assert all("parts=4" in text and "parts=5" in text for text in run(scenario))


@pytest.mark.devices("cpu")
def test_what_cannot_work_is_refused_at_once():
    def scenario(job):
        def shards(index, count):
            return ROWS[index::count]

        for options, phrase in [
            ({"dataset": shards, "batch_size": 4}, "a stream of shards"),
            ({"dataset": ROWS, "batch_sampler": [[0], [1]]}, "a batch_sampler"),
            ({"dataset": ROWS, "batch_size": 4, "bitwise": True}, "bitwise=True"),
        ]:
            assert f'parts="auto" cannot work with {phrase}' in refusal(instep.Batches, parts="auto", **options)
            assert f"cannot be set with {phrase}" in refusal(setattr, instep.Batches(parts=2, **options), "parts", 3)
        batches = instep.Batches(ROWS, 4)
        assert "Pass fewer parts" in refusal(setattr, batches, "parts", 5)
        assert 'or "auto"' in refusal(instep.Batches, ROWS, 4, parts="Auto")
        for name in "part", "shuffle", "dataset":
            with pytest.raises(AttributeError, match=f"setting batches.{name} would have no effect"):
                setattr(batches, name, 2)
        return batches.parts

    assert alone(scenario) == 1


@like_plain_pytorch
def test_with_a_graph_from_outside_the_parts_and_a_wrapped_error(job):
    def step(model, batch):
        scale = model[0].bias.exp()
        limited = hungry(job, lambda x: error(model(x * scale)))

        def loss_of(x):
            try:
                return limited(x)
            except torch.OutOfMemoryError as cause:
                raise ValueError("the encoder has failed") from cause

        return batch.backward(loss_of)

    return trained(job, step, parts=1 if job.is_reference else "auto")


def test_a_batch_that_has_been_run_keeps_its_parts():
    def scenario(job):
        batches, finer = (instep.Batches(Augmented(), 8, parts="auto") for _ in range(2))
        first = (batch := next(iter(batches))).map(lambda x, y: x)
        batches.parts = finer.parts = 4
        assert torch.equal(batch.map(lambda x, y: x), first) and batches.parts == 4
        return refusal(batch.zip(next(iter(finer))).map, lambda *_: 0)

    assert all("Set batches.parts = 4" in text for text in run(scenario))

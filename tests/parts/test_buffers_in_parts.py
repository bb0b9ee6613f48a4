"""Buffers do not depend on which rank ran which part."""

import warnings

import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.optim.swa_utils import AveragedModel, update_bn

import instep
from support.in_parts import batches_of, fit_loss, like_plain_pytorch, on_both_transports
from support.models import linear_and_norm
from support.ranks import alone, assert_matches_one_process, assert_raised, error, launch, net, run, sgd


def state_after(job, model, loss_of, **options):
    return fit_loss(model, batches_of(job, **options), loss_of)


def norms():
    """Each channel has three values in a row, so that one row is enough."""
    layers = [nn.BatchNorm1d(2, momentum=momentum) for momentum in (0.1, 0.7, None, 1.0, 0.0)]
    layers += [
        nn.InstanceNorm1d(2, momentum=0.3, track_running_stats=True),
        nn.BatchNorm1d(2, track_running_stats=False),
    ]
    return nn.Sequential(
        nn.Unflatten(1, (1, 3)), nn.Conv1d(1, 2, 1), *(nn.Sequential(each, nn.Tanh()) for each in layers)
    )


@pytest.mark.slow_on_sim
@like_plain_pytorch
def test_norm_layers_that_parts_call_never_once_or_twice(job):
    model = job.replicate(nn.ModuleList([norms(), norms(), norms().eval()]))

    def loss_of(x):
        calls = int(100 * x[0, 0].abs()) % 3
        return sum(error(model[0](x + call)) for call in range(calls)) + error(model[1](x) + model[2](x))

    return state_after(job, model, loss_of, rows=61, parts=5)


@like_plain_pytorch
def test_a_momentum_that_changes_and_a_graph_that_outlives_the_parts(job):
    model = job.replicate(norms())
    for index, batch in enumerate(batches_of(job)):
        model[2][0].momentum = [0.5, None, 0.2][index]
        error(batch.map(model)).backward()
    return model.state_dict(), [each.grad for each in model.parameters()]


@like_plain_pytorch
def test_a_lazy_norm_layer_that_some_ranks_do_not_run(job):
    model = job.replicate(nn.Sequential(nn.Linear(3, 3), nn.LazyBatchNorm1d(affine=False)))
    return state_after(job, model, lambda x: error(model(x)), rows=24, parts=2)


@pytest.mark.parametrize("is_replicated", [True, False])
def test_update_bn(is_replicated, transport):
    def scenario(job):
        model = job.replicate(norms())
        state_after(job, model, lambda x: error(model(x)))
        model = model if is_replicated else AveragedModel(model)

        def run_the_batches():
            for batch in batches_of(job, rows=37):
                batch.map(model)
            yield from ()

        update_bn(run_the_batches(), model)
        return model.state_dict()

    assert_matches_one_process(scenario, 3)


@pytest.mark.devices("cpu")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@like_plain_pytorch
def test_a_scripted_norm_layer(job):
    model = job.replicate(torch.jit.script(linear_and_norm(momentum=0.3)))
    return state_after(job, model, lambda x: error(model(x)), rows=24)


@like_plain_pytorch
def test_the_drop_in(job):
    model = norms()
    wrapped = model if job.is_reference else instep.DistributedDataParallel(model)
    return state_after(job, model, lambda x: error(wrapped(x)))


class DataStatistics(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3)
        self.register_buffer("count", torch.tensor(2**60))
        self.register_buffer("total", torch.ones(3))
        self.register_buffer("lowest", torch.full((3,), torch.inf))
        self.register_buffer("highest", torch.full((3,), -torch.inf), persistent=False)
        self.register_buffer("bins", torch.zeros(1))

    def forward(self, x):
        output = self.layer(x / self.total)
        self.count.data += len(x)
        self.total = self.total + x.abs().sum(0)
        self.lowest.copy_(self.lowest.minimum(x.amin(0)))
        self.highest = self.highest.maximum(x.amax(0))
        more = (x[:, 0].abs() * 2).long().cpu().bincount(minlength=len(self.bins)).to(x)
        self.bins = nn.functional.pad(self.bins, (0, len(more) - len(self.bins))) + more
        return output


RULES = {"count": "sum", "total": "sum", "bins": "sum", "lowest": "min", "highest": "max"}


@on_both_transports
@pytest.mark.parametrize("method", ["backward", "map", "evaluation"])
def test_every_part_sees_the_batchs_buffers_and_the_rules_combine_their_changes(method, transport, size):
    """So the reference takes each batch whole."""

    def scenario(job):
        model, seen = job.replicate(DataStatistics(), buffers=RULES), []
        optimizer = sgd(model)
        for index, batch in enumerate(batches_of(job, rows=49, parts=1 if job.is_reference else 4)):
            if index == 2:  # outside the parts, a reset and a decay happen once
                model.count.zero_()
                model.total *= 0.5
            optimizer.zero_grad()
            if method == "evaluation":
                torch.no_grad()(batch.map)(model)
            else:
                batch.backward(lambda x: error(model(x))) if method == "backward" else error(
                    batch.map(model)
                ).backward()
                optimizer.step()
            seen.append({name: buffer.clone() for name, buffer in model.named_buffers()})
        return list(model.parameters()), seen, [int(each["count"]) % 2**50 for each in seen]

    assert_matches_one_process(scenario, size)


def test_a_mean_the_first_parts_value_and_a_buffer_that_a_graph_has_saved(transport):
    def scenario(job):
        model = nn.Linear(3, 3, bias=False)
        for name in ("level", "first"):
            model.register_buffer(name, torch.ones(()))
        instep.replicate(model, buffers={"level": "mean", "first": "rank0"})

        def forward(x):
            model.first += batch.part + 5
            return model(torch.ones_like(x)) * model.level.add_(batch.part)

        (batch,) = batches_of(job, rows=4)
        batch.map(forward).sum().backward()
        return model.level.item(), model.first.item(), model.weight.grad[0, 0].item()

    assert run(scenario, 3) == [pytest.approx((2.5, 6, 10))] * 3


@pytest.mark.parametrize("count", [None, lambda x: (x[:, 0] > 1).sum()])
def test_a_moving_average_with_the_mean_rule_is_the_whole_batchs(count):
    def scenario(job):
        model = net()
        model.register_buffer("centre", torch.zeros(3))
        model.register_buffer("level", torch.tensor(7))
        job.replicate(model, buffers={"centre": "mean", "level": "mean"})

        def centred(x):
            x = x if count is None else x[x[:, 0] > 1]
            model.centre = 0.5 * model.centre + 0.5 * x.mean(0)
            return error(model(x))

        return state_after(job, model, centred, rows=31, size=11, parts=1 if job.is_reference else 8, count=count)

    assert_matches_one_process(scenario, 3)


def test_counts_of_each_ranks_own_are_still_added_up_beside_an_evaluation(transport):
    def scenario(job):
        model = net()
        model.register_buffer("seen", torch.tensor(0))
        instep.replicate(model, buffers={"seen": "sum"})
        for step in range(3):
            model.seen += 1
            job.train(model, steps=1, first=step)
            with torch.no_grad():
                for batch in batches_of(job, rows=4):
                    batch.map(lambda x: model.seen.add_(100 * len(x)))
        return int(model.seen)

    assert run(scenario, 3) == [3 * 3 + 3 * 400] * 3


def test_a_buffer_of_an_empty_container():
    def scenario(job):
        model = nn.ModuleList([net(), empty := nn.Sequential()])
        empty.register_buffer("seen", torch.tensor(0))
        instep.replicate(model, buffers={"1.seen": "sum"})
        (batch,) = batches_of(job, rows=8)
        batch.map(lambda x: empty.seen.add_(len(x)))
        return int(empty.seen)

    assert run(scenario) == [8, 8]


CHANGES = {
    "in place": lambda model, name: getattr(model, name).add_(1),
    "through data": lambda model, name: getattr(model, name).data.add_(1),
    "assigned": lambda model, name: setattr(model, name, getattr(model, name) + 1),
    "resized": lambda model, name: setattr(model, name, torch.zeros(5)),
}


@pytest.mark.parametrize("how", CHANGES)
@pytest.mark.parametrize("size", [1, 3])
def test_buffers_that_a_part_changes_without_a_rule_are_all_named(how, size):
    def scenario(job):
        model = net()
        for name, length in {"small": 1, "large": 10_000, "constant": 2, "local": 2}.items():
            model.register_buffer(name, torch.zeros(length))
        model.register_buffer("cache", torch.zeros(2), persistent=False)

        def loss_of(x):
            for name in ("small", "large", "cache", "local"):
                CHANGES[how](model, name)
            return error(model(x))

        state_after(job, instep.replicate(model, ignore="local"), loss_of, parts=2)

    assert_raised(
        results := launch(scenario, size),
        instep.InstepError,
        "large, small of Sequential, at test_buffers_in_parts.py",
        "buffers=",
    )
    assert ("cache" in results[0].text) == (how != "resized") and "constant" not in results[0].text


def test_a_late_write_through_data_in_one_part_is_found_and_one_outside_the_parts_is_none():
    def scenario(job):
        model = net()
        model.register_buffer("level", torch.full((2,), torch.nan))
        model.register_buffer("rare", torch.zeros(2))
        instep.replicate(model)
        for batch in batches_of(job, rows=400, size=4):
            model.rare.data += 1
            batch.map(lambda x: model.rare.data.add_(batch.index >= 20 and batch.part == 3)).sum().item()

    assert_raised(launch(scenario), instep.InstepError, ": rare of Sequential,")


OBSERVERS = {
    "extremes": quantization.MinMaxObserver,
    "by channel": lambda: quantization.PerChannelMinMaxObserver(ch_axis=1),
    "moving": lambda: quantization.MovingAverageMinMaxObserver(0.3),
    "moving by channel": lambda: quantization.MovingAveragePerChannelMinMaxObserver(0.3, ch_axis=1),
}


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("kind", OBSERVERS)
def test_observers_end_as_in_one_process(kind):
    def scenario(job):
        model = job.replicate(nn.Sequential(OBSERVERS[kind](), net()))
        return state_after(job, model, lambda x: error(model(x) if x[0, 0] > 0.5 else model[1](x)), rows=49)

    assert_matches_one_process(scenario, 3, tolerance=1e-6)


@pytest.mark.devices("cpu")
def test_a_histogram_counts_every_value_once():
    def scenario(job):
        observer = job.replicate(quantization.HistogramObserver(bins=8))
        for batch in batches_of(job, rows=601, size=100):
            batch.map(observer)
        return observer.state_dict()

    *results, expected = run(scenario, 3, reference=True)
    assert results[2]["histogram"].sum() == pytest.approx(601 * 3)
    torch.testing.assert_close(results[2].pop("histogram"), expected.pop("histogram"), rtol=0, atol=30)
    torch.testing.assert_close(results[2], expected)


@pytest.mark.parametrize("normalise", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
@pytest.mark.devices("cpu")
def test_a_spectral_norm_iterates_once_for_each_batch(normalise):
    def scenario(job):
        model = job.replicate(normalise(nn.Linear(3, 3)))
        return state_after(job, model, lambda x: error(model(x)), parts=1 if job.is_reference else 4)

    assert_matches_one_process(scenario, 3)


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("version", [0, 1])
def test_quantisation_aware_training_is_the_same_on_any_number_of_ranks(version):
    def scenario(job):
        warnings.simplefilter("ignore")
        model = nn.Sequential(quantization.QuantStub(), nn.Linear(3, 3)).float()
        model.qconfig = quantization.get_default_qat_qconfig(version=version)
        torch.set_default_dtype(torch.float32)
        model = instep.replicate(quantization.prepare_qat(model))
        return state_after(type(job)(0, 1), model, lambda x: error(model(x)), rows=49)

    torch.testing.assert_close(run(scenario, 3)[2], alone(scenario))

"""Buffers after a plain backward pass, where each rank counts as one part."""

import contextlib
import io
import sys
import types

import pytest
import torch
from torch import nn

import instep
from instep._torch.layers import LayerKind, updated_buffers
from support.ranks import assert_raised, assert_same_bits, data, error, launch, like_one_process, net, run, sgd


def test_persistent_buffers_are_copied_from_rank_zero_and_caches_only_start_there(transport):
    def scenario(job):
        model = nn.Sequential(net(), nn.BatchNorm1d(3))
        model.register_buffer("cache", torch.full((2,), job.rank), persistent=False)
        model.register_buffer("local", torch.full((2,), job.rank))
        model.register_buffer("large", torch.full((100_000,), job.rank == 0))
        model.register_buffer("expanded", torch.full((1, 2), job.rank).expand(3, 2))
        instep.replicate(model, ignore=["loc*"])
        assert model.cache.tolist() == [0, 0] and model.large.all() and not model.expanded.any()
        model.cache += job.rank
        expected = nn.BatchNorm1d(3)
        for step in range(3):
            expected(model[0](data(0, step)))
            job.train(model, steps=1, first=step)
        assert_same_bits(dict(model[1].named_buffers()), dict(expected.named_buffers()))
        assert model.cache.tolist() == model.local.tolist() == [job.rank] * 2

    run(scenario, 3)


def test_buffers_that_are_added_rebound_and_grown(transport):
    def scenario(job):
        (model := net()).register_buffer("first", torch.zeros(()))
        job.train(job.replicate(model, buffers={"*": "rank0"}))
        for name in ["history", "count"][:: -1 if job.rank else 1]:
            model.register_buffer(name, torch.zeros(()) if name == "count" else torch.zeros(0))
        model.register_buffer(f"only_on_{job.rank}", torch.ones(1))
        for step in range(3):
            model.count = model.count + 1 + job.rank
            model.history = torch.cat([model.history, torch.full((1 + job.rank,), step)])
            job.train(model, steps=1)
        return model.count.item(), model.history.tolist()

    assert run(scenario) == [(3, [0, 1, 2])] * 2


@like_one_process
def test_a_buffer_that_a_graph_still_needs_is_copied_at_the_step(job):
    model = nn.Linear(3, 3)
    model.register_buffer("scale", torch.ones(3))
    optimizer = sgd(job.replicate(model, buffers={"scale": "rank0"}))

    def loss_of(rank, step):
        model.scale = data(rank, step, 3)
        return error(model(data(rank, step)) * model.scale)

    for step in range(4):
        optimizer.zero_grad()
        first, second = job.mean(lambda r: loss_of(r, step)), job.mean(lambda r: loss_of(r, step + 9))
        first.backward()
        second.backward(retain_graph=True)
        second.backward(retain_graph=True)
        optimizer.step()
        assert job.is_reference or torch.equal(model.scale, data(0, step + 9, 3))
    return model


class Normaliser(nn.Module):
    def __init__(self):
        super().__init__()
        for name in ("running_mean", "count", "peak", "constant"):
            self.register_buffer(name, torch.zeros(()))

    def forward(self, x):
        self.running_mean.data += x.sum()
        self.count += len(x)
        self.peak = self.peak.maximum(x.max())
        return x


def test_the_error_lists_all_that_training_changes_and_guesses_no_rule(transport):
    results = launch(lambda job: job.train(job.replicate(nn.Sequential(Normaliser(), net(), nn.BatchNorm1d(3)))), 3)
    assert_raised(results, instep.InstepError, "changes these: 0.count, 0.peak, 0.running_mean.\n", "{name: rule}")


@pytest.mark.parametrize("through_data", [False, True])
def test_a_buffer_that_diverges_late_in_a_run(through_data):
    def scenario(job):
        (model := net()).register_buffer("count", torch.zeros(()))
        job.replicate(model)
        for step in range(26):
            (model.count.data if through_data else model.count).add_(1 + job.rank * (step == 21))
            job.train(model, steps=1)[0].bias.sum().item()

    assert_raised(launch(scenario), instep.InstepError, "changes these: count")


@pytest.mark.devices("cpu")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@like_one_process
def test_torchs_own_layers_need_no_rule(job):
    observers = torch.ao.quantization.MinMaxObserver(), torch.ao.quantization.PerChannelMinMaxObserver(1)
    model = job.replicate(nn.Sequential(*observers, torch.ao.quantization.MovingAverageMinMaxObserver(), net()))
    return job.train(model, steps=12)[:2].state_dict()


def test_observers_are_recognised_by_their_class_and_not_by_its_name(monkeypatch):
    namesake = type("MinMaxObserver", (nn.Module,), {"__module__": "torch_extension"})
    assert updated_buffers(namesake()) == (LayerKind.OTHER, [])
    monkeypatch.setitem(sys.modules, "torchao.quantization.pt2e", types.SimpleNamespace(MinMaxObserver=namesake))
    assert updated_buffers(type("Subclass", (namesake,), {})()) == (LayerKind.MIN_MAX, ["min_val", "max_val"])


class BatchNormInNameOnly(nn.Identity):
    pass


class RenamedNorm(nn.BatchNorm1d):
    pass


@pytest.mark.devices("cpu")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("how", ["script", "trace", "load"])
def test_scripted_norm_layers_are_recognised_by_their_class(how):
    model = nn.Sequential(nn.BatchNorm1d(3), nn.BatchNorm1d(3, momentum=0.5), RenamedNorm(3), BatchNormInNameOnly())
    model = torch.jit.trace(model.eval(), torch.ones(2, 3)) if how == "trace" else torch.jit.script(model)
    if how == "load":
        torch.jit.save(model, file := io.BytesIO())
        model = torch.jit.load(io.BytesIO(file.getvalue()))
    assert [updated_buffers(each)[0] is LayerKind.NORM for each in model.modules()] == [False, True, True, True, False]


def test_buffers_that_differ_in_shape_at_the_start():
    def scenario(job):
        model = net()
        model.register_buffer("queue", torch.zeros(2 + job.rank))
        instep.replicate(model)

    assert_raised(launch(scenario), instep.MismatchError, "queue", "[2]", "[3]", "ignore=")


class DataStatistics(nn.Module):
    """It has no parameter, so no gradient reaches it."""

    def __init__(self):
        super().__init__()
        self.register_buffer("count", torch.tensor(2**60))
        self.register_buffer("total", torch.ones(3))
        self.register_buffer("lowest", torch.full((3,), torch.inf))
        self.register_buffer("highest", torch.full((3,), -torch.inf), persistent=False)

    def forward(self, x):
        self.count += len(x)
        self.total = self.total + x.detach().sum(0)
        self.lowest, self.highest = self.lowest.minimum(x.detach().amin(0)), self.highest.maximum(x.detach().amax(0))
        return x


RULES = {"*count": "sum", "*total": "sum", "*lowest": "min", "*highest": "max"}


@like_one_process
def test_buffers_with_rules_see_every_ranks_data(job):
    inner, apart, results = nn.Sequential(DataStatistics(), net()), DataStatistics(), []
    model = nn.Sequential(job.replicate(apart, buffers=RULES), job.replicate(inner, buffers=RULES))
    optimizer = sgd(model)
    for step in range(6):
        optimizer.zero_grad()
        if step == 4:  # a resume, on all ranks
            model.load_state_dict({key: value + 7 for key, value in model.state_dict().items()})
        for is_local in ([False], [True, False], [True, True])[step % 3]:
            with job.no_sync() if is_local else contextlib.nullcontext():
                job.mean(lambda r: error(model(data(r, step, 2 + r, 3)))).backward()
        optimizer.step()
        results.append({name: buffer.clone() for name, buffer in model.named_buffers()})
    return [results, [int(result[key]) - 2**60 for result in results for key in ("0.count", "1.0.count")]]


def test_a_mean_a_reset_and_a_buffer_that_grows(transport):
    def scenario(job):
        model = net()
        model.register_buffer("level", torch.zeros(2).half())
        model.register_buffer("bins", torch.ones(1, dtype=torch.int32))
        model.register_buffer("other", torch.zeros(1))
        instep.replicate(model, buffers={"level": "mean", "bins": "sum", "other": "rank0"})
        model.level += 30_000 + 16 * job.rank
        model.other += job.rank + 1
        model.bins = torch.cat([model.bins + 1, torch.ones_like(model.bins)])
        job.train(model, steps=2)
        grown = model.bins.tolist()
        model.bins.zero_()
        instep.sync(model)
        model.bins += 1
        instep.verify(job.train(model, steps=2))
        return model.level.tolist(), model.other.tolist(), grown, model.bins.tolist()

    assert run(scenario, 3) == [([30_016] * 2, [1], [4, 3], [3, 3])] * 3


def test_the_mean_of_a_complex_buffer():
    def scenario(job):
        (model := net()).register_buffer("phase", torch.zeros((), dtype=torch.complex64))
        instep.replicate(model, buffers={"phase": "mean"})
        model.phase += job.rank * (1 + 2j)
        return job.train(model, steps=1).phase.item()

    assert run(scenario) == [0.5 + 1j] * 2


def test_a_buffer_with_a_rule_must_have_one_shape():
    def scenario(job):
        model = job.replicate(nn.Sequential(DataStatistics(), net()), buffers=RULES)
        model[0].total = torch.zeros(1 + job.rank)
        with pytest.raises(instep.MismatchError, match=r"the sum of the buffer 0\.total(.|\n)*\[2\]"):
            job.train(model[1])
        model[0].total = torch.ones(3)
        instep.verify(job.train(model))

    run(scenario)


def test_a_buffer_with_a_rule_belongs_to_one_model():
    def scenario(job):
        both = nn.Sequential(job.replicate(DataStatistics(), buffers=RULES), net())
        with pytest.raises(instep.InstepError, match="has a rule, and Sequential holds it too"):
            instep.replicate(both)
        job.train(instep.replicate(both, ignore="0.*"), steps=1)
        return int(both[0].count) - 2**60

    assert run(scenario) == [10, 10]


def test_a_model_with_rules_may_be_dropped_at_different_moments():
    def scenario(job):
        model, statistics = job.replicate(net()), job.replicate(DataStatistics(), buffers=RULES)
        for rank in range(job.size):
            statistics = None if rank == job.rank else statistics
            job.train(model, steps=2)
        instep.verify(model)

    run(scenario)

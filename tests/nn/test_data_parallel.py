"""`instep.DataParallel` splits a module's own methods as it does `forward`."""

import copy
import threading

import pytest
import torch
from torch import nn

import instep
from support.ranks import assert_matches_one_process, data, error, grads, net

pytestmark = pytest.mark.devices("cpu")
calls = []


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head, self.width = net(), nn.Linear(3, 3), 3
        self.head.weight = self.body[0].weight

    def features(self, x, scale=1):
        calls.append((len(x), threading.get_ident(), torch.is_grad_enabled()))
        return {"values": self.body(x) * scale, "kind": "plain"}

    def forward(self, x):
        return self.head(self.features(x)["values"])


@pytest.mark.parametrize(("devices", "rows", "chunks"), [(1, 5, [5]), (2, 5, [2, 3]), (4, 8, [2] * 4), (4, 2, [1, 1])])
def test_outputs_and_gradients_equal_one_batch(devices, rows, chunks):
    model, x = Model(), data(0, 0, rows, 3)
    parallel = instep.DataParallel(copy.deepcopy(model), ["cpu"] * devices)
    for call in (lambda m: m(x), lambda m: m.features(x=x, scale=2)["values"]):
        expected = call(model)
        calls.clear()
        output = call(parallel)
        assert sorted(size for size, _, _ in calls) == chunks
        assert all(thread != threading.get_ident() for _, thread, _ in calls)
        error(output).backward(), error(expected).backward()
        torch.testing.assert_close([output, grads(parallel.module)], [expected, grads(model)])


def test_modes_attributes_and_keys():
    parallel = instep.DataParallel(Model(), ["cpu", "cpu"])
    with torch.no_grad(), torch.autocast("cpu"):
        output = parallel(data(0, 0))
    assert output.dtype == torch.bfloat16 and not output.requires_grad and parallel.width == 3
    assert list(parallel.state_dict()) == list(nn.DataParallel(Model()).state_dict())
    assert copy.deepcopy(parallel).features(data(0, 0))["kind"] == "plain"


def test_buffers_follow_the_first_chunk():
    parallel, first = instep.DataParallel(nn.BatchNorm1d(3), ["cpu", "cpu"]), nn.BatchNorm1d(3)
    parallel(data(0, 0, 8, 3)), first(data(0, 0, 8, 3)[:4])
    torch.testing.assert_close(parallel.module.state_dict(), first.state_dict())


def test_errors_reach_the_caller():
    parallel = instep.DataParallel(Model(), ["cpu", "cpu"])
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        parallel(torch.ones(4, 7))
    with pytest.raises(instep.InstepError, match="do not split alike"):
        parallel.features(torch.ones(4, 3), torch.ones(1, 3))
    with pytest.raises(instep.InstepError, match="empty"):
        instep.DataParallel(Model(), [])


def test_inside_each_rank():
    def scenario(job):
        model = job.replicate(Model())
        job.train(model if job.is_reference else instep.DataParallel(model, ["cpu", "cpu"]))
        return model

    assert_matches_one_process(scenario)

"""Buckets are launched during backward, also after anything that has upset the plan."""

import pytest
from torch import nn

import instep
from support import sim
from support.models import linear_layers
from support.ranks import data, error, run, sgd

pytestmark = pytest.mark.devices("sim")  # which records the launches


def early_launches(job, model, skips=False):
    """Train for a step, and return the collectives launched by the time that backward leaves the first layer."""
    optimizer, x, before, early = sgd(model), data(job.rank, 0).requires_grad_(), len(sim.native.launches()), []
    first = x * 1
    first.register_hook(lambda _: early.extend(what for _, what in sim.native.launches()[before:]))
    optimizer.zero_grad()
    instep.skip() if skips else error(model(first)).backward()
    optimizer.step()
    return early


def append(job, model):
    model.append(nn.Linear(3, 3))
    del model[-2]


def add_a_lazy_layer(job, model):
    model[3] = nn.LazyLinear(3)
    model(data(0, 0))


def unfreeze(job, model):
    model[-1].requires_grad_(False)
    instep.replicate(model, bucket_cap_mb=1e-5)
    for _ in range(3):
        early_launches(job, model)
    model[-1].requires_grad_(True)


def start_with_a_skip(job, model):
    instep.replicate(model, bucket_cap_mb=1e-5)
    early_launches(job, model, skips=job.rank == 0)


def start_with_all_skipping(job, model):
    instep.replicate(model, bucket_cap_mb=1e-5)
    early_launches(job, model, skips=True)


def grow(job, model):
    del model[-1]
    for _ in range(3):
        early_launches(job, model)
    model.append(nn.Linear(3, 3))


@pytest.mark.parametrize(
    "upset", [append, grow, add_a_lazy_layer, unfreeze, start_with_a_skip, start_with_all_skipping]
)
def test_overlap_comes_back(upset):
    def scenario(job):
        model = job.replicate(linear_layers(6), bucket_cap_mb=1e-5)
        steady = [len(early_launches(job, model)) for _ in range(3)][-1]
        upset(job, model)
        return steady, [len(early_launches(job, model)) for _ in range(7)][-1]

    assert run(scenario) == [(12, 12)] * 2


def test_overlap_comes_back_after_a_gradient_came_twice():
    def scenario(job):
        model = job.replicate(linear_layers(2), bucket_cap_mb=1e-5)
        counts = [len(early_launches(job, model)) for _ in range(3)]
        with model[0].weight.register_hook(lambda _: model[1].bias.grad.mul_(2).tolist() and None):
            early_launches(job, model)
        counts += [len(early_launches(job, model)) for _ in range(101)]
        return counts[2], counts[3], counts[-1]

    assert run(scenario) == [(4, 3, 4)] * 2


def test_the_first_bucket_is_small():
    def scenario(job):
        model = job.replicate(nn.Sequential(nn.Linear(3, 256), *(nn.Linear(256, 256, bias=False) for _ in range(9))))
        return [early_launches(job, model) for _ in range(3)][-1]

    layer = 8 * 256 * 256
    sizes = [2 * layer, 7 * layer + 8 * 256 + 8 * 3 * 256]
    assert run(scenario)[0] == [f"all-reduce of {size} bytes" for size in sizes]


def test_sync_batch_norm_gathers_into_one_tensor():
    def scenario(job):
        instep.SyncBatchNorm(3)(data(job.rank, 0))
        return sim.native.launches()

    connecting, *others = (what for _, what in run(scenario)[0])
    assert (connecting, others) == ("all-reduce of 4 bytes", ["all-gather of 56 bytes"])

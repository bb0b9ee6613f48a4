"""Memory and kernels, beside stock DDP's. The memory is torch's allocator's, without the library's own buffers."""

import functools

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel as Stock

import instep
from support import platforms
from support.ranks import data, error, run

WRAPPERS = {
    "no sync": lambda model, **_: model,
    "stock": Stock,
    "stock with bucket views": functools.partial(Stock, gradient_as_bucket_view=True),
    "instep": instep.replicate,
}


def costs(job, wrap, width, depth, rows, kind):
    """Measure the costs of steady steps. A bucket holds two layers."""
    torch.set_default_dtype(torch.float32)
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(depth)))
    with torch.device("cpu"):  # stock DDP makes its own tensors on the default device
        wrapped = wrap(model, bucket_cap_mb=max(1, 8 * width * width / 2**20))
    optimizer, x = kind(model.parameters(), 0.01), data(job.rank, 0, rows, width)
    torch.set_default_device(None)

    def loss_of(*_):
        platforms.synchronise()  # the library holds on to a tensor until its collective has ended
        return error(wrapped(x))

    train = functools.partial(job.train, wrapped, loss_of, 3, optimizer)
    train()
    platforms.synchronise()
    platforms.current.reset_peak()
    kernels = platforms.current.kernels_launched_by(train)
    return {"MB": platforms.current.peak_bytes() / 2**20, "kernels": kernels / 3}


def measured(unit, *workload):
    return {name: run(lambda job: costs(job, wrap, *workload))[0][unit] for name, wrap in WRAPPERS.items()}


def formatted(figures):
    return ", ".join(f"{name} {figure:.1f}" for name, figure in figures.items())


@pytest.mark.parametrize(
    ("most", "rows_per_width", "kind"),
    [("activations", 1, torch.optim.SGD), ("gradients", 1 / 32, torch.optim.SGD), ("state", 1 / 32, torch.optim.Adam)],
)
def test_peak_memory(record_property, most, rows_per_width, kind):
    width = 2048 if platforms.current.name == "cuda" else 384
    peaks = measured("MB", width, 8, int(rows_per_width * width), kind)
    record_property(f"Peak MB, mostly {most}", formatted(peaks))
    bound = peaks["stock with bucket views" if most == "activations" else "stock"]
    assert peaks["instep"] <= bound + 0.1  # the drift check has a table of 72 KB


def test_kernels(record_property):
    kernels = measured("kernels", 32, 24, 8, torch.optim.SGD)
    record_property("Kernels in a step, 48 parameters", formatted(kernels))
    assert 0 < kernels["no sync"] < kernels["instep"] <= kernels["stock"]

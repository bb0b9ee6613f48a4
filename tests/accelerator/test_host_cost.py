"""A step on a GPU is often bound by the host. Its Python calls are exact, so a test can count them."""

import statistics
import sys
from pathlib import Path

import torch
from torch import nn

import instep
from support.ranks import data, run

PACKAGE = str(Path(instep.__file__).parent)


def calls_in_a_steady_step(job, tensors):
    """Count the Python calls in a steady step with four buckets."""
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(tensors // 2)))
    instep.replicate(model, bucket_cap_mb=sum(each.nbytes for each in model.parameters()) / 4 / 2**20)
    optimizer, x = torch.optim.SGD(model.parameters(), 0.0), data(job.rank, 0, 2, 8)
    torch.set_default_device(None)

    def step(profile=None):
        sys.setprofile(profile)
        optimizer.zero_grad()
        loss = model(x).sum()
        loss.register_hook(lambda _: sys.setprofile(profile))  # on autograd's thread
        loss.backward()
        optimizer.step()
        sys.setprofile(None)

    def count():
        files = []
        step(lambda frame, event, _: files.append(frame.f_code.co_filename) if event == "call" else None)
        calls = sum(name.startswith(PACKAGE) for name in files)
        step()
        return calls

    for _ in range(6):
        step()
    return statistics.median(count() for _ in range(5))


def test_python_calls_in_a_steady_step_do_not_grow_with_the_tensors(record_property, monkeypatch):
    monkeypatch.setenv("INSTEP_TRANSPORT", "group")
    few, many = (run(lambda job, tensors=tensors: calls_in_a_steady_step(job, tensors))[0] for tensors in (20, 220))
    for_a_tensor = (many - few) / 200
    for_a_step = few - 20 * for_a_tensor
    record_property("Python calls in a step", f"{for_a_step:.0f}, and {for_a_tensor:.1f} for each tensor")
    assert few > 0 and for_a_tensor < 0.5

"""A missing `set_epoch` is found even if the check's steps end within the first epoch."""

import runpy

import pytest

from support.checking import check
from support.scripts import write

START = """
    import itertools
    import torch
    from torch.utils.data import DataLoader, DistributedSampler

    ddp, epochs, samples = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 3)), 1, torch.randn(64, 3)
    optimizer, sampler = torch.optim.SGD(ddp.parameters()), DistributedSampler(samples)

    def one_pass(sampler=sampler):
        for step, x in enumerate(DataLoader(samples, 4, sampler=sampler)):
            optimizer.zero_grad()
            ddp(x).square().mean().backward()
            optimizer.step()

    def one_line():
        for x in DataLoader(samples, 4, sampler=sampler): ddp(x).square().mean().backward(); optimizer.step()

    def reshuffle(epoch):
        sampler.set_epoch(epoch)

    def finish(epoch):
        reshuffle(epoch + 1)
"""
REPEATS = [
    "for epoch in range(epochs + 1): one_pass()",
    "for epoch in itertools.count(): one_line()",
    "sampler.set_epoch(0)\n    while True: one_pass()",
]
DOES_NOT = [
    "one_pass()",
    "for epoch in range(epochs): one_pass()",
    "for epoch in range(9): sampler.set_epoch(epoch); one_pass()",
    "for epoch in range(9): one_pass(); finish(epoch)",
    "for epoch in range(9): one_pass(); sampler.epoch += 1",
    "for epoch in range(9): one_pass(DistributedSampler(samples, seed=epoch))",
    "for epoch in range(9): one_pass(DistributedSampler(samples, shuffle=False))",
]


@pytest.mark.parametrize("loop", REPEATS + DOES_NOT)
@pytest.mark.quick(5)
def test_a_check_that_ends_within_the_first_epoch(tmp_path, loop):
    script = write(tmp_path, f"{START}\n    {loop.replace(': ', ':' + chr(10) + ' ' * 8)}\n")
    status, result = check(lambda: runpy.run_path(str(script)), steps=3)
    expected = [("sampler-epoch", 16 if "one_line" in loop else 10)] if loop in REPEATS else []
    assert [(finding["code"], finding["line"]) for finding in result["findings"]] == expected
    assert status == len(expected)

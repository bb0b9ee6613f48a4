"""A correct script exits silently, whatever objects it still holds. On Windows it is told why it cannot start."""

import sys

import pytest

from support import scripts

pytestmark = pytest.mark.devices("cpu")

HOLDS_EVERYTHING = """
    import os, sys
    import torch
    import torch.distributed as dist
    import instep

    def rows(index, count):
        return (torch.ones(3) for _ in range(20))

    def paused(context):
        with context:
            yield

    dist.init_process_group("gloo")
    instep.init(seed=0)
    samples = torch.ones(40, 3)
    model, wrapped = instep.replicate(torch.nn.Linear(3, 1)), instep.DistributedDataParallel(torch.nn.Linear(3, 1))
    optimizer = torch.optim.SGD([*model.parameters(), *wrapped.parameters()], 0.1)
    sources = [
        instep.Batches(samples, 4),
        instep.Batches(samples, 4, parts=4, bitwise=True, balance=True),
        instep.Batches(samples, 4, sampler=range(40)),
        instep.Batches(rows, 4),
    ]
    loops = [iter(each) for each in sources]
    for loop in loops * 2:
        optimizer.zero_grad()
        next(loop).backward(lambda x: (model(x) + wrapped(x)).mean())
        optimizer.step()
    loader = torch.utils.data.DataLoader(samples, 2, sampler=instep.DistributedSampler(samples))
    loops += [iter(loader), paused(instep.no_sync(model))]
    for loop in loops[len(sources) :]:
        next(loop)
    # Python empties the modules that are still held, the oldest last. So this is freed when instep's names are gone.
    os.held = loops, sources, model, wrapped, optimizer, dist.group.WORLD
    sys.held = list(sys.modules.values()), instep._engine.runtime.runtime
    del loop, loops
    dist.destroy_process_group()
    print("done")
"""


def test_what_is_freed_after_the_modules_prints_nothing(tmp_path):
    command, port = [sys.executable, scripts.write(tmp_path, HOLDS_EVERYTHING)], str(scripts.reserve_port())
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": "2"}
    with scripts.started(command, RANK="1", **job):
        output = scripts.finish(command, RANK="0", **job)
    assert "done" in output and "Exception ignored" not in output, output


def test_windows_is_told_what_instep_needs():
    output = scripts.finish([sys.executable, "-c", "import sys; sys.platform = 'win32'; import instep"], status=1)
    assert "ImportError: instep needs Linux or macOS" in output

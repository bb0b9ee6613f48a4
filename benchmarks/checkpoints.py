"""Times `save` and `load`, and measures what `load` adds to a rank's memory. Run it under torchrun.

The model is of tensors of 16 MB, with SGD's momentum sharded, so the state is twice the model's size.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn

import instep

TENSOR_MB, TURNS = 16, 5


def seconds_for(work, afterwards=lambda outcome: None):
    times = []
    for _ in range(TURNS):
        dist.barrier()
        start = time.perf_counter()
        outcome = work()
        times.append(time.perf_counter() - start)
        afterwards(outcome)
        del outcome
    return statistics.median(times)


def added_mb(work):
    Path("/proc/self/clear_refs").write_text("5")  # this resets the peak of resident memory
    before = psutil.Process().memory_info().rss / 2**20
    work()
    peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    return int(peak.split()[1]) / 1024 - before


def row_for(megabytes, job, folder):
    model = instep.replicate(nn.ParameterList(torch.randn(TENSOR_MB << 18) for _ in range(megabytes // TENSOR_MB)))
    optimizer = instep.shard(torch.optim.SGD(model.parameters(), 0.1, 0.9))
    sum(parameter.sum() for parameter in model).backward()
    optimizer.step()
    optimizer.zero_grad()
    path, state = f"{folder}/run.pt", {"model": model, "optimizer": optimizer}
    times = [
        seconds_for(lambda: job.rank == 0 and [each.detach().clone() for each in model]),
        seconds_for(lambda: instep.save(path, model=model, wait=False), lambda _: instep.save(f"{folder}/empty.pt")),
        seconds_for(lambda: dcp.async_save(model.state_dict(), checkpoint_id=f"{folder}/dcp"), lambda it: it.result()),
        seconds_for(lambda: instep.save(path, model=model)),
        seconds_for(lambda: instep.save(path, **state)),
        seconds_for(lambda: instep.load(path, **state)),
    ]
    memory = instep.gather(torch.tensor([added_mb(lambda: instep.load(path, **state))])).tolist()
    instep.release(model)
    return [megabytes, *(f"{each:.2f}" for each in times), f"{memory[0]:.0f}", f"{max(memory[1:]):.0f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("megabytes", type=int, nargs="*", default=[96, 1024], help="sizes of the model")
    job = instep.init()
    heads = ["Model, MB", "Its copy, s", "`wait=False`", "`async_save`", "`save`", "`save` with the optimizer"]
    heads += ["`load` of both", "MB that `load` adds, rank 0", "Other ranks"]
    with tempfile.TemporaryDirectory() as own_folder:
        dist.broadcast_object_list(folders := [own_folder])
        rows = [row_for(megabytes, job, folders[0]) for megabytes in parser.parse_args().megabytes]
    for row in [heads, ["---"] * len(heads), *rows]:
        job.print("|", " | ".join(map(str, row)), "|")


if __name__ == "__main__":
    main()

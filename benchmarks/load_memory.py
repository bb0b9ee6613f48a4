"""Measures the time of `load`, and what it adds to each rank's peak memory, for a model with AdamW's state.

Run it under torchrun with MALLOC_MMAP_THRESHOLD_=131072, or memory that was freed earlier hides the peak. That is the
kernel's VmHWM, which counts the pages of a mapped file as well. The file is new, so it is read from the page cache.
"""

import argparse
import os
import re
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import instep

TENSOR_MB = 16


def status_bytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def row_for(title, path, **things):
    dist.barrier()
    Path("/proc/self/clear_refs").write_text("5")  # this resets the peak of resident memory
    before, start = status_bytes("VmRSS"), time.perf_counter()
    instep.load(path, **things)
    seconds, size = time.perf_counter() - start, os.path.getsize(path)
    added = instep.gather(torch.tensor([(status_bytes("VmHWM") - before) / size])).tolist()
    return [title, f"{size / 1e9:.2f}", f"{seconds:.2f}", f"{added[0]:.2f}", f"{max(added[1:], default=0):.2f}"]


def rows_for(megabytes, path):
    model = instep.replicate(nn.ParameterList(torch.ones(TENSOR_MB << 18) for _ in range(megabytes // TENSOR_MB)))
    optimizer = torch.optim.AdamW(model.parameters())
    sum(parameter.sum() for parameter in model).backward()
    optimizer.step()
    optimizer.zero_grad()
    instep.save(path, model=model, optimizer=optimizer)
    optimizer = torch.optim.AdamW(model.parameters())
    return [
        row_for("A fresh optimizer", path, model=model, optimizer=optimizer),
        row_for("An optimizer with state", path, model=model, optimizer=optimizer),
        row_for("The model alone", path, model=model),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("megabytes", type=int, nargs="?", default=640, help="the model's size, a third of the file's")
    job = instep.init()
    heads = ["`load` into", "File, GB", "Seconds", "Added peak over the file's size, rank 0", "Other ranks"]
    with tempfile.TemporaryDirectory() as own_folder:
        dist.broadcast_object_list(folders := [own_folder])
        rows = rows_for(parser.parse_args().megabytes, f"{folders[0]}/run.pt")
    for row in [heads, ["---"] * len(heads), *rows]:
        job.print("|", " | ".join(row), "|")


if __name__ == "__main__":
    main()

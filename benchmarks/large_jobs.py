"""What the ways to fit a large batch or model cost, in time and in memory. Run it under torchrun.

For `--peaks`, set MALLOC_MMAP_THRESHOLD_=65536, so that resident memory is what is in use. That slows a step down, so
times are taken in a run of their own.
"""

import argparse
import functools
import gc
from pathlib import Path

import torch
from load_memory import status_bytes
from parts import Rows, Ways, measure
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn import functional as F
from torch.utils.data import DataLoader, DistributedSampler

import instep

ENCODER, PART, TOKENS = "sentence-transformers/all-MiniLM-L6-v2", 8, 64
WIDTH, LAYERS = 512, 8


def contrastive(job, parts_each, recompute):
    """Make a step of SimCSE: two views of each text, by dropout, and the rest of the batch as negatives."""
    from transformers import AutoModel

    model = instep.replicate(AutoModel.from_pretrained(ENCODER, add_pooling_layer=False).train())
    optimizer, parts = torch.optim.SGD(model.parameters(), 1e-5), parts_each * job.size
    batches = iter(instep.Batches(Rows(torch.randint(1000, 30000, (999, TOKENS))), parts * PART, parts=parts))

    def views(ids):
        return F.normalize(model(ids.repeat(2, 1)).last_hidden_state.mean(1)).chunk(2)

    def step():
        optimizer.zero_grad()
        left, right = next(batches).map(views, recompute=recompute)
        F.cross_entropy(20 * left @ right.T, torch.arange(len(left))).backward()
        optimizer.step()

    return step


def transformer(job, way):
    """Make an AdamW step of a Transformer of 25M parameters, with one part for each rank."""
    layers = (nn.TransformerEncoderLayer(WIDTH, 8, 4 * WIDTH, batch_first=True) for _ in range(LAYERS))
    model, rows = nn.Sequential(*layers), Rows(torch.randn(2, TOKENS, WIDTH))
    if "FSDP2" in way:
        mesh = init_device_mesh("cpu", (job.size,))
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
    else:
        instep.replicate(model)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    optimizer = instep.shard(optimizer) if way == "shard" else optimizer
    is_plain = way == "A plain FSDP2 loop"
    batches = iter(
        DataLoader(rows, 2, sampler=DistributedSampler(rows)) if is_plain else instep.Batches(rows, 2 * job.size)
    )

    def step():
        optimizer.zero_grad()
        batch = next(batches)
        model(batch).square().mean().backward() if is_plain else batch.backward(lambda x: model(x).square().mean())
        optimizer.step()

    return step


def one_part_returns(job, megabytes):
    batch = next(iter(instep.Batches(torch.arange(job.size), job.size)))
    return lambda: batch.map(lambda rank: torch.ones(megabytes << 18 if rank == 1 else 0))


def print_peaks(job, title, makers, steps=2):
    """Print what each way adds to a rank's resident memory, its model included."""
    job.print(f"\n| {title} | Peak MB |\n| --- | --- |")
    for name, make in makers.items():
        gc.collect()
        before, step = status_bytes("VmRSS"), make()
        Path("/proc/self/clear_refs").write_text("5")  # this resets the peak
        for _ in range(steps):
            step()
        job.print(f"| {name} | {max(instep.gather_objects([status_bytes('VmHWM') - before])) / 2**20:.0f} |")
        del step


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="+", choices=["recompute", "auto", "fsdp", "map"])
    parser.add_argument("--peaks", action="store_true")
    parser.add_argument("--turns", type=int, default=16)
    args, job = parser.parse_args(), instep.init(seed=0)

    def table(title, makers, warm_up=8, turns=args.turns):
        if args.peaks:
            next(iter(makers.values()))()()  # which loads the libraries
            return print_peaks(job, title, makers)
        job.print(f"\n| {title} | Step | Over the first | Sent |\n" + "| --- " * 4 + "|")
        measure(job, {name: make() for name, make in makers.items()}, turns, warm_up)

    if "recompute" in args.tables:
        cases = [(1, False), (4, False), (16, True)] if args.peaks else [(4, False), (4, True)]
        makers = {f"{each} parts, recompute={on}": functools.partial(contrastive, job, each, on) for each, on in cases}
        table(ENCODER, makers, warm_up=2)
    if "fsdp" in args.tables:
        ways = "A plain FSDP2 loop", "FSDP2", "replicate", "shard"
        table(
            "Transformer", {way: functools.partial(transformer, job, way) for way in ways}, warm_up=10
        )  # past the checks
    for name in ("mlp", "tiny") if "auto" in args.tables else ():
        ways = Ways(job, name, job.size)
        table(name, {"Fixed parts": ways.instep, "auto": functools.partial(ways.instep, parts="auto")}, 19, turns=60)
    if "map" in args.tables:
        print_peaks(job, "batch.map", {"One part returns 500 MB": lambda: one_part_returns(job, 500)}, steps=1)


if __name__ == "__main__":
    main()

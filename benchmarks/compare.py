"""Times a training step on instep, on stock DDP and with no sync. Run it under torchrun.

Each engine lives in a process of its own on every rank, so that none pays for another's hooks or
heap. They take turns at short blocks of steps, and the table gives the median block.
"""

import argparse
import dataclasses
import itertools
import json
import multiprocessing
import os
import resource
import statistics
import sys
import time
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from engines import SUITES, Instep, NoSync
from torch.distributed.tensor import DTensor
from workloads import TABLE, WITH_EMBEDDINGS, WORKLOADS

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.control_traffic import traffic_of

STEPS_IN_A_BLOCK = {"mlp": 4, "gan": 3, "tiny": 10, "supernet": 8}
NO_SYNC = "no sync"


def counters():
    groups = sys.modules["instep._engine.runtime"].runtime.groups if "instep._engine.runtime" in sys.modules else ()
    traffic = [traffic_of(getattr(group, "transport", group).control) for group in groups]
    return {
        "seconds": time.perf_counter(),
        "page_faults": resource.getrusage(resource.RUSAGE_SELF).ru_minflt,
        "bytes_sent": psutil.net_io_counters().bytes_sent,
        "exchanges": sum(each.exchanges for each in traffic),
        "control_bytes": sum(each.nbytes for each in traffic),
    }


def peak_data_bytes():
    """Peak resident memory, less the libraries' code, which all processes share."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return (int(status["VmHWM"].split()[0]) - int(status["RssFile"].split()[0])) * 1024


def flat_weights(models):
    whole = (p.full_tensor() if isinstance(p, DTensor) else p for model in models for p in model.parameters())
    return torch.cat([parameter.detach().cpu().flatten() for parameter in whole]).numpy()


def serve(label, engine, suite, name, device_type, pipe):
    """One engine on one rank: run as many steps as the pipe asks for, until it asks for none."""
    store, rank, size = next(dist.rendezvous("env://"))
    device = torch.device("cpu")
    if device_type != "cpu":
        device = torch.device(device_type, int(os.environ["LOCAL_RANK"]))
        torch.accelerator.set_device_index(device.index)
        torch.backends.cudnn.deterministic = True
    backend = dist.get_default_backend_for_device(device)
    dist.init_process_group(backend, store=dist.PrefixStore(f"{name}/{label}", store), rank=rank, world_size=size)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    own_data = torch.Generator().manual_seed(rank)
    workload = WORKLOADS[name](lambda *shape: torch.randn(shape, generator=own_data).to(device))
    models = [engine.wrap(model.to(device), workload) for model in workload.models]
    optimizers = [suite.optimizers(engine, model) for model in models]
    # This backend makes one node of each graph, as Inductor does, and needs no compiler.
    models = [torch.compile(model, backend="aot_eager") if suite.compiles else model for model in models]
    while steps := pipe.recv():
        dist.barrier()
        before = counters()
        for _ in range(steps):
            workload.step(models, optimizers)
        torch.get_device_module(device).synchronize()
        dist.barrier()
        pipe.send({key: (value - before[key]) / steps for key, value in counters().items()})
    peak = peak_data_bytes() if device_type == "cpu" else torch.accelerator.max_memory_allocated()
    torch.manual_seed(0)
    change = flat_weights(workload.models) - flat_weights(WORKLOADS[name](torch.zeros).models)
    pipe.send((workload.title, peak, change))
    dist.destroy_process_group()


def measure(name, suite, args):
    context = multiprocessing.get_context("fork" if args.device == "cpu" else "spawn")
    engines = {NO_SYNC: NoSync(), **suite.rivals, **suite.others, **suite.ours}
    if name in WITH_EMBEDDINGS and args.device == "cpu":  # NCCL has no sparse all-reduce
        engines |= suite.for_embeddings
    labels, pipes, processes = list(engines), {}, []
    for label, engine in engines.items():
        pipes[label], theirs = context.Pipe()
        arguments = label, engine, suite, name, args.device, theirs
        processes.append(context.Process(target=serve, args=arguments, daemon=True))
        processes[-1].start()
        theirs.close()

    def block(label, steps):
        pipes[label].send(steps)
        return pipes[label].recv()

    for label in labels:
        block(label, 5)  # until buckets are planned
    blocks = {label: [] for label in labels}
    for turn in range(args.blocks):
        for label in labels[turn % len(labels) :] + labels[: turn % len(labels)]:
            blocks[label].append(block(label, args.steps or STEPS_IN_A_BLOCK.get(name, 2)))
    row, changes = {}, {}
    for label, process in zip(labels, processes, strict=True):
        title, peak, changes[label] = block(label, 0)
        medians = {key: statistics.median(one[key] for one in blocks[label]) for key in blocks[label][0]}
        row[label] = medians | {"peak_bytes": peak, "blocks": [one["seconds"] for one in blocks[label]]}
        process.join()
    expected = changes[next(iter(suite.rivals))]
    for label in labels[1:]:
        off = abs(changes[label] - expected).sum() / abs(expected).sum()
        assert off <= suite.tolerance, f"the weights of {label} are off by {off:.2%} of their change"
    return title, row


def ratio(row, first, second):
    """Take the ratio within each turn, so that a machine whose speed wanders affects both alike."""
    return statistics.median(a / b for a, b in zip(row[first]["blocks"], row[second]["blocks"], strict=True))


def speedup(row, suite, engine):
    return min(ratio(row, rival, engine) for rival in suite.rivals)


def table(heading, columns, rows, cells):
    lines = [[heading, *columns], ["---"] * (1 + len(columns))]
    lines += [[title, *cells(row)] for title, row in rows.items()]
    print("\n".join(f"| {' | '.join(line)} |" for line in lines), end="\n\n")


def report(rows, suite):
    labels, ours = list(next(iter(rows.values()))), list(suite.ours)
    table("ms per step", labels, rows, lambda row: [f"{row[label]['seconds'] * 1e3:.1f}" for label in labels])
    table(
        f"the faster of {' and '.join(suite.rivals)} ÷",
        compared := [*ours, *suite.others, *(each for each in suite.for_embeddings if each in labels), NO_SYNC],
        rows,
        lambda row: [f"{speedup(row, suite, label):.2f}" for label in compared],
    )
    table("time ÷ no sync", labels[1:], rows, lambda row: [f"{ratio(row, e, NO_SYNC):.2f}" for e in labels[1:]])
    table(
        "peak MB above no sync",
        labels[1:],
        rows,
        lambda row: [f"{(row[e]['peak_bytes'] - row[NO_SYNC]['peak_bytes']) / 2**20:.0f}" for e in labels[1:]],
    )
    table(
        "MB sent per step",
        [*labels[1:], "control exchanges", "control bytes"],
        rows,
        lambda row: [
            *(f"{row[label]['bytes_sent'] / 2**20:.1f}" for label in labels[1:]),
            *(f"{row[ours[0]][key]:g}" for key in ("exchanges", "control_bytes")),
        ],
    )


def plot(rows, suite, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.8), layout="constrained")
    axes = figure.subplots()
    height = 0.8 / len(suite.ours)
    for number, label in enumerate(suite.ours):
        places = [index - 0.4 + (number + 0.5) * height for index in range(len(rows))]
        bars = axes.barh(places, [speedup(row, suite, label) for row in rows.values()], height, label=label)
        axes.bar_label(bars, fmt="%.2f", padding=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(range(len(rows)), rows)
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.set_xlabel("speed, as a multiple of the faster stock DDP")
    axes.legend(loc="upper right")
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"of {', '.join(WORKLOADS)}")
    parser.add_argument("--suite", choices=SUITES, default="sgd", help="the optimizer and the engines")
    parser.add_argument("--device", default="cpu", help="a type of device, such as cuda or xpu")
    parser.add_argument("--blocks", type=int, default=21, help="turns that each engine gets")
    parser.add_argument("--steps", type=int, help="steps in a block (default: 2 to 10, by workload)")
    parser.add_argument("--bucket-mb", type=float, nargs="+", default=[], metavar="MB", help="also try these buckets")
    parser.add_argument("--beside", nargs="+", default=[], metavar="SRC", help="also time the insteps in these folders")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write all figures here")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the ratios here")
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"no workload is called {', '.join(unknown)}; choose from {', '.join(WORKLOADS)}")
    if "RANK" not in os.environ:
        parser.error("run this under torchrun, for example: torchrun --nproc-per-node 2 benchmarks/compare.py")
    import torch._dynamo  # noqa: F401 - once before the forks, not once in each

    suite = SUITES[args.suite]
    for label, engine in list(suite.ours.items()):
        suite.ours |= {f"{label}, from {folder}": dataclasses.replace(engine, source=folder) for folder in args.beside}
    suite.ours |= {f"{cap:g} MB": Instep("group", options={"bucket_cap_mb": cap}) for cap in args.bucket_mb}
    rows = dict(measure(name, suite, args) for name in args.workloads or TABLE)
    if os.environ["RANK"] == "0":
        for _, same_engines in itertools.groupby(rows.items(), key=lambda item: list(item[1])):
            report(dict(same_engines), suite)
        if args.json:
            args.json.write_text(json.dumps(rows, indent=1))
        if args.plot:
            plot(rows, suite, args.plot)


if __name__ == "__main__":
    main()

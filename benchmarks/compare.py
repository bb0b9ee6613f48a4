"""Times a training step on instep, on stock DDP and with no sync. Run it under torchrun.

Each engine lives in a process of its own on every rank, so that none pays for another's hooks or
heap. They take turns at short blocks of steps, and the table gives the median block.
"""

import argparse
import inspect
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
from torch.nn.parallel import DistributedDataParallel
from workloads import TABLE, WORKLOADS

STEPS_IN_A_BLOCK = {"mlp": 4, "gan": 3, "tiny": 10, "supernet": 8}
ENGINES = ("no sync", "stock", "stock tuned", "instep", "instep group")
SWEPT = "instep group, "  # and a bucket size in MB
FROM = " from "  # and the folder of another instep
TUNED = {"gradient_as_bucket_view": True, "batched_grad_copy": True, "bucket_cap_mb": 5}


def wrap(engine, model, workload):
    if engine == "no sync":
        # Glibc keeps twice the largest block that it has seen freed. Without this, page faults would raise the floor.
        torch.empty(31 << 20, dtype=torch.uint8)
        return model
    if engine.startswith("instep"):
        engine, _, source = engine.partition(FROM)
        sys.path[:0] = [source] if source else []
        import instep

        os.environ["INSTEP_TRANSPORT"] = "auto" if engine == "instep" else "group"
        cap = float(engine.removeprefix(SWEPT)) if engine.startswith(SWEPT) else None
        return instep.replicate(model, bucket_cap_mb=cap)
    accepted = inspect.signature(DistributedDataParallel).parameters
    tuning = {key: value for key, value in TUNED.items() if key in accepted and engine == "stock tuned"}
    return DistributedDataParallel(model, find_unused_parameters=workload.has_unused_parameters, **tuning)


def counters(engine):
    groups = sys.modules["instep._runtime"].runtime.groups if engine == "instep group" else ()
    transports = [group.transport.control for group in groups]
    return {
        "seconds": time.perf_counter(),
        "page_faults": resource.getrusage(resource.RUSAGE_SELF).ru_minflt,
        "bytes_sent": psutil.net_io_counters().bytes_sent,
        "exchanges": sum(transport.exchanges for transport in transports),
        "control_bytes": sum(transport.exchanged_bytes for transport in transports),
    }


def peak_data_bytes():
    """Peak resident memory, less the libraries' code, which all processes share."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return (int(status["VmHWM"].split()[0]) - int(status["RssFile"].split()[0])) * 1024


def serve(engine, name, device_type, pipe):
    """One engine on one rank: run as many steps as the pipe asks for, until it asks for none."""
    store, rank, size = next(dist.rendezvous("env://"))
    device = torch.device("cpu")
    if device_type != "cpu":
        device = torch.device(device_type, int(os.environ["LOCAL_RANK"]))
        torch.accelerator.set_device_index(device.index)
        torch.backends.cudnn.deterministic = True
    backend = dist.get_default_backend_for_device(device)
    dist.init_process_group(backend, store=dist.PrefixStore(f"{name}/{engine}", store), rank=rank, world_size=size)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    own_data = torch.Generator().manual_seed(rank)
    workload = WORKLOADS[name](lambda *shape: torch.randn(shape, generator=own_data).to(device))
    models = [wrap(engine, model.to(device), workload) for model in workload.models]
    optimizers = [torch.optim.SGD(model.parameters(), lr=1e-4) for model in models]
    while steps := pipe.recv():
        dist.barrier()
        before = counters(engine)
        for _ in range(steps):
            workload.step(models, optimizers)
        torch.get_device_module(device).synchronize()
        dist.barrier()
        pipe.send({key: (value - before[key]) / steps for key, value in counters(engine).items()})
    peak = peak_data_bytes() if device_type == "cpu" else torch.accelerator.max_memory_allocated()
    weights = [p.detach().cpu().numpy() for model in workload.models for p in model.parameters()]
    pipe.send((workload.title, peak, weights if rank == 0 else []))
    dist.destroy_process_group()


def measure(name, args):
    context = multiprocessing.get_context("fork" if args.device == "cpu" else "spawn")
    engines = (*ENGINES, *(f"{SWEPT}{cap:g}" for cap in args.bucket_mb))
    engines += tuple(f"{engine}{FROM}{source}" for source in args.beside for engine in ENGINES[3:])
    pipes, processes = {}, []
    for engine in engines:
        pipes[engine], theirs = context.Pipe()
        processes.append(context.Process(target=serve, args=(engine, name, args.device, theirs), daemon=True))
        processes[-1].start()
        theirs.close()

    def block(engine, steps):
        pipes[engine].send(steps)
        return pipes[engine].recv()

    for engine in engines:
        block(engine, 5)  # until buckets are planned
    blocks = {engine: [] for engine in engines}
    for turn in range(args.blocks):
        for engine in engines[turn % len(engines) :] + engines[: turn % len(engines)]:
            blocks[engine].append(block(engine, args.steps or STEPS_IN_A_BLOCK.get(name, 2)))
    row, weights = {}, {}
    for engine, process in zip(engines, processes, strict=True):
        title, peak, weights[engine] = block(engine, 0)
        medians = {key: statistics.median(one[key] for one in blocks[engine]) for key in blocks[engine][0]}
        row[engine] = medians | {"peak_bytes": peak, "blocks": [one["seconds"] for one in blocks[engine]]}
        process.join()
    for engine in engines[2:]:
        torch.testing.assert_close(weights[engine], weights["stock"], rtol=1e-4, atol=1e-5)
    return title, row


def ratio(row, first, second):
    """Taken within each turn, so that a machine whose speed wanders affects both alike."""
    return statistics.median(a / b for a, b in zip(row[first]["blocks"], row[second]["blocks"], strict=True))


def speedup(row, engine):
    return min(ratio(row, stock, engine) for stock in ("stock", "stock tuned"))


def table(heading, columns, rows, cells):
    lines = [[heading, *columns], ["---"] * (1 + len(columns))]
    lines += [[title, *cells(row)] for title, row in rows.items()]
    print("\n".join(f"| {' | '.join(line)} |" for line in lines), end="\n\n")


def report(rows):
    ours = ENGINES[3:]
    table(
        "ms per step",
        [*ENGINES, *(f"stock ÷ {engine}" for engine in ours), "instep ÷ no sync", "stock ÷ no sync"],
        rows,
        lambda row: [
            *(f"{row[engine]['seconds'] * 1e3:.1f}" for engine in ENGINES),
            *(f"{speedup(row, engine):.2f}" for engine in ours),
            f"{ratio(row, 'instep', 'no sync'):.2f}",
            f"{speedup(row, 'no sync'):.2f}",
        ],
    )
    if swept := [engine for engine in next(iter(rows.values())) if engine.startswith(SWEPT)]:
        table(
            "stock ÷ instep group, by bucket size",
            ["default", *(f"{engine.removeprefix(SWEPT)} MB" for engine in swept)],
            rows,
            lambda row: [f"{speedup(row, engine):.2f}" for engine in ("instep group", *swept)],
        )
    if others := [engine for engine in next(iter(rows.values())) if FROM in engine]:
        table(
            "this instep's time ÷ that of",
            others,
            rows,
            lambda row: [f"{ratio(row, other.partition(FROM)[0], other):.3f}" for other in others],
        )
    table(
        "peak MB above no sync",
        ENGINES[1:],
        rows,
        lambda row: [f"{(row[e]['peak_bytes'] - row['no sync']['peak_bytes']) / 2**20:.0f}" for e in ENGINES[1:]],
    )
    table(
        "per step",
        [*(f"MB sent, {engine}" for engine in ENGINES[1:]), "control exchanges", "control bytes"],
        rows,
        lambda row: [
            *(f"{row[engine]['bytes_sent'] / 2**20:.1f}" for engine in ENGINES[1:]),
            *(f"{row['instep group'][key]:g}" for key in ("exchanges", "control_bytes")),
        ],
    )


def plot(rows, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.8), layout="constrained")
    axes = figure.subplots()
    series = (("instep", "instep, default transport", -0.2), ("instep group", "instep, process group", 0.2))
    for engine, label, shift in series:
        places = [index + shift for index in range(len(rows))]
        bars = axes.barh(places, [speedup(row, engine) for row in rows.values()], 0.4, label=label)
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

    rows = dict(measure(name, args) for name in args.workloads or TABLE)
    if os.environ["RANK"] == "0":
        report(rows)
        if args.json:
            args.json.write_text(json.dumps(rows, indent=1))
        if args.plot:
            plot(rows, args.plot)


if __name__ == "__main__":
    main()

"""Times a training step on a GPU beside stock DDP's, and prints a table for a report.

Under plain `python`, one rank has the GPU to itself, and instep is made to take its whole path, as stock does.
Nothing travels then, so this is the least that each engine costs. Under torchrun, each rank takes its own GPU.

It ends within 8 minutes. The exit status is 1 if a workload failed, and 3 if one lacked a library, memory or time.
"""

import argparse
import copy
import gc
import operator
import os
import statistics
import sys
import threading
import time
import traceback
from pathlib import Path

STARTED_AT = time.monotonic()  # the imports below take seconds, which count
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "src"))  # so that it needs no install
# ruff: noqa: E402

import torch
import torch.distributed as dist
from gpu_workloads import WORKLOADS
from torch import nn
from torch.nn.parallel import DistributedDataParallel as Stock

import instep
from instep._engine import runtime
from instep._transport import connect
from instep._transport.peers.rendezvous import Rendezvous

ENGINES = {
    "No sync": lambda model: model,
    "Stock": Stock,
    "Stock tuned": lambda model: Stock(model, gradient_as_bucket_view=True, broadcast_buffers=False, static_graph=True),
    "loss.backward": instep.replicate,
    "batch.backward": instep.replicate,
}
STOCK, OURS = ("Stock", "Stock tuned"), ("loss.backward", "batch.backward")
WARM_UP_STEPS, BLOCKS = 5, 3


def connect_to_itself(group, timeout):
    """Stands in for `connect`, which gives a lone rank a transport that does nothing."""
    return connect._set_up(group, [0], Rendezvous(group.get_group_store(), 0, [0], 60), "group", 60)[0]


def start_group(kind):
    device = torch.device(kind, int(os.environ.get("LOCAL_RANK", 0))) if kind == "cuda" else torch.device(kind)
    torch.get_device_module(device).set_device(device)
    backend = "cpu:gloo,cuda:nccl" if kind == "cuda" else "gloo"
    if "RANK" in os.environ:
        dist.init_process_group(backend)
    else:
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    if dist.get_world_size() == 1:
        runtime.connect = connect_to_itself
    return device


def batch_iterator(device):
    """Iterate over batches with one part for each rank. A part is only a number, so all engines take the same data.

    The purity check is off, since it runs on the first batches and then ever more rarely.
    """
    ranks = dist.get_world_size()
    return iter(instep.Batches(range(10_000 * ranks), ranks, parts=ranks, device=device, check_purity=False))


def stepper(engine, model, workload, device):
    """Make a function that takes one step. The learning rate is zero, so that every step does the same work."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, 0.0, fused=True) if workload.uses_adam else torch.optim.SGD(trained, 0, 0.9)

    call, batches = ENGINES[engine](model), batch_iterator(device) if engine == "batch.backward" else None

    def loss_of(_=None):
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            return workload.loss_of(call)

    def step():
        optimizer.zero_grad()
        if batches is None:
            loss_of().backward()
        else:
            next(batches).backward(loss_of)
        if workload.uses_adam:
            nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()

    return step


def take_turn(engine, workload, device):
    """Return the milliseconds of a step, and the peak megabytes, of one engine on a fresh copy of the model."""
    model, synchronize = copy.deepcopy(workload.model).train(), torch.get_device_module(device).synchronize
    step = stepper(engine, model, workload, device)
    for _ in range(WARM_UP_STEPS):
        step()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    times = []
    for _ in range(BLOCKS):
        synchronize()
        start = time.perf_counter()
        for _ in range(workload.steps_in_a_block):
            step()
        synchronize()
        times.append(1e3 * (time.perf_counter() - start) / workload.steps_in_a_block)
    if engine in OURS:
        instep.release(model)
    return statistics.median(times), torch.cuda.max_memory_allocated() / 2**20 if device.type == "cuda" else 0


def row_for(name, device, turns):
    torch.manual_seed(dist.get_rank())  # each rank reads other rows of a table
    with device:
        workload = WORKLOADS[name]()
    times, peaks = {engine: [] for engine in ENGINES}, {}
    for engine in [*ENGINES] * turns:
        milliseconds, peaks[engine] = take_turn(engine, workload, device)
        times[engine].append(milliseconds)
        gc.collect()
    better_stock = list(map(min, *(times[engine] for engine in STOCK)))
    ratios = [f"{statistics.median(map(operator.truediv, better_stock, times[engine])):.2f}" for engine in OURS]
    tensors = sum(parameter.requires_grad for parameter in workload.model.parameters())
    medians = [f"{statistics.median(each):.2f}" for each in times.values()]
    return [name, tensors, *medians, *ratios, " / ".join(f"{peak:.0f}" for peak in peaks.values())]


def show(*cells):
    if dist.get_rank() == 0:
        print("|", " | ".join(map(str, cells)), "|", flush=True)


class Progress:
    """Knows which workloads have no row, and ends the process when the time is up, even if the device hangs."""

    def __init__(self, workloads, seconds):
        self.missing, self.has_failed = dict.fromkeys(workloads, "out of time"), False
        self._timer = threading.Timer(STARTED_AT + seconds - time.monotonic(), lambda: os._exit(self.finish()))
        self._timer.daemon = True
        self._timer.start()

    def finish(self):
        """List what did not run, and return the exit status."""
        self._timer.cancel()
        if missing := ", ".join(f"{name} ({why})" for name, why in dict(self.missing).items()):
            print(f"\nDid not run: {missing}", flush=True)
        return 1 if self.has_failed else 3 if missing else 0


def run_workload(name, device, turns, progress):
    try:
        show(*row_for(name, device, turns))
        del progress.missing[name]
    except ModuleNotFoundError as error:
        progress.missing[name] = f"it needs {error.name}"
    except Exception as error:
        if dist.get_world_size() > 1:  # the ranks may no longer be at the same point
            raise
        progress.missing[name] = f"it raised {type(error).__name__}"
        if not isinstance(error, torch.OutOfMemoryError):
            progress.has_failed = True
            traceback.print_exc()
    gc.collect()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=460, help="when to stop (default: %(default)s)")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="the CPU only tries this program")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"there is no workload {unknown.pop()!r}; choose from {', '.join(WORKLOADS)}")
    if options.turns < 1 or options.seconds <= 0:
        parser.error("--turns and --seconds must be positive")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU")
    workloads = list(dict.fromkeys(options.workloads))
    progress, device = Progress(workloads, options.seconds), start_group(options.device)
    if dist.get_rank() == 0:
        hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
        print(f"{dist.get_world_size()} of {hardware}, torch {torch.__version__}, {options.turns} turns\n")
    heads = ["Workload", "Tensors", *(f"{name}, ms" for name in ENGINES)]
    heads += [*(f"Better stock ÷ {name}" for name in OURS), "Peak MB of each"]
    show(*heads)
    show(*["---"] * len(heads))
    for name in workloads:
        run_workload(name, device, options.turns, progress)
    dist.destroy_process_group()
    return progress.finish()


if __name__ == "__main__":
    sys.exit(main())

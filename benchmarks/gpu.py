"""Times a training step on a GPU beside stock DDP's, and prints a table for a report.

Under plain `python`, one rank has the GPU to itself, and instep is made to take its whole path, as stock does.
Nothing travels then, so this is the least that each engine costs. Under torchrun, each rank takes its own GPU.
"""

import argparse
import copy
import gc
import os
import statistics
import time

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
    "instep": instep.replicate,
}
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


def stepper(call, model, workload, device):
    """Make a function that takes one step. The learning rate is zero, so that every step does the same work."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, 0.0, fused=True) if workload.uses_adam else torch.optim.SGD(trained, 0, 0.9)

    def step():
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            loss = workload.loss_of(call)
        loss.backward()
        if workload.uses_adam:
            nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()

    return step


def take_turn(engine, workload, device):
    """Return the milliseconds of a step, and the peak megabytes, of one engine on a fresh copy of the model."""
    model, synchronize = copy.deepcopy(workload.model).train(), torch.get_device_module(device).synchronize
    step = stepper(ENGINES[engine](model), model, workload, device)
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
    if engine == "instep":
        instep.release(model)
    return statistics.median(times), torch.cuda.max_memory_allocated() / 2**20 if device.type == "cuda" else 0


def row_for(name, device, turns):
    torch.manual_seed(0)
    with device:
        workload = WORKLOADS[name]()
    times, peaks = {engine: [] for engine in ENGINES}, {}
    for engine in [*ENGINES] * turns:
        milliseconds, peaks[engine] = take_turn(engine, workload, device)
        times[engine].append(milliseconds)
        gc.collect()
    each_turn = zip(times["Stock"], times["Stock tuned"], times["instep"], strict=True)
    ratio = statistics.median(min(stock, tuned) / ours for stock, tuned, ours in each_turn)
    tensors = sum(parameter.requires_grad for parameter in workload.model.parameters())
    medians = [f"{statistics.median(each):.2f}" for each in times.values()]
    return [name, tensors, *medians, f"{ratio:.2f}", " / ".join(f"{peak:.0f}" for peak in peaks.values())]


def show(*cells):
    if dist.get_rank() == 0:
        print("|", " | ".join(map(str, cells)), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="the CPU only tries this program")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"there is no workload {unknown.pop()!r}; choose from {', '.join(WORKLOADS)}")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU")
    device = start_group(options.device)
    if dist.get_rank() == 0:
        hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
        print(f"{dist.get_world_size()} of {hardware}, torch {torch.__version__}, {options.turns} turns\n")
    heads = ["Workload", "Tensors", *(f"{name}, ms" for name in ENGINES), "Better stock ÷ instep", "Peak MB of each"]
    show(*heads)
    show(*["---"] * len(heads))
    for name in options.workloads:
        show(*row_for(name, device, options.turns))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

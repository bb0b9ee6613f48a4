"""Where the ranks' tensors live: on the CPU, on the simulated accelerator, or on CUDA. `--device` chooses."""

import contextlib
import os
import warnings

import torch

from support import sim


class Cpu:
    name, backend = "cpu", "gloo"
    entered = False  # whether this process uses an accelerator

    def enter(self, rank, size):
        """Set up a new process, which is the reference if it has no rank. Return its device."""
        return torch.device("cpu")

    def time_for(self, seconds):
        return seconds

    def launches(self):
        """List the collectives that this process has launched on its accelerator, where they are recorded."""

    def dawdle(self, ms):
        """Hold up the current stream, and not the host."""


class Simulator(Cpu):
    name, backend = "sim", sim.BACKEND

    def enter(self, rank, size):
        self.entered = rank is not None  # the reference stays on the CPU, which checks the simulator too
        return sim.load() if self.entered else torch.device("cpu")

    def launches(self):
        return sim.native.launches() if self.entered else None

    def dawdle(self, ms):
        if self.entered:
            sim.native.sleep(ms)

    def peak_bytes(self):
        return sim.native.peak_bytes()

    def reset_peak(self):
        sim.native.reset_peak()

    def limit_memory(self, more_bytes):
        """Make this process's allocator run out of memory once it needs so many bytes more than now."""
        sim.native.limit_memory(more_bytes)

    def kernels_launched_by(self, work):
        before = sim.native.kernels_launched()
        work()
        return sim.native.kernels_launched() - before

    @contextlib.contextmanager
    def counting_host_waits(self):
        waits, before = [], sim.native.host_waits()
        yield waits
        waits += ["a wait"] * (sim.native.host_waits() - before)


class Cuda(Cpu):
    name, backend = "cuda", os.environ.get("BACKEND_FOR_TESTS", "cpu:gloo,cuda:nccl")  # a script learns it so

    def enter(self, rank, size):
        # NCCL refuses two ranks on one GPU of one host. So each rank poses as a host, and they talk through sockets.
        if torch.cuda.device_count() < size:
            os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_IB_DISABLE="1", NCCL_MNNVL_ENABLE="0")
        self.entered, device = True, torch.device("cuda", (rank or 0) % torch.cuda.device_count())
        torch.cuda.set_device(device)
        return device

    def time_for(self, seconds):
        return min(seconds, 60)  # a test that hangs must not use up the suite's 8 minutes

    def dawdle(self, ms):
        torch.cuda._sleep(int(ms * 2e6))  # in cycles, of which no GPU has much more than 2 GHz

    def peak_bytes(self):
        return torch.cuda.max_memory_allocated()

    def reset_peak(self):
        torch.cuda.reset_peak_memory_stats()

    def limit_memory(self, more_bytes):
        torch.cuda.empty_cache()  # the limit counts cached blocks too
        _, total = torch.cuda.mem_get_info()
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + more_bytes) / total)

    def kernels_launched_by(self, work):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            work()
            torch.cuda.synchronize()
        return sum(event.device_type == torch.autograd.DeviceType.CUDA for event in profile.events())

    @contextlib.contextmanager
    def counting_host_waits(self):
        waits = []
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield waits
            finally:
                torch.cuda.set_sync_debug_mode("default")
        waits += [f"{w.filename}:{w.lineno}" for w in caught if "called a synchronizing" in str(w.message)]


ALL = {platform.name: platform for platform in (Cpu, Simulator, Cuda)}
current = Cpu()


def synchronise(*_):
    """Wait for the device, as cudaFree, cudnn.benchmark and Triton's autotuner do even during backward."""
    if current.entered:
        torch.accelerator.synchronize()


def dawdle(ms):
    current.dawdle(ms)

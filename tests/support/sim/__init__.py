"""A simulated accelerator, "sim", with a collective library, "simccl", that behaves as NCCL does.

It has torch's real autograd thread for a device, streams that run late, and poisoned memory. It needs `g++`.

    device = sim.load()  # after any fork, since its streams are threads
    dist.init_process_group(sim.BACKEND, ...)
"""

import contextlib
import fcntl
import hashlib
import importlib.util
import subprocess
import sysconfig
import types
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

BACKEND = "cpu:gloo,sim:simccl"
HERE = Path(__file__).parent
native = None  # what module.cpp defines, once it is loaded


def build():
    """Once for each source, torch and Python. It takes about a minute."""
    sources = b"".join(path.read_bytes() for path in sorted([*HERE.glob("*.h"), *HERE.glob("*.cpp")]))
    key = hashlib.sha256(sources + torch.__version__.encode()).hexdigest()[:12]
    built = HERE.parents[2] / "build" / f"sim-{key}{sysconfig.get_config_var('EXT_SUFFIX')}"
    built.parent.mkdir(exist_ok=True)
    with open(built.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not built.exists():
            root, partial = Path(torch.__file__).parent, built.with_suffix(".part")
            includes = [f"-I{root}/include", f"-I{sysconfig.get_paths()['include']}"]
            libraries = [f"-L{root}/lib", f"-Wl,-rpath,{root}/lib", "-lc10", "-ltorch_cpu", "-ltorch_python"]
            compiler = ["g++", "-std=c++20", "-w", "-shared", "-fPIC"]
            subprocess.run([*compiler, *includes, HERE / "module.cpp", *libraries, "-o", partial], check=True)
            partial.rename(built)
    return built


def load():
    global native
    spec = importlib.util.spec_from_file_location("_sim", build())
    native = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(native)
    torch.utils.rename_privateuse1_backend("sim")
    torch._register_device_module("sim", _device_module())
    native.pinning = torch.library.Library("aten", "IMPL")  # stock DDP asserts it; any host memory will do here
    native.pinning.impl("is_pinned", lambda *args, **kwargs: True, "CPU")
    dist.Backend.register_backend("simccl", communicator, devices=["sim"])
    return torch.device("sim", 0)


def _device_module():
    """What `torch.cuda` is to CUDA."""
    module, generator = types.ModuleType("sim"), torch.Generator()  # it only keeps a state: kernels draw from the CPU's
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        device_count=lambda: 1,
        current_device=lambda: 0,
        set_device=lambda device: None,
        device=lambda _: contextlib.nullcontext(),
        manual_seed_all=generator.manual_seed,
        get_rng_state=lambda *device: generator.get_state(),
        set_rng_state=lambda state, *device: generator.set_state(state),
        get_amp_supported_dtype=lambda: [torch.bfloat16],
        current_stream=lambda *device: torch.accelerator.current_stream(),
        Stream=torch.Stream,
        Event=torch.Event,
        stream=_on_stream,
        synchronize=lambda *device: torch.accelerator.synchronize(),
        empty_cache=torch.accelerator.synchronize,  # it caches nothing, but cudaFree would wait
    )
    return module


@contextlib.contextmanager
def _on_stream(stream):
    before = torch.accelerator.current_stream()
    torch.accelerator.set_stream(stream)
    try:
        yield
    finally:
        torch.accelerator.set_stream(before)


def communicator(store, rank, size, timeout):
    return native.communicator(dist.ProcessGroupGloo(store, rank, size, timedelta(minutes=5)))

"""Lets a script that says "cuda" and "nccl" run on the CPU and Gloo."""

from __future__ import annotations

import contextlib
import inspect
import os
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import distributed_c10d
from torch.overrides import TorchFunctionMode

from instep._checker import local_rank
from instep._checker.frameworks import PRETENDED_GPUS
from instep._checker.probe.script import syntax
from instep._checker.probe.script.devices import device_requests
from instep._torch import introspection
from instep._torch.autograd import intercept_backward
from instep._utils.monkey_patching import monkey_patch
from instep._utils.user_code import is_user_frame

_CPU = torch.device("cpu")
_NOTHING_TO_DO = ("synchronize", "reset_peak_memory_stats", "reset_max_memory_allocated")
_ACCELERATOR_ZEROS = (
    *("synchronize", "empty_cache", "reset_peak_memory_stats", "memory_allocated", "memory_reserved"),
    *("max_memory_allocated", "max_memory_reserved"),
)


def _is_gpu(device: object) -> bool:
    kind = device.type if isinstance(device, torch.device) else device
    return type(kind) is int or (isinstance(kind, str) and kind.startswith("cuda"))


def _index(device: object) -> int | None:
    """Return a device's number. One that was mapped to the CPU has lost it, and is taken for the last one named."""
    if device == _CPU:
        return device_requests.last
    number = str(device).rpartition(":")[2]
    return int(number) if number.isdigit() else None


def _set_device(device: object) -> None:
    device_requests.current = _index(device) or 0


class _DevicesToCpu(TorchFunctionMode):
    """Replaces each CUDA device in the arguments of a torch function by the CPU."""

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func is Tensor.cuda:
            device_requests.record(_index(args[1] if args[1:] else (kwargs or {}).get("device")))
        if func is Tensor.cuda or func is Tensor.pin_memory:
            return args[0]
        if not (kwargs or func is Tensor.to or func is introspection.parse_to or func is torch.device):
            return func(*args)  # nearly all calls
        kwargs = kwargs or {}
        if func is torch.device and _is_gpu(args[0] if args else kwargs.get("type")):
            if is_user_frame(sys._getframe(1)):
                device_requests.record(
                    args[1] if args[1:] else kwargs.get("index", _index(args[0]) if args else None), True
                )
            return _CPU
        position = 1 if func is Tensor.to else 0 if func is introspection.parse_to else len(args)
        if position < len(args) and _is_gpu(args[position]):
            device_requests.record(_index(args[position]))
            args = (*args[:position], _CPU, *args[position + 1 :])
        if _is_gpu(kwargs.get("device")):
            device_requests.record(_index(kwargs["device"]))
            kwargs = {**kwargs, "device": _CPU}
        if kwargs.get("pin_memory"):
            kwargs = {**kwargs, "pin_memory": False}
        return func(*args, **kwargs)


class _TimedCpuEvent(torch.cpu.Event):
    """Stands in for `torch.cuda.Event`, and measures the host's time."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        self._time = time.perf_counter()

    def record(self, stream: object = None) -> None:
        self._time = time.perf_counter()

    def elapsed_time(self, end: _TimedCpuEvent) -> float:
        return (end._time - self._time) * 1000


def _without_gpus(owners: Sequence[Any], name: str, **overrides: object) -> None:
    """Patch a function to override these arguments, if it gets them, and to use Gloo in place of NCCL."""
    signature = inspect.signature(inspect.unwrap(getattr(owners[0], name)))

    def call(original: Any, *args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.arguments.update({key: value for key, value in overrides.items() if key in bound.arguments})
        if "nccl" in str(bound.arguments.get("backend")).lower():
            bound.arguments.update(backend="gloo", pg_options=None)
        return original(*bound.args, **bound.kwargs)

    for owner in owners:
        monkey_patch(owner, name)(call)


def _answer_the_script(owner: Any, name: str, answer: Callable[..., Any], only_if_it_insists: bool = False) -> None:
    """Patch a function to return `answer` to the user's code only.

    Torch and the frameworks still get the truth, and so take their own CPU paths.
    """

    @monkey_patch(owner, name)
    def ask(original: Any, *args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(2)
        pretends = is_user_frame(caller) and (not only_if_it_insists or syntax.is_a_guard(syntax.line_of(caller)))
        return answer(*args, **kwargs) if pretends else original(*args, **kwargs)


def install(gpus: int, sync_batch_norm: Callable[..., Tensor], wrapper: type) -> None:
    """Map CUDA to the CPU, and tell the script that it has `gpus` GPUs. `wrapper` is the DDP class that it uses."""
    os.environ.update({PRETENDED_GPUS: str(gpus), "CUDA_VISIBLE_DEVICES": "", "ACCELERATE_USE_CPU": "true"})
    devices = _DevicesToCpu()
    contextlib.ExitStack().enter_context(devices)  # for good

    def around_backward(run: Callable[[], Any], *_: object) -> Any:
        with devices:  # a mode is off inside the call that it handles, and a checkpoint runs the model there
            return run()

    intercept_backward(around_backward)
    torch.serialization.register_package(
        0, lambda _: None, lambda storage, position: storage if _is_gpu(position) else None
    )
    for name in ("init_process_group", "new_group", "barrier"):
        _without_gpus([dist, distributed_c10d], name, device_id=None, device_ids=None)
    _without_gpus([wrapper], "__init__", device_ids=None, output_device=None)
    introspection.allow_sync_batch_norm_on_cpu()
    nn.SyncBatchNorm.forward = sync_batch_norm  # type: ignore[method-assign]
    for name in _NOTHING_TO_DO:
        monkey_patch(torch.cuda, name)(lambda *args, **kwargs: None)
    monkey_patch(torch.cuda, "set_device")(lambda _, device: _set_device(device))

    def device_count() -> int:
        local_rank.post_notice()  # `rank % device_count()` is a local rank too
        return gpus

    answers: dict[str, Callable[..., Any]] = {
        "device_count": device_count,
        "current_device": lambda: device_requests.current,
        "get_device_name": lambda *_: "CPU",
        "is_bf16_supported": lambda *_: True,
        "current_stream": torch.cpu.current_stream,
        "stream": torch.cpu.stream,
    }
    for name, answer in answers.items():
        _answer_the_script(torch.cuda, name, answer)
    _answer_the_script(torch.cuda, "is_available", lambda: True, only_if_it_insists=True)
    accelerator: dict[str, Callable[..., Any]] = {
        "is_available": lambda: True,
        "device_count": device_count,
        "current_accelerator": lambda *_, **__: _CPU,
        "current_stream": torch.cpu.current_stream,
        **dict.fromkeys(("set_device_index", "set_device_idx"), _set_device),
        **dict.fromkeys(("current_device_index", "current_device_idx"), lambda: device_requests.current),
        **dict.fromkeys(_ACCELERATOR_ZEROS, lambda *_, **__: 0),
    }
    for name in accelerator.keys() & dir(torch.accelerator):
        _answer_the_script(torch.accelerator, name, accelerator[name])
    _stand_in(torch.cuda.Event, _TimedCpuEvent)
    _stand_in(torch.cuda.Stream, lambda *_, **__: torch.cpu.Stream())
    for context in (torch.cuda.device, torch.accelerator.device_index):
        _stand_in(context, lambda *_: contextlib.nullcontext())


def _stand_in(kind: Any, make: Callable[..., object]) -> None:
    """Have `kind(...)` return what `make` does. The class itself stays, since torch tests and subclasses it."""
    kind.__new__ = lambda _, *args, **kwargs: make(*args, **kwargs)

"""Private parts of stock DDP and of modules, for the adapters."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import CodeType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel.distributed import DistributedDataParallel
from torch.utils import _pytree

# Taken before `patch` can change the name.
StockDDP = DistributedDataParallel

# What all of torch's batch norms share. Stock DDP refuses a subclass of SyncBatchNorm on the CPU.
BatchNormBase = _BatchNorm

# Nests of tuples, dicts and whatever libraries have registered. There is no public module yet.
flatten: Callable[[Any], tuple[list[Any], Any]] = _pytree.tree_flatten
unflatten: Callable[[Any, Any], Any] = _pytree.tree_unflatten

LEAST_CUT_BYTES = 1 << 20  # dynamo refuses to cut graphs at smaller buckets

_HOOKS = "torch.distributed.algorithms.ddp_comm_hooks."


def parts_replicas_on_purpose(hook: Any) -> bool:
    return getattr(hook, "__module__", "") == _HOOKS + "post_localSGD_hook" or steps_an_optimizer(hook)


def keeps_replicas_equal(hook: Any) -> bool:
    """Torch's communication hooks say what they do only by the module that they are in."""
    modules = ("default_hooks", "powerSGD_hook", "quantization_hooks")
    return getattr(hook, "__module__", "") in [_HOOKS + name for name in modules]


def has_one_collective(hook: Any) -> bool:
    return hook in (default_hooks.allreduce_hook, default_hooks.fp16_compress_hook, default_hooks.bf16_compress_hook)


def steps_an_optimizer(hook: Any) -> bool:
    return getattr(hook, "__module__", "") in [_HOOKS + "ddp_zero_hook", _HOOKS + "optimizer_overlap_hooks"]


def device_index(device: Any) -> int:
    """Read a device's index, as stock DDP reads `device_ids`."""
    return int(torch._utils._get_device_index(device, True))


def never_compile_frame(code: CodeType) -> None:
    """Dynamo runs this code as it is and compiles what it calls, yet can still inline it."""
    from torch._dynamo.eval_frame import skip_code

    skip_code(code)


def split_graphs_for(wrapper: Any, *classes: Any) -> Any:
    """Dynamo cuts what it compiles at the bucket borders of this wrapper. Returns the previous one."""
    previous = StockDDP._active_ddp_module
    for kind in (StockDDP, *classes):
        kind._active_ddp_module = wrapper
    return previous


def split_graphs_at(bucket_bytes: Callable[[list[nn.Module]], int | None]) -> None:
    """Do as `split_graphs_for`, for models that have no wrapper.

    Dynamo asks whenever it compiles a frame, and `bucket_bytes` gets the modules among that frame's arguments.
    """

    def active(kind: Any) -> Any:
        if kind._active_ddp_module is not None:
            return kind._active_ddp_module
        arguments = getattr(sys._getframe(1).f_locals.get("frame"), "f_locals", {}).values()
        size = bucket_bytes([value for value in arguments if isinstance(value, nn.Module)])
        return None if size is None else SimpleNamespace(bucket_bytes_cap=max(size, LEAST_CUT_BYTES))

    StockDDP._get_active_ddp_module = classmethod(active)  # type: ignore[method-assign,assignment]


def compile_whole_what_cannot_be_cut() -> None:
    """Dynamo's cuts fail on some graphs with dynamic shapes. They serve only overlap, so such a graph stays whole."""
    from torch._dynamo.backends.distributed import DDPOptimizer

    cut_and_compile = DDPOptimizer.compile_fn

    def compile_fn(cutter: Any, graph: Any, inputs: Any, **options: Any) -> Any:
        try:
            return cut_and_compile(cutter, graph, inputs, **options)
        except Exception as error:
            is_a_signal = type(error).__module__ == "torch._dynamo.exc" and "Restart" in type(error).__name__
            if is_a_signal or len(getattr(cutter, "buckets", ())) == 1:
                raise
        return cutter.backend_compile_fn(graph, inputs, **options)

    DDPOptimizer.compile_fn = compile_fn  # type: ignore[method-assign,assignment]


def replica(module: nn.Module, move: Callable[[Tensor, bool], Tensor], made: dict[int, nn.Module]) -> nn.Module:
    """A shallow copy whose tensors are `move(tensor, is_buffer)`. Setters would refuse non-parameters."""
    if id(module) not in made:
        copy = made[id(module)] = object.__new__(type(module))
        vars(copy).update(
            vars(module),
            _parameters={key: None if p is None else move(p, False) for key, p in module._parameters.items()},
            _buffers={key: None if b is None else move(b, True) for key, b in module._buffers.items()},
            _modules={key: None if m is None else replica(m, move, made) for key, m in module._modules.items()},
            _compiled_call_impl=None,  # it is bound to the original
        )
    return made[id(module)]

"""What instep's versions of DDP, DataParallel and SyncBatchNorm need to know about torch's own ("stock") ones."""

from __future__ import annotations

from collections.abc import Callable
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel.distributed import DistributedDataParallel

# Taken before `instep.patch` can replace the class under torch's name for it.
from instep._utils.classes import all_instances

StockDDP = DistributedDataParallel

# The base of all of torch's batch norms. Stock DDP refuses a subclass of SyncBatchNorm on the CPU.
BatchNormBase = _BatchNorm

# Torch's communication hooks show what they do only by the module that they are in.
_HOOKS = "torch.distributed.algorithms.ddp_comm_hooks."


def lets_replicas_diverge(hook: Any) -> bool:
    """Return whether this is one of torch's communication hooks under which the replicas differ by design."""
    return getattr(hook, "__module__", "") == _HOOKS + "post_localSGD_hook" or steps_an_optimizer(hook)


def keeps_replicas_equal(hook: Any) -> bool:
    """Return whether this is one of torch's communication hooks that give all ranks the same gradients."""
    modules = ("default_hooks", "powerSGD_hook", "quantization_hooks")
    return getattr(hook, "__module__", "") in [_HOOKS + name for name in modules]


def has_one_collective(hook: Any) -> bool:
    """Return whether a communication hook is known to launch exactly one collective for each bucket."""
    return hook in (default_hooks.allreduce_hook, default_hooks.fp16_compress_hook, default_hooks.bf16_compress_hook)


def steps_an_optimizer(hook: Any) -> bool:
    return getattr(hook, "__module__", "") in [_HOOKS + "ddp_zero_hook", _HOOKS + "optimizer_overlap_hooks"]


def device_index(device: Any) -> int:
    """Read a device's index, as stock DDP reads `device_ids`."""
    return int(torch._utils._get_device_index(device, True))


def never_compile_frame(code: CodeType) -> None:
    """Have dynamo run this code uncompiled, and compile what it calls. Dynamo can still inline the code elsewhere."""
    from torch._dynamo.eval_frame import skip_code

    skip_code(code)


def shallow_replica(
    module: nn.Module, move: Callable[[Tensor, bool], Tensor], copies: dict[int, nn.Module]
) -> nn.Module:
    """Return a shallow copy of a module and its children, whose tensors are `move(tensor, is_buffer)`.

    `copies` has the modules that are copied already, by id, so that a shared child stays shared.
    """
    if id(module) not in copies:
        copy = copies[id(module)] = object.__new__(type(module))
        vars(copy).update(  # the module's setters would refuse a parameter that is a plain tensor
            vars(module),
            _parameters={key: None if p is None else move(p, False) for key, p in module._parameters.items()},
            _buffers={key: None if b is None else move(b, True) for key, b in module._buffers.items()},
            _modules={
                key: None if m is None else shallow_replica(m, move, copies) for key, m in module._modules.items()
            },
            _compiled_call_impl=None,  # it is bound to the original
        )
    return copies[id(module)]


def wrapped_parameter_ids() -> set[int]:
    """Return the ids of the parameters in any stock DDP wrapper. This is slow, since it asks the garbage collector."""
    wrappers = (each for each in all_instances(StockDDP) if "reducer" in vars(each))
    return {id(parameter) for wrapper in wrappers for parameter in wrapper.parameters()}

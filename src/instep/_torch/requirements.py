"""Refuses a torch that lacks a private or recent attribute which the engine needs.

Other private names in this package fail loudly where they are used. What could fail in silence is in `probes`.
"""

from __future__ import annotations

from operator import attrgetter
from typing import NoReturn

import torch

from instep._utils.errors import InstepError

_REQUIRED = (
    "autograd.Variable._execution_engine.run_backward",
    "_C._ImperativeEngine",
    "_C._accelerator_getStream",
    "_C._current_graph_task_id",
    "_C._autograd._get_current_graph_task_keep_graph",
    "_C._functions.AccumulateGrad",
    "_C._storage_Use_Count",
    "_C._dynamo.guards.TensorGuards",
    "_disable_dynamo",
    "utils._python_dispatch.TorchDispatchMode.ignore_compile_internals",
    "nn.utils.parametrize._cache",
    "_foreach_copy_",
    "_utils._flatten_dense_tensors",
    "autograd._profiler_enabled",
    "nn.parallel.DistributedDataParallel._get_active_ddp_module",
    "Tensor._version",
    "Tensor._use_count",
    "Tensor._post_accumulate_grad_hooks",
    "Tensor.grad_dtype",
    "amp.GradScaler._unscale_grads_",
    "amp.GradScaler._check_scale_growth_tracker",
    "nn.utils.clip_grad._clip_grads_with_norm_",
    "nn.utils.clip_grad._get_total_norm",
    "distributed.ProcessGroupGloo._Options._threads",
    "distributed.ProcessGroupGloo._Options._devices",
    "utils.data._utils.signal_handling._set_worker_signal_handlers",
    "distributed.Backend._plugins",
    "distributed.ProcessGroup.get_group_store",
    "distributed.ProcessGroup._get_backend",
    "distributed.distributed_c10d._world.pg_map",
)


def require_supported_torch() -> None:
    for name in _REQUIRED:
        try:
            attrgetter(name)(torch)
        except AttributeError:
            refuse_torch(f"has no torch.{name}")


def refuse_torch(problem: str) -> NoReturn:
    """Raise that this torch is not supported. `problem` continues the sentence "torch 2.x ..."."""
    raise InstepError(
        f"torch {torch.__version__} {problem}, which instep needs.\n"
        "Install a torch from 2.11 to 2.16 that was built with Gloo, or a newer instep."
    ) from None

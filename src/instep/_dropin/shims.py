"""Stand-ins for the private API of stock DDP that Lightning, Accelerate and torch's own helpers use."""

from __future__ import annotations

from typing import Any, NoReturn

import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

from instep._api.replica_control import release
from instep._engine.model.replica import Replica
from instep._engine.runtime import runtime
from instep._nn.batch_norm import SyncBatchNorm
from instep._utils.errors import ArgumentError


def refuse(option: str, instead: str) -> NoReturn:
    raise ArgumentError(f"instep's DistributedDataParallel does not support {option}.\n{instead}")


class ReducerShim:
    """Takes the place of `wrapper.reducer`, which in stock DDP is the C++ reducer."""

    def __init__(self, replica: Replica) -> None:
        self._replica = replica

    def prepare_for_backward(self, outputs: object) -> None:
        """Make the next backward pass sync. Lightning calls this before one that it runs inside `forward`."""
        self._replica.sync_policy.expect_backward(syncs=True)

    def prepare_for_forward(self) -> None:
        """Do nothing, since there is nothing to prepare."""

    def _rebuild_buckets(self) -> bool:
        """Do nothing, since the engine plans its own buckets."""
        return False

    def _delay_all_reduce(self) -> None:
        """Do nothing. Lightning calls this after a static graph's first manual backward, which is averaged by then."""

    def _check_reducer_finalized(self) -> None:
        """Do nothing, since a gradient sync always ends with its backward pass."""


class StockShims:
    """Overrides each private method of the stock class that would need its C++ reducer."""

    _replica: Replica
    logger: Any = None
    lazy_bucket_allocation = False  # for a pickle from before stock had it
    _has_rebuilt_buckets = False
    _require_manual_backward_finalization = False

    @property
    def reducer(self) -> ReducerShim:
        return ReducerShim(self._replica)

    @property
    def require_manual_backward_finalization(self) -> bool:
        return self._require_manual_backward_finalization

    @require_manual_backward_finalization.setter
    def require_manual_backward_finalization(self, required: bool) -> None:
        self._require_manual_backward_finalization = required

    @property
    def should_finalize_after_backward(self) -> bool:
        # Gradients are averaged when backward ends, and never earlier.
        return self._require_manual_backward_finalization

    def finalize_backward(self) -> None:
        """Only refuse a call during backward, which by its end has averaged the gradients already."""
        if not self._require_manual_backward_finalization:
            raise RuntimeError("finalize_backward() needs require_manual_backward_finalization to be True.")
        with runtime.outside_backward("DistributedDataParallel.finalize_backward"):
            pass

    def _get_ddp_logging_data(self: Any) -> dict[str, Any]:
        """Return the settings, without the timings that the stock reducer would add."""
        parameters = [parameter for parameter in self._module_parameters if parameter.requires_grad]
        return {
            "module_name": type(self.module).__name__,
            "backend_name": dist.get_backend(self.process_group),
            "world_size": self.process_group.size(),
            "rank": self.process_group.rank(),
            "num_parameter_tensors": len(parameters),
            "bucket_cap_bytes": self.bucket_bytes_cap,
            "broadcast_buffers": self.forward_sync_buffers,
            "find_unused_parameters": self.find_unused_parameters,
            "gradient_as_bucket_view": self.gradient_as_bucket_view,
            "static_graph": self.static_graph,
            "comm_hook": self._replica.options.comm_hook_name or None,
            "join_uneven_inputs": self._join_config.enable,
            "has_sync_bn": any(isinstance(each, nn.SyncBatchNorm | SyncBatchNorm) for each in self.module.modules()),
        }

    def _set_ddp_runtime_logging_sample_rate(self, sample_rate: int) -> None:
        if sample_rate < 1:
            raise ValueError("DDP runtime logging sample rate should be equal or greater than 1")

    def _assign_modules_buffers(self) -> None:
        """Do nothing, since the lists of buffers are properties here."""

    def _set_static_graph(self) -> None:
        self.static_graph = True

    def _remove_autograd_hooks(self: Any) -> None:
        release(self)

    def _register_builtin_comm_hook(self: Any, comm_hook_type: Any) -> None:
        hooks = {"ALLREDUCE": default_hooks.allreduce_hook, "FP16_COMPRESS": default_hooks.fp16_compress_hook}
        self.register_comm_hook(self.process_group, hooks[comm_hook_type.name])

    def _register_fused_optim(self, *args: Any, **kwargs: Any) -> None:
        refuse("_register_fused_optim", "Step the optimizer after backward() returns.")

    def _register_buffer_comm_hook(self, *args: Any, **kwargs: Any) -> None:
        refuse("_register_buffer_comm_hook", "Pass forward_sync_buffers=False, and exchange the buffers yourself.")

    def _update_process_group(self, new_process_group: Any) -> None:
        refuse("_update_process_group", "Wrap the module again, with the new group.")

    def _set_sparse_metadata(self, global_unique_ids: Any) -> None:
        refuse("_set_sparse_metadata", "Sparse gradients are averaged without it.")

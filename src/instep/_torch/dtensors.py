"""Reads what FSDP2 and DTensor keep private. It imports neither, so a job without them pays nothing."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

from torch import Tensor

from instep._torch.tensors import versions

_local_tensor = attrgetter("_local_tensor")


def fsdp_modules() -> list[Any]:
    """List all modules that `fully_shard` has been called on, including those that a user's object hides."""
    if (fsdp := sys.modules.get("torch.distributed.fsdp")) is None:
        return []
    registry = sys.modules["torch.distributed._composable_state"]._module_state_mapping
    return [module for module in list(registry) if isinstance(module, fsdp.FSDPModule)]


def ids_with_unreduced_gradients() -> set[int]:
    """Return the ids of the parameters for which FSDP2 holds a gradient that is not in `.grad` yet.

    It does so after `set_requires_gradient_sync(False)` or `set_requires_all_reduce(False)`.
    """
    found = set()
    for module in fsdp_modules():
        state = module._get_fsdp_state()
        groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
        for group in filter(None, groups):
            for each in group.fsdp_params:
                unsharded = getattr(each, "_unsharded_param", None)  # there is none before the first forward pass
                held = group._partial_reduce_output, each.unsharded_accumulated_grad, getattr(unsharded, "grad", None)
                if any(gradient is not None for gradient in held):
                    found.add(id(each.sharded_param))
    return found


def dtensor_versions(dtensors: Sequence[Tensor]) -> list[object]:
    """Return each DTensor's version with that of its shard, since FSDP2 accumulates a gradient into the shard."""
    return list(zip(versions(dtensors), versions(list(map(_local_tensor, dtensors))), strict=True))

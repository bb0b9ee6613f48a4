"""What instep needs from inside FSDP2, which has no hook round its collectives."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from instep._torch.operators import without_interception
from instep._utils.monkey_patching import monkey_patch

ParameterGroup = Any  # an `FSDPParamGroup`: the parameters that one call of `fully_shard` gathers and reduces together
# Takes the call that runs FSDP's function, and that function's arguments by name, which it may change.
AroundReduce = Callable[[Callable[[], Any], dict[str, Any]], Any]


def sharded_modules() -> list[Any]:
    """List the modules that `fully_shard` has been called on. This imports nothing."""
    states = sys.modules.get("torch.distributed._composable_state")
    if states is None or not states._module_state_mapping:
        return []
    from torch.distributed.fsdp import FSDPModule

    return [module for module in list(states._module_state_mapping) if isinstance(module, FSDPModule)]


def intercept_collectives(
    before_use: Callable[[ParameterGroup], None], before_gather: Callable[[str], None], around_reduce: AroundReduce
) -> None:
    """Have these called whenever parameters are needed, are about to be all-gathered, and have gradients to reduce."""
    from torch.distributed.fsdp._fully_shard import _fsdp_param_group as module

    signature = inspect.signature(module.foreach_reduce)

    @monkey_patch(module.FSDPParamGroup, "unshard")
    def _(original: Callable[..., None], group: ParameterGroup, *args: Any, **kwargs: Any) -> None:
        with without_interception():  # here and below: the purity check must not take FSDP's work for the part's own
            before_use(group)
            original(group, *args, **kwargs)

    def call_without_interception(original: Callable[..., None], group: ParameterGroup) -> None:
        with without_interception():
            original(group)

    monkey_patch(module.FSDPParamGroup, "wait_for_unshard")(call_without_interception)
    monkey_patch(module.FSDPParamGroup, "reshard")(call_without_interception)

    @monkey_patch(module, "foreach_all_gather")
    def _(original: Callable[..., Any], parameters: list[Any], *args: Any, **kwargs: Any) -> Any:
        before_gather(parameters[0]._param_fqn or "")
        return original(parameters, *args, **kwargs)

    @monkey_patch(module, "foreach_reduce")
    def _(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(signature.parameters, args, strict=False), **kwargs)
        return around_reduce(lambda: original(**arguments), arguments)


def defer_all_reduces(is_deferred: Callable[[], bool]) -> None:
    """Under hybrid sharding, act as `set_requires_all_reduce(False)` in each backward pass for which this is true."""
    from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup

    # FSDP reads this flag in several places, so it is not enough to change the argument of its reduction.
    @monkey_patch(FSDPParamGroup, "post_backward")
    def _(original: Callable[..., None], group: ParameterGroup, *args: Any) -> None:
        users_choice = group.all_reduce_grads
        group.all_reduce_grads = users_choice and not is_deferred()
        try:
            original(group, *args)
        finally:
            group.all_reduce_grads = users_choice


def trains_in_half_precision(group: ParameterGroup) -> bool:
    """Say whether any of a group's trained parameters is cast to 16 bits or fewer when it is gathered."""
    dtypes = (each.param_dtype for each in group.fsdp_params if each.sharded_param.requires_grad)
    return any(dtype is not None and dtype.itemsize < 4 for dtype in dtypes)


def names_of(parameters: list[Any]) -> list[str]:
    return [parameter._param_fqn or "" for parameter in parameters]


def sharded_parameters(group: ParameterGroup) -> list[nn.Parameter]:
    return [parameter.sharded_param for parameter in group.fsdp_params]


def unsharded_parameters(group: ParameterGroup) -> list[nn.Parameter]:
    """List the whole parameters that a forward pass uses, if the group has ever been gathered."""
    return [parameter._unsharded_param for parameter in group.fsdp_params if hasattr(parameter, "_unsharded_param")]


def ranks_of(group: ParameterGroup) -> list[int]:
    """List the global ranks over which a group's parameters are sharded or replicated."""
    return sorted(group.mesh_info.mesh.mesh.flatten().tolist())


def reset_after_error(modules: list[nn.Module], groups: list[ParameterGroup]) -> bool:
    """Forget a forward or backward pass that has not ended. Return False if this torch cannot, as before 2.13."""
    for whole in (whole for group in groups for whole in unsharded_parameters(group)):
        whole.grad = None  # which `zero_grad()` would not reach
    for parameter in (parameter for group in groups for parameter in group.fsdp_params):
        # In torch 2.16 this is a read-only alias of the gradient that has just been cleared.
        if parameter.unsharded_accumulated_grad is not None:
            parameter.unsharded_accumulated_grad = None
    roots: list[Any] = [module for module in modules if module._get_fsdp_state()._is_root]  # type: ignore[operator]
    for root in roots:
        if not hasattr(root, "reset_iter_state"):
            return False
        root.reset_iter_state()
    return True

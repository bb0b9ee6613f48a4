"""The drop-in for torch's DistributedDataParallel ("stock DDP").

Errors and warnings that torch also gives keep torch's words.
"""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Join, Joinable, JoinHook

from instep._api.replicate import add_replica
from instep._api.replicate_arguments import checked_on_drift, environment_allows_overlap
from instep._dropin import comm_hooks, differences, join
from instep._dropin.shims import StockShims, refuse
from instep._engine.broadcast.whole_models import WhatToBroadcast, broadcast_buffers_like_ddp
from instep._engine.group import ReplicaGroup
from instep._engine.hooks.install import watch_training
from instep._engine.model.replica import Replica
from instep._engine.model.wrappers import InstepWrapper, unwrapped
from instep._engine.runtime import runtime
from instep._protocol.agreed import OnDrift, ReplicaOptions
from instep._torch.autograd import disable_compile, in_backward
from instep._torch.distributed import default_group
from instep._torch.graph_splitting import MIN_SPLIT_BYTES, set_active_ddp_module
from instep._torch.requirements import require_supported_torch
from instep._torch.stock_ddp import StockDDP, device_index, keeps_replicas_equal, never_compile_frame
from instep._torch.tensors import unwrap_compiled, without_compile_prefix
from instep._utils.errors import format_list, warn

_MB = 1 << 20
_STOCK_CAP_MB = 25
# Keys in a pickle that stock DDP wrote, and that opens as this class under `patch`. They are left out.
_STOCK_ONLY = ("_module_parameters", "modules_buffers", "named_module_buffers", "_comm_hooks")


class DistributedDataParallel(StockShims, InstepWrapper, StockDDP):  # type: ignore[misc]
    """A drop-in for `torch.nn.parallel.DistributedDataParallel`. Constructing it is collective.

    It takes all of torch's arguments, and keeps `.module` and the `module.` prefix of its keys. It is a subclass of
    torch's, so `isinstance` holds, but it never runs torch's constructor. Gradients are averaged whether the script
    calls the wrapper or the module inside, as with `instep.replicate`. [Moving from DDP](../how-to/migration.md) lists
    the differences. As torch's does, it needs a process group, so start the example with torchrun.

    Args:
        on_drift: The one new argument, which is that of `instep.replicate`. By default it is the value of
            `INSTEP_ON_DRIFT`, or else `"raise"`.

    Examples:
        ```python
        import instep
        import torch

        job = instep.init(seed=0)
        ddp = instep.DistributedDataParallel(torch.nn.Linear(1, 1).to(job.device))
        x = torch.tensor([job.rank + 1.0], device=job.device)
        ddp.module(x).backward()  # stock DDP would not average this
        job.print(ddp.module.weight.grad.item())  # prints: 1.5
        ```
    """

    _last_pass_was_local = False  # the last forward pass with gradients was under `no_sync`

    def __init__(
        self,
        module: nn.Module,
        device_ids: Sequence[int | str | torch.device] | None = None,
        output_device: int | str | torch.device | None = None,
        dim: int = 0,
        broadcast_buffers: bool | None = None,
        init_sync: bool = True,
        process_group: dist.ProcessGroup | None = None,
        bucket_cap_mb: float | None = None,
        find_unused_parameters: bool = False,
        check_reduction: bool = False,
        gradient_as_bucket_view: bool = False,
        static_graph: bool = False,
        delay_all_reduce_named_params: Sequence[tuple[str, nn.Parameter]] | None = None,
        param_to_hook_all_reduce: nn.Parameter | None = None,
        mixed_precision: Any = None,
        device_mesh: Any = None,
        skip_all_reduce_unused_params: bool = False,
        bucket_cap_mb_list: Sequence[float] | None = None,
        batched_grad_copy: bool = False,
        forward_sync_buffers: bool | None = None,
        lazy_bucket_allocation: bool = False,
        *,
        on_drift: OnDrift | None = None,
    ) -> None:
        nn.Module.__init__(self)
        Joinable.__init__(self)
        unwrapped(module, "DistributedDataParallel")  # raises if it is no module
        if (delay_all_reduce_named_params is None) != (param_to_hook_all_reduce is None):
            raise ValueError(
                "delay_all_reduce_named_params and param_to_hook_all_reduce need to be set at the same time."
            )
        if mixed_precision is not None:
            refuse("mixed_precision", "Use torch.autocast, and a compressing hook in register_comm_hook.")
        self.process_group: Any = self._choose_group(process_group, device_mesh)
        self.module = module
        self.parameters_to_ignore = set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))
        self._set_devices(device_ids, output_device)
        _warn_of_deprecated_arguments(broadcast_buffers, forward_sync_buffers, check_reduction)

        self.dim = dim
        self.find_unused_parameters = find_unused_parameters
        self.gradient_as_bucket_view = gradient_as_bucket_view
        self.static_graph = static_graph
        self.skip_all_reduce_unused_params = skip_all_reduce_unused_params
        self.batched_grad_copy = batched_grad_copy
        self.lazy_bucket_allocation = lazy_bucket_allocation
        self.mixed_precision = None
        self.require_forward_param_sync = True
        self.use_side_stream_for_tensor_copies = True
        self.broadcast_bucket_size = 250 * _MB
        cap_mb = max(bucket_cap_mb_list) if bucket_cap_mb_list else bucket_cap_mb
        self.bucket_bytes_cap = int((_STOCK_CAP_MB if cap_mb is None else cap_mb) * _MB)
        self.bucket_bytes_cap_list = [int(cap * _MB) for cap in bucket_cap_mb_list or ()]
        self.bucket_bytes_cap_default = cap_mb is None

        buffers_at_start = forward_sync_buffers is not None or broadcast_buffers is None or broadcast_buffers
        syncs_buffers = buffers_at_start if forward_sync_buffers is None else forward_sync_buffers
        self._make_replica(ReplicaOptions(_on_drift(on_drift), cap_mb, bool(syncs_buffers)))
        copies: WhatToBroadcast = "everything" if buffers_at_start else "parameters"
        self._ensure_replicated(copies if init_sync else "nothing")
        if nn.parallel.DistributedDataParallel is DistributedDataParallel:  # the script was written for torch's
            differences.watch(self, self._replica)

    def _choose_group(self, group: dist.ProcessGroup | None, mesh: Any) -> Any:
        if mesh is None:
            return default_group() if group is None else group
        if group is not None:
            raise RuntimeError("Cannot specify both process_group and device_mesh arguments.")
        if mesh.ndim != 1:
            raise RuntimeError(f"Only 1D device mesh is supported, but got {mesh}.")
        self.device_mesh = mesh
        return mesh.get_group(mesh_dim=0)

    def _set_devices(self, device_ids: Sequence[Any] | None, output_device: Any) -> None:
        """Check the devices as stock DDP does, and set the attributes that describe them."""
        parameters = self._module_parameters
        if not any(parameter.requires_grad for parameter in parameters):
            raise RuntimeError(
                "DistributedDataParallel is not needed when a module doesn't have any parameter that "
                "requires a gradient."
            )
        if device_ids is not None and len(device_ids) > 1:
            raise ValueError("device_ids can only be None or contain a single element.")
        devices = {parameter.device for parameter in parameters}
        if len(device_types := {device.type for device in devices}) > 1:
            raise ValueError(
                "DistributedDataParallel's input module must be on the same type of devices, but input "
                f"module parameters locate in {device_types}."
            )
        self.device, self.device_type = parameters[0].device, parameters[0].device.type
        self.is_multi_device_module = len(devices) > 1
        self.device_ids = self.output_device = None
        if device_ids and self.device_type != "cpu" and not self.is_multi_device_module:
            self.device_ids = [device_index(device_ids[0])]
            self.output_device = device_index(device_ids[0] if output_device is None else output_device)
        elif device_ids or output_device:
            raise ValueError(
                "DistributedDataParallel device_ids and output_device arguments only work with "
                "single-device/multiple-device GPU modules or CPU modules, but got "
                f"device_ids {device_ids}, output_device {output_device}, and module parameters {devices}."
            )

    def _make_replica(self, options: ReplicaOptions) -> None:
        """Make the module's replica, which belongs to no group until `_ensure_replicated`. This is local."""
        require_supported_torch()
        # Stock DDP takes the name of a parameter at the root with a dot before it, too.
        ignored = {without_compile_prefix(name).lstrip(".") for name in self.parameters_to_ignore}
        inner = unwrapped(self.module, "DistributedDataParallel")
        options = options._replace(overlap=environment_allows_overlap(), is_drop_in=True)
        self._replica = Replica(inner, lambda name: without_compile_prefix(name) in ignored, options)
        self._group: ReplicaGroup | None = None
        never_compile_frame(DistributedDataParallel.forward.__code__)

    def _ensure_replicated(self, copies: WhatToBroadcast = "nothing") -> ReplicaGroup:
        """Return the replica's group. The first call adds it there, which is collective, and broadcasts `copies`."""
        if self._group is None:
            self._group = add_replica(self._replica, self.process_group, None, copies)
        return self._group

    @property
    def _module_parameters(self) -> list[nn.Parameter]:  # type: ignore[override]
        return [p for name, p in self.module.named_parameters() if name not in self.parameters_to_ignore]

    @property
    def named_module_buffers(self) -> dict[str, torch.Tensor]:  # type: ignore[override]
        return {name: b for name, b in self.module.named_buffers() if name not in self.parameters_to_ignore}

    @property
    def modules_buffers(self) -> list[torch.Tensor]:  # type: ignore[override]
        return list(self.named_module_buffers.values())

    @property
    def require_backward_grad_sync(self) -> bool:
        return self._replica.sync_policy.enabled

    @require_backward_grad_sync.setter
    def require_backward_grad_sync(self, value: bool) -> None:
        self._replica.sync_policy.set_enabled(value)

    @property
    def forward_sync_buffers(self) -> bool:
        return self._replica.options.syncs_buffers

    @forward_sync_buffers.setter
    def forward_sync_buffers(self, value: bool) -> None:
        self._replica.change_options(syncs_buffers=bool(value))

    broadcast_buffers = forward_sync_buffers

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        policy = self._replica.sync_policy
        policy.begin_forward()
        began_local = policy.backward_is_local
        if self._join_config.enable:
            self._notify_join()
        if self.require_forward_param_sync and self._replica.options.syncs_buffers and self._replica.scan.has_buffers:
            self._copy_buffers()
        if self.device_ids and (inputs or kwargs):
            (inputs,), (kwargs,) = self.to_kwargs(inputs, kwargs, self.device_ids[0])  # type: ignore[no-untyped-call]
        if torch.compiler.is_compiling():
            output = self._run_ddp_forward(*inputs, **kwargs)
        else:
            outer = self._split_graphs(self)
            try:
                with torch.profiler.record_function("DistributedDataParallel.forward"):
                    output = self._run_ddp_forward(*inputs, **kwargs)
            finally:
                self._split_graphs(outer)
        if torch.is_grad_enabled():
            policy.expect_backward(syncs=policy.enabled)
            self.require_forward_param_sync = policy.enabled
            # Lightning's manual optimization turns syncing off at the end of a pass that has synced already.
            self._last_pass_was_local = began_local and policy.backward_is_local
        return output

    def _run_ddp_forward(self, *inputs: Any, **kwargs: Any) -> Any:
        """Call the module. `torch.compile` starts at this frame, after `forward` has asked it to split the graph."""
        return self.module(*inputs, **kwargs)

    @disable_compile
    def _copy_buffers(self) -> None:
        """Broadcast rank 0's buffers before a forward pass, as stock DDP does.

        Only a forward pass with gradients does so, so that one rank may evaluate alone.
        """
        group, replica = self._group, self._replica
        if group is None or group.link is None or group.closed or replica.released:
            return
        if in_backward() or runtime.state.loop is not None:
            return
        if torch.is_grad_enabled() and not self._join_config.enable:
            with runtime.outside_backward("DistributedDataParallel.forward"):
                broadcast_buffers_like_ddp(group, replica)
        elif (names := group.model_of(replica).buffers.apply_deferred_broadcast()) and not torch.is_grad_enabled():
            self._warn_of_unsynced_buffers(names)

    def _warn_of_unsynced_buffers(self, names: list[str]) -> None:
        if self._group and not self._group.control.rank and not self._replica.has_written_weights():  # as by a load
            warn(
                f"buffers of {self._replica.title} were set after its last backward pass: {format_list(names)}. "
                "Stock DDP would copy rank 0's now, but instep lets a rank evaluate alone. If other ranks evaluate "
                "too, and have not set them alike, call instep.sync(model) on every rank first."
            )

    @disable_compile
    def _split_graphs(self, wrapper: Any) -> Any:
        """Have `torch.compile` split graphs at this wrapper's buckets, if that helps. Return the previous wrapper."""
        # With `Batches`, graphs are split alike whatever the ranks and the transport.
        overlaps = self._group is not None and (runtime.run.uses_batches or self._group.overlaps(self.device.type))
        splits = overlaps and self._replica.options.overlap and self.bucket_bytes_cap >= MIN_SPLIT_BYTES
        return set_active_ddp_module(wrapper, DistributedDataParallel) if splits else None

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """Load a state as stock DDP does. With `strict=False`, also load one whose keys lack the "module." prefix."""
        result = nn.Module.load_state_dict(self, state_dict, strict, assign)
        unprefixed = {f"module.{key}" for key in result.unexpected_keys}.intersection(result.missing_keys)
        if unprefixed and len(result.unexpected_keys) == len(state_dict):
            return self.module.load_state_dict(state_dict, strict, assign)  # where stock DDP would load nothing
        return result

    @disable_compile
    def _notify_join(self) -> None:
        backward_follows = torch.is_grad_enabled() and not runtime.step_is_local(self._replica)
        join.notifier_of(self._ensure_replicated()).on_forward(self, backward_follows)

    def join(
        self, divide_by_initial_world_size: bool = True, enable: bool = True, throw_on_early_termination: bool = False
    ) -> Join:
        """Return a context in which ranks may run out of inputs. All ranks must enter it.

        At its end, all get the weights and the optimizer state of a rank that trained to the last.
        """
        notifier, divide = join.notifier_of(self._ensure_replicated()), divide_by_initial_world_size
        return join.SingleWrapperJoin(
            self, notifier, enable, throw_on_early_termination, divide_by_initial_world_size=divide
        )

    def join_hook(self, **kwargs: Any) -> JoinHook:
        return join.ShadowHook(
            self, self._ensure_replicated(), self._replica, kwargs.get("divide_by_initial_world_size", True)
        )

    def register_comm_hook(self, state: object, hook: Callable[..., Any]) -> None:
        """Let `hook(state, bucket)` reduce the dense gradients, as under stock DDP. Call this on every rank."""
        comm_hooks.check_hook(hook)
        replica, group = self._replica, self._ensure_replicated()
        if replica.options.comm_hook_name:
            raise RuntimeError("register_comm_hook or register_builtin_comm_hook can only be called once.")
        first_cap = [_MB] if self.bucket_bytes_cap_default else []  # stock DDP's first bucket is small by default
        caps = self.bucket_bytes_cap_list or [*first_cap, self.bucket_bytes_cap]
        group.model_of(replica).set_comm_hook(comm_hooks.adapt(state, hook))
        replica.change_options(
            comm_hook_name=getattr(hook, "__qualname__", type(hook).__name__),
            comm_hook_caps=tuple(caps),
            replicas_may_differ=not keeps_replicas_equal(hook),
        )

    def __getattr__(self, name: str) -> Any:
        """Look up public attributes on the wrapped module too."""
        try:
            return nn.Module.__getattr__(self, name)
        except AttributeError:
            # Libraries probe for private names to learn what they have done to this very object.
            if name.startswith("_") or name == "module" or not hasattr(self.module, name):
                raise
        return getattr(self.module, name)

    def __getstate__(self) -> dict[str, Any]:
        if self.process_group is not None:
            self._check_default_group()  # type: ignore[no-untyped-call]
        state = {key: value for key, value in vars(self).items() if key not in ("process_group", "_group", "_replica")}
        options = self._replica.options
        return state | {
            "_model": (options.bucket_cap_mb, options.syncs_buffers, self.require_backward_grad_sync),
            "_on_drift": options.on_drift,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore a copy or a pickle. One rank may make it alone, so it is replicated at its first backward pass."""
        nn.Module.__setstate__(
            self, {key: value for key, value in state.items() if key not in (*_STOCK_ONLY, "_model", "_on_drift")}
        )
        self.process_group = dist.group.WORLD
        stock_settings = (None, state.get("broadcast_buffers", True), state.get("require_backward_grad_sync", True))
        cap_mb, syncs_buffers, enabled = state.get("_model", stock_settings)
        if existing := runtime.find(unwrap_compiled(self.module)):  # a shallow copy
            self._group, self._replica = existing
            return
        self._make_replica(ReplicaOptions(_on_drift(state.get("_on_drift")), cap_mb, syncs_buffers))
        self._replica.sync_policy.set_enabled(enabled)
        reference = weakref.WeakMethod(self._ensure_replicated)
        runtime.dormant[self._replica] = lambda: (method := reference()) and method()
        watch_training()


DistributedDataParallel.__module__ = "instep"


def _on_drift(given: OnDrift | None) -> OnDrift:
    """Return the argument, or else INSTEP_ON_DRIFT, which serves scripts that are not to be changed."""
    if given is not None:
        return checked_on_drift("on_drift", given)
    return checked_on_drift("INSTEP_ON_DRIFT", os.environ.get("INSTEP_ON_DRIFT") or "raise")


def _warn_of_deprecated_arguments(
    broadcast_buffers: bool | None, forward_sync_buffers: bool | None, check: bool
) -> None:
    if broadcast_buffers is not None and forward_sync_buffers is not None:
        warn(
            "Both `broadcast_buffers` and `forward_sync_buffers` were specified. `broadcast_buffers` is "
            "deprecated and its value is ignored when `forward_sync_buffers` is provided.",
            FutureWarning,
        )
    elif broadcast_buffers is not None:
        warn(
            "`broadcast_buffers` is deprecated. Use `forward_sync_buffers` instead. IMPORTANT: unlike "
            "`broadcast_buffers=False`, `forward_sync_buffers=False` still syncs buffers at init.",
            FutureWarning,
        )
    if check:
        warn("The `check_reduction` argument in `DistributedDataParallel` module is deprecated.", FutureWarning)

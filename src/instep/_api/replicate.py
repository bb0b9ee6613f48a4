"""`replicate`, which hands a model to the engine."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import nn

from instep._api import replicate_arguments as arguments
from instep._engine.broadcast import whole_models
from instep._engine.broadcast.whole_models import WhatToBroadcast
from instep._engine.group import ReplicaGroup
from instep._engine.hooks.install import split_compiled_graphs, watch_loading, watch_training
from instep._engine.model.replica import Replica
from instep._engine.model.wrappers import InstepWrapper, unwrapped
from instep._engine.runtime import check_group, runtime
from instep._protocol.agreed import BufferRule, OnDrift, ReplicaOptions
from instep._protocol.explain import cannot_replicate
from instep._torch.requirements import require_supported_torch
from instep._torch.stock_ddp import StockDDP
from instep._transport.connect import chosen_transport
from instep._utils.errors import ArgumentError, ArgumentTypeError

Module = TypeVar("Module", bound=nn.Module)


def replicate(
    module: Module,
    *,
    process_group: dist.ProcessGroup | None = None,
    ignore: Iterable[str] = (),
    on_drift: OnDrift = "raise",
    timeout: float | timedelta | None = None,
    bucket_cap_mb: float | None = None,
    overlap: bool = True,
    buffers: Mapping[str, BufferRule] | None = None,
    reduce_dtype: torch.dtype | None = None,
) -> Module:
    """Copy rank 0's parameters and buffers to all ranks, and all-reduce the model's gradients from now on. Collective.

    This takes the place of wrapping the model in DDP. After a plain `loss.backward()`, each `.grad` holds the mean over
    the ranks, whichever of the model's methods computed the loss. See [how gradients are
    synchronised](../concepts/gradient-sync.md).

    Args:
        module: The model, already on its device.
        process_group: The ranks that share the model. By default it is the default group, which is started from [the
            launcher's variables](environment.md) if there is none. Under plain `python` there is one rank.
        ignore: Names or glob patterns of parameters and buffers that stay local to each rank. Each of them must match
            something.
        on_drift: What to do if [the ranks' weights come to differ](errors.md#drifterror). `"raise"` raises
            `DriftError`. `"warn"` warns once, and checks no more until `instep.sync`. `"heal"` gives all ranks rank 0's
            weights and optimizer state, and warns. `"ignore"` turns the check off.
        timeout: How long to wait for another rank, in seconds or as a `timedelta`. It holds for all models on the
            process group. By default it is the group's own timeout.
        bucket_cap_mb: The size, in megabytes, of the buckets in which gradients are all-reduced during backward, over a
            process group. By default it is 4 on the CPU and 25 on an accelerator. On an accelerator, the first bucket
            holds 1 MB at most, and the last ones less than the cap.
        overlap: Whether buckets are sent while the backward pass still runs. Pass `False` if [your own code calls
            collectives during backward](../accelerators.md#your-own-collectives-inside-backward). `INSTEP_OVERLAP=0`
            does that for all models.
        buffers: A dict from names or glob patterns of buffers to the rule that combines the ranks' values. `"sum"` adds
            up each rank's change, `"mean"`, `"min"` and `"max"` combine the values, and `"rank0"` keeps rank 0's. The
            first pattern that matches counts. Torch's own layers need no rule. Under `Batches`, a rule combines the
            parts, and not the ranks.
        reduce_dtype: A floating dtype, such as `torch.bfloat16`, in which wider gradients are sent. `.grad` keeps its
            dtype. The result then depends on the number of ranks: see [making a job faster](../how-to/speed.md).

    Returns:
        The module itself, with no wrapper. Its class and its `state_dict` keys stay as they were.

    Raises:
        MismatchError: The ranks' models differ in names, shapes, dtypes or tied weights, or their settings differ.

    Examples:
        ```python
        import instep
        import torch

        job = instep.init(seed=0)
        model = instep.replicate(torch.nn.Linear(1, 1).to(job.device))
        x = torch.tensor([job.rank + 1.0], device=job.device)  # 1 on rank 0, and 2 on rank 1
        model(x).backward()
        job.print(model.weight.grad.item())  # prints: 1.5
        ```
    """
    inner = unwrapped(module, "replicate")
    on_drift = arguments.checked_on_drift("on_drift", on_drift)
    if not isinstance(overlap, bool):
        raise ArgumentTypeError(f"overlap is a {type(overlap).__name__}.\nPass True or False.")
    options = ReplicaOptions(
        on_drift,
        arguments.positive_or_none("bucket_cap_mb", bucket_cap_mb, "megabytes"),
        overlap=arguments.environment_allows_overlap() and overlap,
        buffers=arguments.checked_buffer_rules(inner, buffers),
        reduce_dtype=arguments.reduce_dtype_name(reduce_dtype),
    )
    require_supported_torch()
    replica = Replica(inner, arguments.ignore_predicate(inner, ignore), options)
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    add_replica(replica, process_group, arguments.positive_or_none("timeout", seconds, "seconds"))
    split_compiled_graphs()
    return module


def add_replica(
    replica: Replica,
    process_group: dist.ProcessGroup | None,
    timeout: float | None,
    copies: WhatToBroadcast = "everything",
) -> ReplicaGroup:
    """Add a replica to its process group, in place of any earlier one of the same module. Collective.

    This is what `replicate` and the drop-in have in common. `copies` says what is broadcast from rank 0.
    """
    module = replica.scan.root()
    assert module is not None
    _refuse_stock_wrapper(module)
    chosen_transport()  # raises for a bad INSTEP_TRANSPORT, also on one rank
    if reasons := replica.unsupported_tensors():
        raise cannot_replicate(replica.title, reasons)
    with runtime.outside_backward("replicate"):
        watch_training()
        device = next((each for each in replica.scan.devices.values() if each.type != "cpu"), torch.device("cpu"))
        group = runtime.group_for(check_group(process_group), device, timeout)
        replaced_group, replaced = runtime.find(module) or (None, None)
        _refuse_parameters_of_other_groups(replica, group, replaced)
        _refuse_shared_rules(replica, [other for other in runtime.replicas() if other is not replaced])
        if any(rule == "sum" for _, rule in replica.options.buffers):
            watch_loading()
        if replaced_group is not None and replaced is not None:
            replaced_group.release([replaced])
        whole_models.add_model(group, replica, copies)
    runtime.add_replicated(module, replica)
    return group


def _refuse_stock_wrapper(module: nn.Module) -> None:
    for name, submodule in module.named_modules():
        if isinstance(submodule, StockDDP) and not isinstance(submodule, InstepWrapper):
            raise ArgumentError(
                f"{name or 'the model'} is wrapped in torch's DistributedDataParallel, which instep replaces.\n"
                "Remove the wrapper, and pass the plain module."
            )


def _refuse_parameters_of_other_groups(new: Replica, group: ReplicaGroup, replaced: Replica | None) -> None:
    for other_group in runtime.groups:
        if other_group is group or other_group.closed:
            continue
        for other in other_group.replicas:
            if other is not replaced and (shared := other.mask_of_ids(new.scan.ids)):
                raise ArgumentError(
                    f"{shared.select(other.names)[0]} of {other.title} is already replicated on another "
                    "process group.\nName it in ignore=[...], or call instep.release on that model first."
                )


def _refuse_shared_rules(new: Replica, others: list[Replica]) -> None:
    """Refuse a rule for a buffer that another model holds too.

    The other model's buffer sync would overwrite the ranks' changes, or count them twice.
    """
    for other in others:
        for with_rules, holder in ((new, other), (other, new)):
            if not with_rules.options.buffers:
                continue
            held = set(map(id, holder.scan.buffers(with_non_persistent=True).values()))
            for name, buffer in with_rules.scan.buffers(with_non_persistent=True).items():
                if with_rules.combining_rule_for(name) and id(buffer) in held:
                    raise ArgumentError(
                        f"the buffer {name} of {with_rules.title} has a rule, and {holder.title} holds it too.\n"
                        "Give it its rule in one of them, and name it in ignore=[...] in the other."
                    )

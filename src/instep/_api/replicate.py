"""The public functions: argument checks, and the way into the engine."""

from __future__ import annotations

import contextlib
import difflib
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import timedelta
from typing import Any, TypeVar, cast, get_args

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from instep._engine.broadcast import whole_models
from instep._engine.broadcast.whole_models import Copies
from instep._engine.group import ReplicaGroup
from instep._engine.hooks import backward
from instep._engine.hooks.install import split_compiled_graphs, watch_loading, watch_training
from instep._engine.model.replica import Replica, matches
from instep._engine.model.wrappers import Wrapper, unwrapped
from instep._engine.runtime import check_group, group_of, runtime
from instep._protocol.agreed import BufferRule, OnDrift, ReplicaOptions
from instep._protocol.explain import cannot_replicate
from instep._tensors.kinds import dtype_name
from instep._torch.autograd import untraced
from instep._torch.optim import parameters_of
from instep._torch.requirements import require_supported_torch
from instep._torch.stock_ddp import StockDDP
from instep._torch.tensors import without_compile_prefix
from instep._transport.connect import chosen_transport
from instep._utils.argument_checks import kind_of
from instep._utils.errors import ArgumentError, ArgumentTypeError, InstepError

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
    """Give all ranks rank 0's state, and from now on average this module's gradients. Collective.

    Args:
        module: The model. It is returned as it is: same object, class and `state_dict` keys.
        process_group: The ranks that share it. By default it is the default group, which is started
            from torchrun's variables if need be. Under plain `python` there is one rank.
        ignore: Names or glob patterns of parameters and buffers that stay local.
        on_drift: What to do about weights that differ between ranks: "raise", "warn", "ignore", or
            "heal", which copies rank 0's weights and optimizer state and warns.
        timeout: Seconds to wait for another rank, for all models on the group. By default, the group's.
        bucket_cap_mb: The size at which gradients leave during backward, on the process-group transport.
        overlap: Whether they may leave during backward. Turn it off if your own code has collectives there.
        buffers: For names or glob patterns of buffers, how the ranks' values are combined: "sum", "mean", "min"
            or "max". "sum" adds up each rank's change. "rank0" keeps rank 0's value.
        reduce_dtype: A narrower dtype in which gradients travel, such as torch.bfloat16. `.grad` keeps its own.
    """
    inner = unwrapped(module, "replicate")
    on_drift = checked_on_drift("on_drift", on_drift)
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if not isinstance(overlap, bool):
        raise ArgumentTypeError(f"overlap is a {type(overlap).__name__}.\nPass True or False.")
    cap_mb = _positive("bucket_cap_mb", bucket_cap_mb, "megabytes")
    options = ReplicaOptions(on_drift, cap_mb, overlap=overlap_is_allowed() and overlap, buffers=_rules(inner, buffers))
    options = options._replace(reduce_dtype=_reduce_dtype_name(reduce_dtype))
    require_supported_torch()
    add_replica(
        Replica(inner, _ignorer(inner, ignore), options), process_group, _positive("timeout", seconds, "seconds")
    )
    split_compiled_graphs()
    return module


def checked_on_drift(name: str, value: Any) -> OnDrift:
    if value not in get_args(OnDrift):
        raise ArgumentError(f"{name} is {value!r}.\nUse one of {', '.join(map(repr, get_args(OnDrift)))}.")
    return cast(OnDrift, value)


def _reduce_dtype_name(dtype: object) -> str:
    fix = "Pass torch.bfloat16, torch.float16, torch.float32 or None."
    if dtype is None:
        return ""
    if not isinstance(dtype, torch.dtype):
        raise ArgumentTypeError(f"reduce_dtype is {kind_of(dtype)}.\n{fix}")
    if dtype not in (torch.bfloat16, torch.float16, torch.float32, torch.float64):
        raise ArgumentError(f"reduce_dtype is {dtype}, in which no mean can be taken.\n{fix}")
    return dtype_name(dtype)


def overlap_is_allowed() -> bool:
    """Say whether gradients may leave during backward. The variable serves scripts that never call `replicate`."""
    setting = os.environ.get("INSTEP_OVERLAP") or "1"
    if setting not in ("0", "1"):
        raise ArgumentError(f"INSTEP_OVERLAP is {setting!r}.\nSet it to 0 or 1, or leave it unset.")
    return setting == "1"


def add_replica(
    replica: Replica, given: dist.ProcessGroup | None, timeout: float | None, copies: Copies = "everything"
) -> ReplicaGroup:
    """`replicate` after the checks that the drop-in makes in its own way."""
    module = replica.scan.root()
    assert module is not None
    _refuse_stock_wrapper(module)
    chosen_transport()
    if reasons := replica.unsupported_tensors():
        raise cannot_replicate(replica.title, reasons)
    with runtime.outside_backward("replicate"):
        watch_training()
        device = next((each for each in replica.scan.devices.values() if each.type != "cpu"), torch.device("cpu"))
        group, earlier = runtime.group_for(check_group(given), device, timeout), runtime.find(module)
        for other in runtime.groups:
            if other is not group and not other.closed:
                for held in other.replicas:
                    if (other, held) != earlier and (shared := held.mask_of_ids(replica.scan.ids)):
                        raise ArgumentError(
                            f"{shared.select(held.names)[0]} of {held.title} is already replicated on another "
                            "process group.\nName it in ignore=[...], or call instep.release on that model first."
                        )
        _refuse_shared_rules(replica, [r for r in runtime.replicas() if earlier is None or r is not earlier[1]])
        if any(rule == "sum" for _, rule in replica.options.buffers):
            watch_loading()
        if earlier is not None:
            earlier[0].release([earlier[1]])
        whole_models.add_model(group, replica, copies)
    runtime.add_replicated(module, replica)
    return group


@contextlib.contextmanager
def no_sync(*modules: nn.Module) -> Iterator[None]:
    """Keep the gradients of these models local, or of all models if none is named.

    The next backward or optimizer step outside averages them. A step inside is local training,
    and suspends the model's drift check until `sync`.
    """
    with runtime.no_sync([_followed(module, "no_sync")[1] for module in modules]):
        yield


@untraced
def sync(module: Any, *others: Any) -> None:
    """Copy rank 0's state to all ranks now: of models, optimizers, schedulers and loss scalers. Collective."""
    with runtime.outside_backward("sync"):
        placed = [_with_group(thing) for thing in (module, *others)]
        usual = next((group for group, _ in placed if group is not None), None) or group_of(None)
        for group in runtime.groups:
            if things := [thing for own, thing in placed if (own or usual) is group]:
                whole_models.sync(group, things)


def _with_group(thing: Any) -> tuple[ReplicaGroup | None, Any]:
    """Give what `sync` copies, and the group that it belongs to, if it shows one."""
    if isinstance(thing, nn.Module):
        return _connected(thing, "sync")
    if isinstance(thing, type) or not (hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")):
        raise ArgumentTypeError(
            f"instep.sync got {kind_of(thing)}, which has no state to copy.\nPass each torch.nn.Module, optimizer, "
            "scheduler or loss scaler as an argument of its own."
        )
    optimizer = thing if isinstance(thing, Optimizer) else getattr(thing, "optimizer", None)
    ids = frozenset(map(id, parameters_of(optimizer))) if isinstance(optimizer, Optimizer) else frozenset()
    groups = [g for g in runtime.groups if not g.closed and any(replica.mask_of_ids(ids) for replica in g.replicas)]
    if isinstance(thing, Optimizer) and len(groups) != 1:
        raise ArgumentError(
            f"instep.sync got a {type(thing).__name__} whose parameters are replicated on {len(groups)} process "
            "groups.\nCall instep.replicate on its model first, and give each process group an optimizer of its own."
        )
    return next(iter(groups), None), thing


@untraced
def verify(module: nn.Module) -> None:
    """Compare all parameters and persistent buffers now, and raise `DriftError` if any differ. Collective."""
    with runtime.outside_backward("verify"):
        whole_models.verify(*_connected(module, "verify"))


@untraced
def skip() -> None:
    """Take part in place of `backward()`, adding nothing, and receive the mean. Collective."""
    with runtime.outside_backward("skip"):
        backward.skip()


def release(module: nn.Module) -> None:
    """Stop following a model on this rank. It is an ordinary local model again."""
    inner = unwrapped(module, "release")
    with runtime.outside_backward("release"):
        if not runtime.was_released(inner):
            runtime.release(*_followed(module, "release"))


def _followed(module: nn.Module, name: str) -> tuple[ReplicaGroup, Replica]:
    inner = unwrapped(module, name)
    found = runtime.find(inner)
    if found is None:
        raise ArgumentError(
            f"instep.{name} got a {type(inner).__name__} that is not replicated.\n"
            "Pass the very module that instep.replicate got: not a part or a copy, and not after instep.release."
        )
    return found


def _connected(module: nn.Module, name: str) -> tuple[ReplicaGroup, Replica]:
    group, replica = _followed(module, name)
    if group.closed:
        raise InstepError(f"the process group of {replica.title} is destroyed.\nCall instep.{name} before that.")
    runtime.refuse_if_made_too_early(group)
    return group, replica


def _refuse_stock_wrapper(module: nn.Module) -> None:
    for name, part in module.named_modules():
        if isinstance(part, StockDDP) and not isinstance(part, Wrapper):
            raise ArgumentError(
                f"{name or 'the model'} is wrapped in torch's DistributedDataParallel, which instep replaces.\n"
                "Remove the wrapper, and pass the plain module."
            )


def _positive(name: str, value: object, unit: str) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise ArgumentTypeError(f"{name} is a {type(value).__name__}.\nPass a number of {unit}, or None.")
    if not 0 < value < math.inf:
        raise ArgumentError(f"{name} is {value}.\nPass a positive, finite number of {unit}, or None.")
    return float(value)


def _check_pattern(argument: str, pattern: object, names: list[str], nouns: str) -> None:
    if not isinstance(pattern, str):
        raise ArgumentTypeError(
            f"{argument} holds a {type(pattern).__name__}.\nPass names or glob patterns, as strings."
        )
    if not any(matches(pattern, name) for name in names):
        plain, names = without_compile_prefix(pattern), list(map(without_compile_prefix, names))
        inside = [f"{plain}.*"] if any(name.startswith(f"{plain}.") for name in names) else []
        close = inside or difflib.get_close_matches(plain, names, 1)
        hint = (
            f"Did you mean {close[0]!r}?"
            if close
            else "Use the names that named_parameters() or named_buffers() gives."
        )
        raise ArgumentError(f"the {argument} pattern {pattern!r} matches no {nouns}.\n{hint}")


def _ignorer(module: nn.Module, ignore: Iterable[str]) -> Callable[[str], bool]:
    given = list(ignore) if isinstance(ignore, Iterable) and not isinstance(ignore, str) else [ignore]
    named = (*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False))
    for pattern in given:
        _check_pattern("ignore", pattern, [name for name, _ in named], "parameter or buffer")
    return lambda name: any(matches(pattern, name) for pattern in given)


def _rules(module: nn.Module, buffers: Mapping[str, BufferRule] | None) -> tuple[tuple[str, BufferRule], ...]:
    if not isinstance(buffers, Mapping | None):
        raise ArgumentTypeError(f"buffers is {kind_of(buffers)}.\nPass a dict, such as {{'count': 'sum'}}.")
    named, rules = dict(module.named_buffers(remove_duplicate=False)), tuple((buffers or {}).items())
    for pattern, rule in rules:
        _check_pattern("buffers", pattern, list(named), "buffer")
        if rule not in get_args(BufferRule):
            raise ArgumentError(
                f"the rule for {pattern!r} is {rule!r}.\nUse one of {', '.join(map(repr, get_args(BufferRule)))}."
            )
    for name, buffer in named.items():
        own = next((rule for pattern, rule in rules if matches(pattern, name)), None)
        if own and (buffer.dtype == torch.bool if own in ("sum", "mean") else buffer.is_complex()):
            raise ArgumentError(f"{name} is {buffer.dtype}, which has no {own}.\nGive it another rule or dtype.")
    return rules


def _refuse_shared_rules(new: Replica, others: list[Replica]) -> None:
    """Refuse a rule for a buffer that another model holds too.

    The other model's exchange would overwrite the ranks' changes, or count them twice.
    """
    for first, second in (pair for other in others for pair in ((new, other), (other, new)) if pair[0].options.buffers):
        theirs = set(map(id, second.scan.buffers(transient=True).values()))
        for name, buffer in first.scan.buffers(transient=True).items():
            if first.rule_for(name) and id(buffer) in theirs:
                raise ArgumentError(
                    f"the buffer {name} of {first.title} has a rule, and {second.title} holds it too.\n"
                    "Give it its rule in one of them, and name it in ignore=[...] in the other."
                )

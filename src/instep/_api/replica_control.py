"""The calls on models that are already replicated: `no_sync`, `sync`, `verify`, `skip` and `release`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.optim import Optimizer

from instep._engine.broadcast import whole_models
from instep._engine.group import ReplicaGroup
from instep._engine.hooks import backward
from instep._engine.model.replica import Replica
from instep._engine.model.wrappers import unwrapped
from instep._engine.runtime import group_of, runtime
from instep._torch.autograd import disable_compile
from instep._torch.optim import parameters_of
from instep._utils.argument_checks import describe_type
from instep._utils.errors import ArgumentError, ArgumentTypeError, InstepError


@contextlib.contextmanager
def no_sync(*modules: nn.Module) -> Iterator[None]:
    """Return a context in which gradients stay local, as for gradient accumulation. Not collective.

    What counts is where `backward()` runs, and not the forward pass. The next backward pass or optimizer step outside
    the context averages the gradients. An optimizer step inside it is local training, as in local SGD, and suspends the
    model's drift check until `instep.sync`.

    Args:
        *modules: The replicated models whose gradients stay local. If you name none, those of all models do.

    Examples:
        ```python
        import instep
        import torch

        job = instep.init(seed=0)
        model = instep.replicate(torch.nn.Linear(1, 1).to(job.device))
        x = torch.tensor([job.rank + 1.0], device=job.device)
        with instep.no_sync():
            model(x).backward()
        job.print(model.weight.grad.item())  # prints: 1.0
        model(x).backward()  # this averages the sum of both passes
        job.print(model.weight.grad.item())  # prints: 3.0
        ```
    """
    with runtime.no_sync([_find_replica(module, "no_sync")[1] for module in modules]):
        yield


@disable_compile
def sync(module: Any, *others: Any) -> None:
    """Copy rank 0's state of each argument to all ranks now. Collective.

    Call it after rank 0 alone has changed something, such as by loading weights. Only numbers, strings, tensors, and
    containers of them are sent.

    Args:
        module: A replicated model, whose parameters and persistent buffers are copied. Or an optimizer, whose settings
            are copied, and also its state for replicated parameters, unless it is sharded. Or anything else that has
            `state_dict` and `load_state_dict`, such as a scheduler, a loss scaler or a sampler.
        *others: More things of those kinds.

    Examples:
        ```python
        import instep
        import torch

        job = instep.init(seed=0)
        model = instep.replicate(torch.nn.Linear(1, 1).to(job.device))
        if job.rank == 0:
            torch.nn.init.constant_(model.bias, 7)
        instep.sync(model)
        job.print(instep.gather_objects([model.bias.item()]))  # prints: [7.0, 7.0]
        ```
    """
    with runtime.outside_backward("sync"):
        with_groups = [_with_group(stateful) for stateful in (module, *others)]
        fallback = next((group for group, _ in with_groups if group is not None), None) or group_of(None)
        for group in runtime.groups:
            if statefuls := [stateful for own, stateful in with_groups if (own or fallback) is group]:
                whole_models.sync(group, statefuls)


def _with_group(stateful: Any) -> tuple[ReplicaGroup | None, Any]:
    """Return the group of an argument of `sync`, if it has one, and the object to copy: for a model, its replica."""
    if isinstance(stateful, nn.Module):
        return _find_connected_replica(stateful, "sync")
    if isinstance(stateful, type) or not (hasattr(stateful, "state_dict") and hasattr(stateful, "load_state_dict")):
        raise ArgumentTypeError(
            f"instep.sync got {describe_type(stateful)}, which has no state to copy.\nPass each torch.nn.Module, "
            "optimizer, scheduler or loss scaler as an argument of its own."
        )
    optimizer = stateful if isinstance(stateful, Optimizer) else getattr(stateful, "optimizer", None)
    ids = frozenset(map(id, parameters_of(optimizer))) if isinstance(optimizer, Optimizer) else frozenset()
    groups = [g for g in runtime.groups if not g.closed and any(replica.mask_of_ids(ids) for replica in g.replicas)]
    if isinstance(stateful, Optimizer) and len(groups) != 1:
        raise ArgumentError(
            f"instep.sync got a {type(stateful).__name__} whose parameters are replicated on {len(groups)} process "
            "groups.\nCall instep.replicate on its model first, and give each process group an optimizer of its own."
        )
    return next(iter(groups), None), stateful


@disable_compile
def verify(module: nn.Module) -> None:
    """Compare all of the ranks' parameters and persistent buffers now, bit for bit. Collective.

    Training checks a slice of the weights every few steps by itself. Call this when you want the whole answer at once.

    Args:
        module: A replicated model.

    Raises:
        DriftError: Some of them differ. NaNs in the same places count as equal.

    Examples:
        ```python
        import instep
        import torch

        job = instep.init(seed=0)
        model = instep.replicate(torch.nn.Linear(4, 1).to(job.device))
        instep.verify(model)
        job.print("the ranks agree")  # prints: the ranks agree
        ```
    """
    with runtime.outside_backward("verify"):
        whole_models.verify(*_find_connected_replica(module, "verify"))


@disable_compile
def skip() -> None:
    """Take the place of `loss.backward()` on a rank that leaves out its batch. Collective.

    This rank adds zero to the gradients, and receives the mean over all ranks as the others do, so it must still call
    `optimizer.step()`. Inside `instep.no_sync` it does nothing.

    Examples:
        ```python
        import instep
        import torch

        job = instep.init(seed=0)
        model = instep.replicate(torch.nn.Linear(1, 1).to(job.device))
        if job.rank == 1:  # say, its batch was corrupt
            instep.skip()
        else:
            model(torch.ones(1, device=job.device)).backward()
        job.print(model.weight.grad.item())  # prints: 0.5
        ```
    """
    with runtime.outside_backward("skip"):
        backward.skip()


def release(module: nn.Module) -> None:
    """Stop replicating a model on this rank, which makes it an ordinary local model again. Not collective.

    Dropping the last reference to the model does the same.

    Args:
        module: A replicated model.

    Examples:
        ```python
        import instep
        import torch

        job = instep.init(seed=0)
        model = instep.replicate(torch.nn.Linear(1, 1).to(job.device))
        instep.release(model)
        model(torch.tensor([job.rank + 1.0], device=job.device)).backward()
        job.print(instep.gather_objects([model.weight.grad.item()]))  # prints: [1.0, 2.0]
        ```
    """
    inner = unwrapped(module, "release")
    with runtime.outside_backward("release"):
        if not runtime.was_released(inner):
            runtime.release(*_find_replica(module, "release"))


def _find_replica(module: nn.Module, caller: str) -> tuple[ReplicaGroup, Replica]:
    inner = unwrapped(module, caller)
    found = runtime.find(inner)
    if found is None:
        raise ArgumentError(
            f"instep.{caller} got a {type(inner).__name__} that is not replicated.\n"
            "Pass the very module that instep.replicate got: not a submodule or a copy, and not after instep.release."
        )
    return found


def _find_connected_replica(module: nn.Module, caller: str) -> tuple[ReplicaGroup, Replica]:
    """Like `_find_replica`, but also raise if its group cannot reach the other ranks."""
    group, replica = _find_replica(module, caller)
    if group.closed:
        raise InstepError(f"the process group of {replica.title} is destroyed.\nCall instep.{caller} before that.")
    runtime.refuse_if_made_too_early(group)
    return group, replica

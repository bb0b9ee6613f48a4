"""`shard`, and its checks that an optimizer gives one process's weights when its state is split among the ranks."""

from __future__ import annotations

import functools
import weakref
from typing import TypeVar

from torch.optim import Optimizer

from instep._checkpoint import sharded_state
from instep._engine.runtime import runtime
from instep._engine.sharding import trial
from instep._engine.sharding.shard import OptimizerShard, shard_of
from instep._torch.autograd import disable_compile
from instep._torch.optim import parameters_of, uses_loss_value
from instep._torch.pytree import tree_flatten
from instep._utils.argument_checks import check_whole_number
from instep._utils.errors import ArgumentError, ArgumentTypeError, first_line, warn

AnyOptimizer = TypeVar("AnyOptimizer", bound=Optimizer)


@disable_compile
def shard(optimizer: AnyOptimizer) -> AnyOptimizer:
    """Split an optimizer's state among the ranks to save memory, as ZeRO stage 1 does.

    Each rank keeps the state of some parameters, steps those, and sends the others the new weights. This call sends
    nothing, but every rank must make it, after `instep.replicate`. Save the optimizer with `instep.save`, since its own
    `state_dict()` raises once the state is split. See [when it does not fit in memory](../how-to/memory.md).

    Args:
        optimizer: Any optimizer that updates each parameter on its own. All of torch's do, except LBFGS.

    Returns:
        The same optimizer, changed in place.

    Raises:
        ValueError: The optimizer couples its parameters, wraps another, or holds no replicated parameter.

    Examples:
        ```python
        import instep
        import torch

        job = instep.init(seed=0)
        model = instep.replicate(torch.nn.Linear(4, 4).to(job.device))
        optimizer = instep.shard(torch.optim.AdamW(model.parameters()))
        model(torch.ones(4, device=job.device)).sum().backward()
        optimizer.step()
        job.print(f"{len(optimizer.state)} of 2 parameters")  # prints: 1 of 2 parameters
        ```
    """
    if not isinstance(optimizer, Optimizer):
        raise ArgumentTypeError(
            f"instep.shard takes a torch.optim.Optimizer, but got a {type(optimizer).__name__}.\n"
            "Build the optimizer as usual, and pass that."
        )
    if shard_of(optimizer) is None:
        _check_shardable(optimizer)
        with runtime.outside_backward("shard"):
            ids = set(map(id, parameters_of(optimizer)))
            if all(ids.isdisjoint(replica.scan.ids) for replica in runtime.replicas()):
                raise ArgumentError(
                    f"instep.shard got a {type(optimizer).__name__} that holds no replicated parameter.\n"
                    "Call instep.replicate on its model first."
                )
        OptimizerShard(optimizer, moves_without_gradient=_run_trial(optimizer))
        vars(optimizer)["consolidate_state_dict"] = functools.partial(_consolidate, weakref.ref(optimizer))
    return optimizer


def _consolidate(reference: weakref.ref[Optimizer], to: int = 0) -> None:
    """Make `state_dict()` return the whole state on rank `to` until the next step, as torch's ZeRO does. Collective."""
    optimizer = reference()
    assert optimizer is not None
    with runtime.outside_backward("consolidate_state_dict"):
        sharded_state.consolidate(optimizer, check_whole_number("to", to, least=0))


def _check_shardable(optimizer: Optimizer) -> None:
    """Raise if the optimizer's class, attributes or state show that it cannot be sharded."""
    name = type(optimizer).__name__
    if uses_loss_value(type(optimizer)):
        raise _refusal(name, "it couples all its parameters, through the loss that its closure returns")
    if callable(getattr(optimizer, "eval", None)):
        raise _refusal(name, "its eval() would set the weights from its state, of which each rank has only a shard")
    attributes = [value for key, value in vars(optimizer).items() if key not in ("state", "param_groups")]
    if inner := next((value for value in tree_flatten(attributes)[0] if isinstance(value, Optimizer)), None):
        raise ArgumentError(
            f"{name} cannot be sharded: it leaves its steps to the {type(inner).__name__} inside it.\n"
            "Pass that one to instep.shard, before you wrap it. Leave out any other wrapper that shards."
        )
    if extra := sorted(optimizer.state_dict().keys() - {"state", "param_groups"}):
        raise _refusal(name, f"its state_dict has {extra[0]!r} beside the state of each parameter")


def _run_trial(optimizer: Optimizer) -> bool:
    """Step an optimizer that is not torch's own on small tensors, and raise if sharding changes the result.

    Return whether it may change a parameter that has no gradient.
    """
    name = type(optimizer).__name__
    if type(optimizer).__module__.startswith("torch.optim."):
        return False
    try:
        outcome = trial.run(optimizer)
    except Exception as error:
        warn(
            f"instep.shard could not try this {name} on small tensors ({first_line(error)}). It gives one process's "
            "weights only if it treats each parameter on its own, with no norm or random number that they share."
        )
        return True
    if not outcome.gives_same_weights:
        raise _refusal(name, "it couples its parameters. In a trial, an update depended on others or on random numbers")
    return outcome.moves_without_gradient


def _refusal(name: str, reason: str) -> ArgumentError:
    return ArgumentError(f"{name} cannot be sharded: {reason}.\nUse it without instep.shard.")

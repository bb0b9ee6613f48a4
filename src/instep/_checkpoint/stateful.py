"""Reads and sets the state of whatever is passed to `save` and `load`."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from instep._checkpoint import sharded_state
from instep._engine.model.wrappers import unwrapped
from instep._engine.sharding.shard import shard_of
from instep._tensors.kinds import is_lazy
from instep._tensors.pytree import tree_map
from instep._torch.optim import has_stock_loading
from instep._utils.errors import ArgumentError, InstepError


class _StatefulRng:
    """Adds `state_dict` and `load_state_dict` to an RNG, which has other names for them."""

    def __init__(self, read: Callable[[], Any], write: Callable[[Any], object]) -> None:
        self.state_dict, self.load_state_dict = read, write


def as_stateful(thing: Any) -> Any:
    """Return the object whose state is saved for this thing. A model is unwrapped, so its keys have no prefix."""
    if isinstance(thing, nn.Module):
        return unwrapped(thing, "save")
    if isinstance(thing, torch.Generator | np.random.RandomState):
        return _StatefulRng(thing.get_state, thing.set_state)
    if isinstance(thing, random.Random):
        return _StatefulRng(thing.getstate, thing.setstate)
    if isinstance(thing, np.random.Generator):
        bits = thing.bit_generator
        return _StatefulRng(lambda: bits.state, lambda state: setattr(bits, "state", state))
    return thing


def has_state(thing: object) -> bool:
    return hasattr(thing, "state_dict") and not isinstance(thing, type)


def is_bare_parameter(thing: object) -> bool:
    """Say whether the thing is a trainable tensor. An optimizer holds such a tensor, so it is restored in place."""
    return isinstance(thing, nn.Parameter) or (isinstance(thing, Tensor) and thing.is_leaf and thing.requires_grad)


def is_sharded(thing: object) -> bool:
    """Say whether the thing's state must be consolidated before one rank can read it, as torch's ZeRO's must."""
    return hasattr(thing, "consolidate_state_dict") or bool(sharded_state.optimizers_in(thing))


def local_state(thing: Any) -> Any:
    """Return as much of the thing's state as this rank has, without a copy."""
    if not has_state(thing):
        return thing
    with contextlib.ExitStack() as stack:
        for optimizer in (sharded := sharded_state.optimizers_in(thing)):
            stack.enter_context(sharded_state.showing_local_shard(optimizer))
        return thing.state_dict() if sharded or not is_sharded(thing) else None


def back_up(thing: Any) -> Callable[[], object]:
    """Return a function that restores the thing's present state. The copy is on the host, as devices may be full."""
    if is_bare_parameter(thing):
        value = copy_to_host(thing)
        return lambda: thing.copy_(value)
    if not has_state(thing) or (is_sharded(thing) and not sharded_state.optimizers_in(thing)):
        return lambda: None
    shard_restorers = [sharded_state.back_up(optimizer) for optimizer in sharded_state.optimizers_in(thing)]
    before = None if shard_of(thing) else local_state(thing)
    if not (isinstance(thing, Optimizer) and has_stock_loading(thing)):  # which leaves the old tensors as they are
        before = tree_map(copy_to_host, before)

    def restore() -> None:
        if before is not None:
            with contextlib.suppress(Exception):  # the first error says more
                thing.load_state_dict(before)
        for restore_shard in shard_restorers:
            restore_shard()

    return restore


def copy_to_host(value: Any) -> Any:
    """Return a tensor's copy on the CPU, and any other value as it is."""
    return value.detach().to("cpu", copy=True) if isinstance(value, Tensor) and not is_lazy(value) else value


def set_state(name: str, thing: Any, state: Any) -> None:
    """Load the state into the thing. A plain value takes none."""
    try:
        if has_state(thing):
            thing.load_state_dict(state)
        elif is_bare_parameter(thing):
            if state.shape != thing.shape:
                raise ValueError(f"its shape is {list(state.shape)}, and not {list(thing.shape)}")
            thing.copy_(state)
    except InstepError:
        raise
    except Exception as error:
        raise ArgumentError(
            f"{name} does not fit this {type(thing).__name__} ({type(error).__name__}: {str(error)[:600]}).\n"
            "Build it as it was when it was saved, or leave it out."
        ) from error

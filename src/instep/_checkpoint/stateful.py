"""Reads and sets the state of whatever is passed to `save` and `load`."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from instep._checkpoint import sharded_state
from instep._engine.model.wrappers import unwrapped
from instep._engine.sharding.shard import shard_of
from instep._tensors import nests
from instep._tensors.kinds import is_lazy
from instep._utils.errors import ArgumentError, InstepError


class _Adapter:
    """Gives a `state_dict` to a generator, which has its state under other names."""

    def __init__(self, read: Callable[[], Any], write: Callable[[Any], object]) -> None:
        self.state_dict, self.load_state_dict = read, write


def adapted(thing: Any) -> Any:
    """Give the object whose state stands for this thing. A wrapped model so has the plain model's keys."""
    if isinstance(thing, nn.Module):
        return unwrapped(thing, "save")
    if isinstance(thing, torch.Generator | np.random.RandomState):
        return _Adapter(thing.get_state, thing.set_state)
    if isinstance(thing, random.Random):
        return _Adapter(thing.getstate, thing.setstate)
    if isinstance(thing, np.random.Generator):
        bits = thing.bit_generator
        return _Adapter(lambda: bits.state, lambda state: setattr(bits, "state", state))
    return thing


def has_state(thing: object) -> bool:
    return hasattr(thing, "state_dict") and not isinstance(thing, type)


def is_trained(thing: object) -> bool:
    """Say whether it is a bare parameter. An optimizer holds such a tensor, so it is restored in place."""
    return isinstance(thing, nn.Parameter) or (isinstance(thing, Tensor) and thing.is_leaf and thing.requires_grad)


def is_spread(thing: object) -> bool:
    """Say whether its state must be gathered before one rank can read it, as that of torch's ZeRO must."""
    return hasattr(thing, "consolidate_state_dict") or bool(sharded_state.optimizers_in(thing))


def own_state(thing: Any) -> Any:
    """Give as much of its state as this rank has, without a copy."""
    if not has_state(thing):
        return thing
    with contextlib.ExitStack() as stack:
        for optimizer in (sharded := sharded_state.optimizers_in(thing)):
            stack.enter_context(sharded_state.showing_its_part(optimizer))
        return thing.state_dict() if sharded or not is_spread(thing) else None


def keep(thing: Any) -> Callable[[], object]:
    """Give the call that puts its state back. The copy is on the host, since devices are full."""
    if is_trained(thing):
        value = on_host(thing)
        return lambda: thing.copy_(value)
    if not has_state(thing) or (is_spread(thing) and not sharded_state.optimizers_in(thing)):
        return lambda: None
    sharded = [sharded_state.keep(optimizer) for optimizer in sharded_state.optimizers_in(thing)]
    before = None if shard_of(thing) else nests.mapped(on_host, own_state(thing))

    def put_back() -> None:
        if before is not None:
            with contextlib.suppress(Exception):  # the first error says more
                thing.load_state_dict(before)
        for undo in sharded:
            undo()

    return put_back


def on_host(value: Any) -> Any:
    return value.detach().to("cpu", copy=True) if isinstance(value, Tensor) and not is_lazy(value) else value


def set_state(name: str, thing: Any, state: Any) -> None:
    try:
        if has_state(thing):
            thing.load_state_dict(state)
        elif is_trained(thing):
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

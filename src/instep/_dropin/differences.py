"""Logs, once each, where the drop-in averages gradients that stock DDP would have left local."""

from __future__ import annotations

import functools
import logging
import weakref
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from instep._engine.model.replica import Replica
from instep._engine.runtime import runtime
from instep._torch.autograd import disable_compile
from instep._torch.optim import parameters_of
from instep._utils.user_code import user_line

_log = logging.getLogger("instep")
_watched: weakref.WeakKeyDictionary[Any, Replica] = weakref.WeakKeyDictionary()  # by the wrapper


def watch(wrapper: Any, replica: Replica) -> None:
    """Start logging the differences for a wrapper in a script that was written for stock DDP."""
    replica.sync_policy.on_unexpected_sync(_log_unannounced_backward)
    _watched[wrapper] = replica
    _watch_steps()


@functools.cache
def _watch_steps() -> None:
    register_optimizer_step_post_hook(_log_averaged_step)


def _log_unannounced_backward() -> None:
    if runtime.state.loop is not None:  # a script that calls `batch.backward` expects the whole batch's gradient
        return
    _log.warning(
        "instep: the backward pass at %s follows no forward pass through the DistributedDataParallel wrapper. Stock "
        "DDP would have left its gradients local, and instep averages them. If they are meant to stay local, as for "
        "per-sample statistics, put it inside model.no_sync().",
        user_line(),
    )


@disable_compile
def _log_averaged_step(optimizer: Optimizer, *_: object) -> None:
    """Log a step outside `no_sync` whose last backward pass was inside it."""
    for wrapper, replica in list(_watched.items()):
        if not wrapper._last_pass_was_local or replica.released or runtime.step_is_local(replica):
            continue
        if not replica.scan.ids.isdisjoint(id(each) for each in parameters_of(optimizer) if each.grad is not None):
            del _watched[wrapper]
            _log.warning(
                "instep: the optimizer's step at %s follows a backward pass inside no_sync(). Stock DDP would have "
                "stepped on each rank's own gradients, and instep averages them first. If the steps are meant to stay "
                "local, as in local SGD, put optimizer.step() inside model.no_sync() too, with any clipping.",
                user_line(),
            )

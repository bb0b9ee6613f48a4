"""Connects the engine to a model, and with the first one to torch. Importing instep changes nothing."""

from __future__ import annotations

import functools

import torch
import torch.distributed as dist
from torch import UntypedStorage
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from instep._base.errors import ArgumentError
from instep._model.replica import Replica
from instep._protocol import explain
from instep._runtime import backward
from instep._runtime.clipping import Clipping
from instep._runtime.optimizer_hooks import OptimizerHooks
from instep._runtime.state import Runtime
from instep._sync import copying
from instep._sync.group import Group
from instep._torch import autograd, clipping, probes
from instep._transport.connect import chosen_transport


def follow(
    runtime: Runtime, replica: Replica, given: dist.ProcessGroup | None, timeout: float | None, copies: copying.Copies
) -> Group:
    module = replica.scan.root()
    assert module is not None
    chosen_transport()
    if reasons := replica.unsupported_tensors():
        raise explain.cannot_replicate(replica.title, reasons)
    with runtime.between_backwards("replicate"):
        install(runtime)
        device_type = next((device.type for device in replica.scan.devices.values() if device.type != "cpu"), "cpu")
        group, earlier = runtime.group_for(given, device_type, timeout), runtime.find(module)
        for other in runtime.groups:
            for held in other.replicas() if other is not group and not other.closed else ():
                if (other, held) != earlier and (shared := held.holding(replica.scan.ids)):
                    raise ArgumentError(
                        f"{shared.select(held.names)[0]} of {held.title} is already replicated on another "
                        "process group.\nName it in ignore=[...], or call instep.release on that model first."
                    )
        if earlier is not None:
            earlier[0].release([earlier[1]])
        copying.follow(group, replica, copies)
    runtime.note_followed(module, replica)
    return group


def install(runtime: Runtime) -> None:
    runtime.hook_once(functools.partial(_hook_into_torch, runtime))


def _hook_into_torch(runtime: Runtime) -> None:
    probes.probe_observations()
    watcher, hooks = Clipping(runtime), OptimizerHooks(runtime)
    clipping.intercept_clipping(watcher.around_clipping, watcher.around_norm)
    autograd.intercept_backward(functools.partial(backward.around_backward, runtime))
    register_optimizer_step_pre_hook(hooks.before_step)
    register_optimizer_step_post_hook(hooks.after_step)
    # `torch.save` asks each package in turn where a storage lives, before it copies any. No two may share a number.
    torch.serialization.register_package(-4817, functools.partial(_before_saving, runtime), lambda *_: None)


def _before_saving(runtime: Runtime, storage: UntypedStorage) -> None:
    for group in runtime.groups if storage.device.type != "cpu" else ():
        if group.transport.link is not None:
            group.transport.link.wait_for_results()
        for member in group.members:
            if member.refusal is not None:
                member.refusal.check(storage)

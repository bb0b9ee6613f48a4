"""Connects the engine to torch, at the first `replicate`. Importing instep changes nothing."""

from __future__ import annotations

import functools

import torch
from torch import UntypedStorage, nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from instep._runtime import backward
from instep._runtime.clipping import Clipping
from instep._runtime.optimizer_hooks import OptimizerHooks
from instep._runtime.state import Runtime
from instep._torch import autograd, clipping, probes
from instep._torch.loading import intercept_loading
from instep._torch.tensors import module_tables


def install(runtime: Runtime) -> None:
    runtime.hook_once("training", functools.partial(_hook_into_torch, runtime))


def watch_loading(runtime: Runtime) -> None:
    """Only models with summed buffers need this."""

    def after_loading(module: nn.Module, keys: set[str]) -> None:
        loaded = {id(module_tables(module)[1][key]) for key in keys}
        for member in (member for group in runtime.groups for member in group.members):
            if loaded and member.replica.options.buffers:
                member.buffers.note_loaded(loaded)

    runtime.hook_once("loading", lambda: intercept_loading(after_loading))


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

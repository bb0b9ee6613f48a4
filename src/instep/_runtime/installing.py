"""Connects the engine to torch, at the first `init` or `replicate`. Importing instep changes nothing."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import UntypedStorage, nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from instep._protocol import plan
from instep._protocol.agreed import Model, Spec
from instep._runtime import backward
from instep._runtime.around_clipping import Clipping
from instep._runtime.optimizer_hooks import OptimizerHooks
from instep._runtime.process import Runtime
from instep._torch import autograd, clipping, graphs, probes
from instep._torch.optim import in_step
from instep._torch.state_dict_loads import intercept_loading
from instep._torch.stock_ddp import compile_whole_what_cannot_be_cut, split_graphs_at
from instep._torch.tensors import module_tables


def install(runtime: Runtime) -> None:
    runtime.hook_once("training", functools.partial(_hook_into_torch, runtime))
    watch_steps(runtime)


def watch_steps(runtime: Runtime) -> None:
    def register() -> None:
        hooks = OptimizerHooks(runtime)
        register_optimizer_step_pre_hook(hooks.before_step)
        register_optimizer_step_post_hook(hooks.after_step)

    runtime.hook_once("steps", register)


def watch_batches(runtime: Runtime) -> None:
    runtime.parts.expect_batches()
    runtime.hook_once("replays", graphs.count_replays)


def watch_loading(runtime: Runtime) -> None:
    """Tell summed buffers when a checkpoint is loaded into them."""

    def after_loading(module: nn.Module, keys: set[str]) -> None:
        loaded = {id(module_tables(module)[1][key]) for key in keys}
        for member in (member for group in runtime.groups for member in group.members):
            if loaded and member.replica.options.buffers:
                member.buffers.note_loaded(loaded)

    runtime.hook_once("loading", lambda: intercept_loading(after_loading))


def split_compiled_graphs(runtime: Runtime) -> None:
    """A compiled graph gives all its gradients at once, so none could leave early unless it is cut at the buckets."""

    def bucket_bytes(modules: list[nn.Module]) -> int | None:
        if not torch.is_grad_enabled() or torch.compiler.is_exporting() or in_step():
            return None
        # A frame that is given no parameters may still reach a replica, through a global name.
        ids = {id(parameter) for module in modules for parameter in module.parameters()}
        if ids and all(ids.isdisjoint(replica.scan.ids) for replica in runtime.replicas()):
            return None
        models = (model for group in runtime.groups if not group.closed for model in group.agreed.models)
        caps = (
            plan.cap_bytes(model.options.bucket_cap_mb, on_cpu=place == "cpu")
            for model in models
            for place in {spec.place for spec in cut_for(model)}
        )
        return max(caps, default=None)

    def cut_for(model: Model) -> Sequence[Spec]:
        # Cuts change bits and dropout masks. So with `Batches` they depend neither on the ranks nor on the transport.
        return model.specs if runtime.parts.may_come and model.options.overlap else model.plannable.select(model.specs)

    runtime.hook_once("compiling", lambda: split_graphs_at(bucket_bytes))


def _hook_into_torch(runtime: Runtime) -> None:
    probes.probe_observations()
    probes.probe_callers()
    compile_whole_what_cannot_be_cut()
    watcher = Clipping(runtime)
    clipping.intercept_clipping(watcher.around_clipping, watcher.around_norm)
    clipping.start_scalers_late(lambda: runtime.passes.has_gone_along)
    autograd.intercept_backward(runtime.guard.around_backward(functools.partial(backward.around_backward, runtime)))
    # `torch.save` asks each package in turn where a storage lives, before it copies any. No two may share a number.
    torch.serialization.register_package(-4817, functools.partial(_before_saving, runtime), lambda *_: None)


def _before_saving(runtime: Runtime, storage: UntypedStorage) -> None:
    if storage.device.type != "cpu":
        for group in runtime.groups:
            if group.link is not None:
                group.link.wait_for_results()
            for member in group.members:
                if member.refusal is not None:
                    member.refusal.check(storage)

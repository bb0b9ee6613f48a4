"""Installs the engine's hooks in torch, each when it is first needed. Importing instep changes nothing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from instep._engine.hooks.backward import around_backward
from instep._engine.hooks.clipping import ClippingHooks
from instep._engine.hooks.optimizer import OptimizerHooks
from instep._engine.runtime import runtime
from instep._protocol import plan
from instep._protocol.agreed import AgreedModel, ParameterSpec
from instep._torch import autograd, clipping, cuda_graphs, probes
from instep._torch.graph_splitting import fall_back_to_whole_graphs, split_unwrapped_graphs
from instep._torch.optim import in_step
from instep._torch.state_dict_loads import intercept_load_state_dict
from instep._torch.tensors import module_dicts


def watch_training() -> None:
    """Hook into backward passes, clipping, `torch.save` and optimizer steps."""
    runtime.hook_once("training", _hook_into_training)
    watch_steps()


def _hook_into_training() -> None:
    probes.probe_observations()
    probes.probe_callers()
    fall_back_to_whole_graphs()
    hooks = ClippingHooks()
    clipping.intercept_clipping(hooks.around_clipping, hooks.around_norm)
    clipping.initialise_scalers_on_demand(lambda: runtime.counters.skipped_backwards > 0)
    autograd.intercept_backward(runtime.fault_tolerance.around_backward(around_backward))
    # `torch.save` asks each package in turn where a storage lives, before it copies any. No two may share a number.
    torch.serialization.register_package(-4817, _before_saving, lambda *_: None)


def _before_saving(storage: Any) -> None:
    """Refuse to save weights that depend on an aborted collective."""
    if storage.device.type != "cpu":
        for group in runtime.groups:
            if group.link is not None:
                group.link.wait_for_results()
            for model in group.models:
                if model.save_blocker is not None:
                    model.save_blocker.check(storage)


def watch_steps() -> None:
    def register() -> None:
        hooks = OptimizerHooks()
        register_optimizer_step_pre_hook(hooks.before_step)
        register_optimizer_step_post_hook(hooks.after_step)

    runtime.hook_once("steps", register)


def watch_batches() -> None:
    """Prepare for loops over parts, which must know when a CUDA graph has been replayed."""
    runtime.run.uses_batches = True
    runtime.hook_once("replays", cuda_graphs.start_counting_replays)


def watch_loading() -> None:
    """Tell buffers with the rule "sum" when a checkpoint is loaded into them."""

    def after_loading(module: nn.Module, keys: set[str]) -> None:
        loaded = {id(module_dicts(module)[1][key]) for key in keys}
        for model in (model for group in runtime.groups for model in group.models):
            if loaded and model.replica.options.buffers:
                model.buffers.after_load(loaded)

    runtime.hook_once("loading", lambda: intercept_load_state_dict(after_loading))


def split_compiled_graphs() -> None:
    """Have `torch.compile` cut its graphs at the buckets. An uncut graph gives all its gradients at its very end."""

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

    def cut_for(model: AgreedModel) -> Sequence[ParameterSpec]:
        # Cuts change bits and dropout masks. So with `Batches` they depend neither on the ranks nor on the transport.
        always_cuts = runtime.run.uses_batches and model.options.overlap
        return model.specs if always_cuts else model.plannable.select(model.specs)

    runtime.hook_once("compiling", lambda: split_unwrapped_graphs(bucket_bytes))
